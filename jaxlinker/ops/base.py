"""Op, and the tensors that Ops read and make."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxlinker.errors import PACKAGE
from jaxlinker.graph import Apply, TensorType, Variable
from jaxlinker.ops.arguments import coerce, is_masked
from jaxlinker.ops.operators import Operators
from jaxlinker.pickles import Portable

__all__ = ["Op", "Tensor", "constant", "scalar", "shared", "tensor"]

_source: ContextVar[str | None] = ContextVar("source", default=None)


class Op(Portable):
    """Base class of native Ops. Subclass it as a frozen dataclass and register a lowering.

    An Op with several outputs overrides `n_outputs`. One without a lowering may define
    ``perform(node, inputs, output_storage)`` on NumPy arrays, and for gradients
    ``pullback(inputs, outputs, cotangents)`` on symbolic tensors.
    """

    @property
    def n_outputs(self) -> int:
        return 1

    def make_node(self, *inputs: TensorLike) -> Apply:
        """Return a node that applies this Op to `inputs`."""
        outputs = [Tensor() for _ in range(self.n_outputs)]
        return Apply(self, [as_tensor(x) for x in inputs], outputs, _source.get() or _users_line())

    def __call__(self, *inputs: TensorLike) -> Any:
        """Return the output of a new node, or a list if there are several."""
        outputs = self.make_node(*inputs).outputs
        return outputs[0] if len(outputs) == 1 else list(outputs)


def _users_line() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


@contextmanager
def building_at(source: str) -> Iterator[None]:
    """Attribute the nodes built inside to `source`, for a front end that knows the user's line."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


class Tensor(Operators, Variable):
    """A symbolic array with NumPy's operators."""


# What `as_tensor` takes: a tensor, a value for a constant, or a sequence of these to stack.
TensorLike: TypeAlias = Tensor | ArrayLike | Sequence["TensorLike"]


class Constant(Tensor):
    """A fixed value. A Python scalar stays one, so that JAX treats it as weakly typed."""

    def __init__(
        self, data: np.ndarray | complex, type: TensorType | None = None, name: str | None = None
    ) -> None:
        super().__init__(type, name)
        self.data = data

    def __repr__(self) -> str:
        return self.name or (str(self.data) if np.ndim(self.data) == 0 else "<constant>")


class Shared(Tensor):
    """State: a value that lasts from call to call, kept on the device."""

    type: TensorType

    def __init__(self, value: jax.Array, name: str | None = None) -> None:
        super().__init__(TensorType(value.dtype.name, (None,) * value.ndim), name)
        self.value = value

    def get_value(self) -> jax.Array:
        """Return the current value."""
        return self.value

    def set_value(self, value: object) -> None:
        """Replace the value by one of the same dtype and rank."""
        with jax.enable_x64(True):
            self.value = _on_device(coerce(value, self.type, f"shared variable {self!r}"))

    def __getstate__(self) -> dict[str, object]:
        # JAX would narrow a 64-bit array as it unpickles it.
        return {**vars(self), "value": np.asarray(self.value)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.set_value(self.value)


def _on_device(value: np.ndarray | jax.Array) -> jax.Array:
    if isinstance(value, jax.core.Tracer):
        raise TypeError("state cannot hold a traced value: pass it to f.apply(state, ...) instead")
    # A private copy, since JAX may alias the memory of a NumPy array.
    return value if isinstance(value, jax.Array) else jax.device_put(np.array(value))


def dtype_name(dtype: DTypeLike) -> str:
    """Return the name of a dtype that JAX can compute with."""
    found = jnp.dtype(dtype)
    if not (jnp.issubdtype(found, jnp.number) or found.kind == "b"):
        raise TypeError(f"expected a numeric or boolean dtype, got {found}")
    return found.name


def tensor(name: str | None, dtype: DTypeLike, shape: Sequence[int | None]) -> Tensor:
    """Return an input. None in `shape` stands for a length that may change between calls."""
    if not all(n is None or (isinstance(n, int | np.integer) and n >= 0) for n in shape):
        raise ValueError(f"the shape of {name!r} must hold lengths or None, got {shape}")
    lengths = tuple(None if n is None else int(n) for n in shape)
    return Tensor(TensorType(dtype_name(dtype), lengths), name)


def scalar(name: str | None, dtype: DTypeLike = "float64") -> Tensor:
    """Return an input with no axes."""
    return tensor(name, dtype, ())


def _as_array(value: TensorLike, dtype: DTypeLike | None) -> np.ndarray:
    if is_masked(value):
        raise TypeError("a masked array cannot be used in a graph: fill it first with .filled()")
    array = np.asarray(value, dtype)
    return array.astype(dtype_name(array.dtype.newbyteorder("=")))


def constant(value: Any, dtype: DTypeLike | None = None, name: str | None = None) -> Constant:
    """Return a constant that holds a copy of `value`."""
    if dtype is None and type(value) in (bool, int, float, complex):
        return Constant(value, name=name)
    data = _as_array(value, dtype)
    return Constant(data, None if dtype is None else TensorType(data.dtype.name, data.shape), name)


def shared(value: ArrayLike, name: str | None = None) -> Shared:
    """Return a variable that keeps a copy of `value` between calls."""
    with jax.enable_x64(True):
        array = value if isinstance(value, jax.Array) else _as_array(value, None)
        return Shared(_on_device(array.astype(array.dtype)), name)


@dataclass(frozen=True)
class Stack(Op):
    """Joins its inputs along a new axis."""

    axis: int = 0


def _is_symbolic(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_symbolic, value))
    return isinstance(value, Variable)


def as_tensor(value: Any) -> Tensor:
    """Return `value`, which is a `TensorLike`, as a symbolic tensor."""
    if isinstance(value, Tensor):
        return value
    if _is_symbolic(value):
        return Stack()(*value)
    return constant(value)
