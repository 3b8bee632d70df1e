"""The errors and warnings that are jaxlinker's own."""

__all__ = [
    "ExportError",
    "FallbackWarning",
    "MissingInputError",
    "RecompileWarning",
    "TracedValueError",
    "UnsupportedOpError",
]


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
