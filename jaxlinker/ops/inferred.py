"""What is known of a tensor while its graph is being built. `linker/infer/` works it out."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeAlias

import jax
import numpy as np

from jaxlinker.graph import TensorType

Shape: TypeAlias = tuple[int | None, ...]
# What a new node does about its types: infer them and raise a mistake, infer them and leave a
# mistake to the call that runs the node, or nothing.
Inference: TypeAlias = Literal["strict", "lenient", "off"]

inference: ContextVar[Inference] = ContextVar("inference", default="strict")


@dataclass(frozen=True)
class Inferred:
    """The type that a tensor has in a direct call. It never changes what the graph computes.

    `shape` has None for a length that depends on the call, and is None if even the rank does.
    `weak` marks a Python number's dtype, which yields to an array's. `values` holds the elements of
    a small array, such as a shape, with None for those that are not known. A `doubtful` type may
    be wrong for some calls, so it is no ground for an error.
    """

    dtype: np.dtype
    shape: Shape | None
    weak: bool = False
    values: tuple[complex | None, ...] | None = None
    doubtful: bool = False

    def __str__(self) -> str:
        dtype = str(self.dtype)
        return f"{dtype}[...]" if self.shape is None else str(TensorType(dtype, self.shape))


def from_layout(layout: jax.ShapeDtypeStruct | jax.core.ShapedArray) -> Inferred:
    """Return the type that JAX gives an array, with None for its symbolic lengths."""
    lengths = tuple(n if isinstance(n, int) else None for n in layout.shape)
    return Inferred(layout.dtype, lengths, layout.weak_type)


@functools.singledispatch
def type_of(tensor: object, run_python: bool = False) -> Inferred | None:
    """Return a tensor's type, or None if it cannot be told. The linker registers how.

    With `run_python`, an Op that JAX cannot trace is run once on dummy values.
    """
    raise TypeError(f"expected a tensor, got {tensor!r}")


@contextmanager
def inferring(mode: Inference) -> Iterator[None]:
    """Set how the nodes built inside are inferred, unless that is off already."""
    token = inference.set("off" if inference.get() == "off" else mode)
    try:
        yield
    finally:
        inference.reset(token)
