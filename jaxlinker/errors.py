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
    """A graph has Ops with no lowering, and with no Python code that may run instead.

    The message lists them all. [Add a lowering](tutorial-op.md) for each or, for a PyTorch
    operator, [a translation](tutorial-torch-op.md).
    """


class MissingInputError(ValueError):
    """The outputs depend on a variable that is not among the inputs.

    Examples:
        >>> x, y = jl.scalar("x"), jl.scalar("y")
        >>> jl.function([x], x + y)
        Traceback (most recent call last):
        jaxlinker.errors.MissingInputError: ...
    """


class TracedValueError(TypeError):
    """A shape depends on a value that your own `jax.jit`, `jax.vmap` or `lax.scan` is tracing.

    Call the function directly, or make that value a static argument.

    Examples:
        >>> n = jl.scalar("n", "int32")
        >>> f = jl.function([n], jl.eye(n))
        >>> jax.jit(f.jax_fn)(2)
        Traceback (most recent call last):
        jaxlinker.errors.TracedValueError: ...
        >>> jax.jit(f.jax_fn, static_argnums=0)(2).shape
        (2, 2)
    """


class FallbackWarning(UserWarning):
    """Some Ops run as Python code on the host, because they have no lowering that JAX can trace.

    A function warns once. Compile it with `fallback=False` to get an error instead.
    """


class RecompileWarning(UserWarning):
    """A function keeps compiling again, for example because a shape changes in each call.

    [`f.explain`](explain.md) shows what changed before the last compilations.
    """


class ExportError(ValueError):
    """A function cannot be exported, or a file cannot be loaded.

    [Refusals](export.md#refusals) lists the causes.
    """


class AuditError(RuntimeError):
    """A compiled program gives another answer than the framework that its graph comes from.

    jaxlinker compares [PyMC fits](sampling.md#the-audit) with PyTensor's Python mode, and
    [PyTorch programs](pytorch.md#the-audit) with eager PyTorch. It raises this if a plainer program
    differs too, or if there is none to try.
    """


class AuditWarning(UserWarning):
    """A compiled program differed from its source framework, so a plainer one took its place.

    The plainer program is compared too, and raises `AuditError` if it also differs.
    """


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
