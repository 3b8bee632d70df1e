"""Op, and the tensors that Ops read and make."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxlinker.errors import PACKAGE, UnsupportedOpError
from jaxlinker.graph import Apply, TensorType, Variable
from jaxlinker.ops.arguments import coerce, is_masked, require_shape
from jaxlinker.ops.inferred import Inferred, Shape, inference, type_of
from jaxlinker.ops.operators import Operators
from jaxlinker.ops.printing import listing
from jaxlinker.pickles import Portable

__all__ = ["Op", "Tensor", "constant", "scalar", "shared", "tensor"]

F = TypeVar("F", bound=Callable[..., object])
_source: ContextVar[str | None] = ContextVar("source", default=None)


class Op(Portable):
    """Base class of native Ops. Subclass it as a frozen dataclass and register a lowering.

    Call an instance on tensors to build a node. Its dtypes and shapes are inferred by tracing the
    lowering, and its gradient is JAX's derivative of that.

    An Op without a lowering may define `perform(node, inputs, output_storage)` on NumPy arrays. For
    a gradient it also defines `pullback(inputs, outputs, cotangents)`, which takes lists of tensors
    and returns a tensor or None for each input.

    Examples:
        >>> class Cube(jl.Op):
        ...     pass
        >>> @jl.jax_funcify.register(Cube)
        ... def lower_cube(op):
        ...     return lambda x: x**3
        >>> x = jl.scalar("x")
        >>> print(jl.function([x], jl.grad(Cube()(x), x))(2))
        12.0
    """

    @property
    def n_outputs(self) -> int:
        """The number of outputs. If it is not 1, the lowering returns a sequence of them."""
        return 1

    def make_node(self, *inputs: TensorLike) -> Apply:
        """Return a node that applies this Op to `inputs`, with `op`, `inputs` and `outputs`.

        Examples:
            >>> jl.ops.Eye().make_node(2, 3, 0).outputs[0].static_shape
            (2, 3)
        """
        outputs = [Tensor() for _ in range(self.n_outputs)]
        node = Apply(self, [as_tensor(x) for x in inputs], outputs, _source.get() or _users_line())
        if outputs and inference.get() != "off":
            type_of(outputs[0])
        return node

    def __call__(self, *inputs: TensorLike) -> Any:
        """Return the output of a new node on `inputs`, or a list if there are several.

        Examples:
            >>> jl.ops.Eye("int32")(2, 3, 0).dtype
            dtype('int32')
        """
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


def named(function: F, name: str, doc: str) -> F:
    """Give one of a family of builders its own name and docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


_USE_LIFT = "a JAX function takes a symbolic tensor only through jl.lift, as in jl.lift(jnp.exp)(x)"


class _Symbolic(type):
    def __repr__(cls) -> str:
        # JAX's errors for an argument that is no array quote its class, and call nothing of ours.
        return f"<class 'jaxlinker.{cls.__name__}': {_USE_LIFT}>"


class Tensor(Operators, Variable, metaclass=_Symbolic):
    """A symbolic array. `print` lists the graph that computes it.

    It has NumPy's arithmetic, comparison and bitwise operators, `@`, and indexing by slices,
    integers, arrays and masks, any of them symbolic. It has `size` and `T`, the reductions as
    methods, and `astype`, `clip`, `cumsum`, `cumprod`, `ravel`, `reshape`, `squeeze` and
    `transpose`. `shape` is a symbolic vector, which can be indexed and unpacked.

    Examples:
        >>> x = jl.tensor("x", "float32", (None, 3))
        >>> y = (x * 2).sum(0)
        >>> y.dtype, y.ndim, y.static_shape
        (dtype('float32'), 1, (3,))
        >>> print(y)
        input x: float32[?, 3]
        t1: float32[?, 3] = multiply(x, 2)
        t2: float32[3] = sum(t1, axis=(0,))
        return t2
    """

    inferred: Inferred | None = None
    was_inferred = False

    @property
    def dtype(self) -> np.dtype:
        """The dtype in a direct call."""
        return self._inferred_type().dtype

    @property
    def static_shape(self) -> Shape:
        """The shape as far as it is known now, with None for a length that depends on the call."""
        if (shape := self._inferred_type().shape) is None:
            raise TypeError(
                f"the rank of {self!r} depends on the call, as after a squeeze with no axis, or a "
                "loop or branch whose results differ in rank: reshape it to say which it has"
            )
        return shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.static_shape)

    def _inferred_type(self) -> Inferred:
        if (found := type_of(self) or type_of(self, True)) is None:
            raise TypeError(
                f"the type of {self!r} cannot be inferred, since an Op that it comes from has no "
                "lowering yet, or fails on dummy values: state it with astype and reshape"
            )
        return found

    if not TYPE_CHECKING:  # A type checker would take every name for an attribute.

        def __getattr__(self, name: str) -> object:
            # ``jax.jit`` reads this. It would replace a TypeError by its advice on static_argnums.
            if name == "weak_type":
                raise UnsupportedOpError(f"{self!r} is symbolic: {_USE_LIFT}")
            return object.__getattribute__(self, name)

    def __iter__(self) -> Iterator[Tensor]:
        found = type_of(self)
        if found is None or not found.shape or found.shape[0] is None:
            raise TypeError(f"the length of {self!r} is not known yet: index it, or use jl.scan")
        return (self[i] for i in range(found.shape[0]))

    def __str__(self) -> str:
        return repr(self) if self.owner is None else listing([self])

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if k not in ("inferred", "was_inferred")}


def placeholder(inferred: Inferred | None, name: str | None = None) -> Tensor:
    """Return an input of an inner graph. Its type is not declared, so nothing is cast to it."""
    variable = Tensor(name=name)
    variable.inferred = inferred
    return variable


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

    def __init__(
        self, value: jax.Array, name: str | None = None, declared: TensorType | None = None
    ) -> None:
        super().__init__(declared or TensorType(value.dtype.name, (None,) * value.ndim), name)
        self.value = value

    def get_value(self) -> jax.Array:
        """Return the current value."""
        return self.value

    def set_value(self, value: object) -> None:
        """Replace the value by one of the same dtype and rank, and of the declared lengths."""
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


def _declared(name: str | None, dtype: DTypeLike, shape: Sequence[int | None]) -> TensorType:
    if not all(n is None or (isinstance(n, int | np.integer) and n >= 0) for n in shape):
        raise ValueError(f"the shape of {name!r} must hold lengths or None, got {shape}")
    return TensorType(dtype_name(dtype), tuple(None if n is None else int(n) for n in shape))


def tensor(name: str | None, dtype: DTypeLike, shape: Sequence[int | None]) -> Tensor:
    """Return an input.

    Args:
        name: Its name in errors and explanations, and as a keyword of a call.
        dtype: Its dtype.
        shape: Its lengths. None stands for one that may change between calls.

    Examples:
        >>> jl.tensor("x", "float32", (None, 3)).static_shape
        (None, 3)
    """
    return Tensor(_declared(name, dtype, shape), name)


def scalar(name: str | None, dtype: DTypeLike = "float64") -> Tensor:
    """Return an input with no axes.

    Args:
        name: Its name.
        dtype: Its dtype.

    Examples:
        >>> n = jl.scalar("n", "int64")
        >>> print(jl.function([n], n + 1)(n=2))
        3
    """
    return tensor(name, dtype, ())


def _as_array(value: TensorLike, dtype: DTypeLike | None) -> np.ndarray:
    if is_masked(value):
        raise TypeError("a masked array cannot be used in a graph: fill it first with .filled()")
    array = np.asarray(value, dtype)
    return array.astype(dtype_name(array.dtype.newbyteorder("=")))


def constant(value: Any, dtype: DTypeLike | None = None, name: str | None = None) -> Constant:
    """Return a fixed value. Arrays and numbers in an expression become one by themselves.

    Args:
        value: The value, which is copied.
        dtype: Its dtype. Without one, a Python number takes that of the arrays that it meets.
        name: Its name.

    Examples:
        >>> (jl.constant(0.5) * jl.scalar("x", "float32")).dtype
        dtype('float32')
    """
    if dtype is None and type(value) in (bool, int, float, complex):
        return Constant(value, name=name)
    data = _as_array(value, dtype)
    return Constant(data, None if dtype is None else TensorType(data.dtype.name, data.shape), name)


def shared(
    value: ArrayLike, name: str | None = None, shape: Sequence[int | None] | None = None
) -> Shared:
    """Return state: a variable that keeps its value between calls.

    It has `get_value()` and `set_value(value)`, and `jl.function` takes `updates` for it.

    Args:
        value: The first value, which is copied.
        name: Its key in `f.state`.
        shape: The lengths that every value must have, with None for a free one. By default all are
            free, so none is static.

    Examples:
        >>> count = jl.shared(0, "count")
        >>> step = jl.function([], count, updates={count: count + 1})
        >>> print(step(), step(), count.get_value())
        0 1 2
    """
    with jax.enable_x64(True):
        array = value if isinstance(value, jax.Array) else _as_array(value, None)
        declared = _declared(name, array.dtype, [None] * array.ndim if shape is None else shape)
        require_shape(array, declared, f"the value of the shared variable {name!r}")
        return Shared(_on_device(array.astype(array.dtype)), name, declared)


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
