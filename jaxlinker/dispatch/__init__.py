"""The registry, what a lowering may ask of the linker, and the lowerings of native Ops."""

from jaxlinker.dispatch import (  # noqa: F401  (importing registers them)
    arrays,
    control,
    counting,
    creation,
    draws,
    elementwise,
    fourier,
    gradients,
    indexing,
    lifted,
    linalg,
    nn,
    ordering,
    reduction,
    scatter,
    seeds,
    shape,
    torch_elementwise,
    torch_linalg,
)
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import read_size, require

__all__ = ["Lowering", "jax_funcify", "read_size", "require"]
