"""jaxlinker's own errors and warnings, and helpers that add the location to any other."""

import os
import sys
import sysconfig
import traceback
import warnings

__all__ = [
    "AuditError",
    "AuditWarning",
    "ExportError",
    "FallbackWarning",
    "MissingInputError",
    "RecompileWarning",
    "TracedValueError",
    "UnsupportedOpError",
]

PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_SYSTEM_FOLDERS = sysconfig.get_path("stdlib") + os.sep, PACKAGE


class UnsupportedOpError(NotImplementedError):
    """A graph holds Ops that have no lowering, and no Python code that may run instead."""


class MissingInputError(ValueError):
    """The outputs depend on a variable that is not among the inputs."""


class TracedValueError(TypeError):
    """A shape depends on a value that an outer ``jax.jit``, ``vmap`` or ``scan`` is tracing."""


class FallbackWarning(UserWarning):
    """An Op has no lowering, so its Python code runs on the host."""


class RecompileWarning(UserWarning):
    """A function keeps being compiled again, because a shape or a size keeps changing."""


class ExportError(ValueError):
    """A function cannot be exported, or a file cannot be loaded."""


class AuditError(RuntimeError):
    """A compiled program gives another answer than the framework that its graph comes from."""


class AuditWarning(UserWarning):
    """A compiled program disagreed with its source framework, so an untuned one replaced it."""


def with_context(error: BaseException, context: str) -> BaseException:
    """Add the description of a node to an exception's message, and keep its class."""
    if context:
        plain = len(error.args) == 1 and error.args[0] == str(error)
        if plain:
            error.args = (f"{error}\n{context}",)
        if not (plain and error.args[0] == str(error)):
            error.add_note(context)
    vars(error)["jaxlinker_located"] = True
    return error


def is_located(error: BaseException) -> bool:
    """Whether `with_context` has named a node in this exception."""
    return "jaxlinker_located" in vars(error)


def is_users(path: str) -> bool:
    """Whether a file of code lies outside Python's library, installed packages and jaxlinker."""
    return not (path.startswith(_SYSTEM_FOLDERS) or any(name in path for name in _LIBRARIES))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first line of the stack that is outside this package."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
    level = next((i for i, (f, _) in frames if not f.f_code.co_filename.startswith(PACKAGE)), 1)
    warnings.warn(message, category, stacklevel=level)
