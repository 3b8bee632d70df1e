"""What a rule is given: one equation, with the true and the padded length of each axis.

A padded array holds its true elements at the start of each axis. The rest may hold anything, NaN
included, so a rule that reads across an axis must fill the padding first.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim as varies
from jax.extend.core import JaxprEqn, Literal, Var

from jaxlinker.linker.pad.buckets import formula
from jaxlinker.linker.upstream import Dim
from jaxlinker.lowering.values import Operand

Dims: TypeAlias = Sequence[Dim]
Results: TypeAlias = Array | Sequence[Array]
Rule: TypeAlias = Callable[..., Results]
RULES: dict[str, Rule] = {}
R = TypeVar("R", bound=Rule)


class Unpaddable(Exception):
    """No padded program can be made. The message says which operation is the cause."""


def rule(names: str) -> Callable[[R], R]:
    """Register ``function(ctx, *operands)`` for the primitives of these names."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Padder:
    """Gives the padded and the true length of each axis in one program, and fills the padding.

    `capacities` holds the padded lengths, and `sizes` the traced values of the symbols. In a
    program for a file the capacities are symbolic too, so a rule may not branch on their values.
    """

    def __init__(self, capacities: Mapping[Dim, Any], sizes: Sequence[Array]) -> None:
        self._capacities, self._sizes = capacities, sizes
        self._lengths = {dim: formula(str(dim))(sizes) for dim in capacities}
        # By id, the arrays whose padding is known to be zero: filling a large one costs a copy.
        self.zeroed: dict[int, Array] = {}

    def capacity(self, dim: Dim) -> int:
        """Return the padded length of an axis."""
        return self._capacities[dim] if varies(dim) else int(dim)

    def padded_shape(self, shape: Dims) -> tuple[int, ...]:
        return tuple(map(self.capacity, shape))

    def true(self, dim: Dim) -> int | Array:
        """Return the value of a size: an int, or a traced scalar if it varies."""
        if not varies(dim):
            return int(dim)
        return self._lengths[dim] if dim in self._lengths else formula(str(dim))(self._sizes)

    def mask(self, shape: Dims, axes: Iterable[int]) -> Array | None:
        """Return where an array is not padding along `axes`, or None if none of them varies."""
        masks = [
            along(axis, self.capacity(n), len(shape)) < jnp.asarray(self.true(n), "int32")
            for axis in axes
            if varies(n := shape[axis])
        ]
        return reduce(jnp.logical_and, masks) if masks else None

    def filled(self, x: Array, shape: Dims, axes: Iterable[int], value: Operand) -> Array:
        """Return `x` with `value` in its padding along `axes`."""
        if id(x) in self.zeroed and isinstance(value, int) and value == 0:
            return x
        mask = self.mask(shape, axes)
        return x if mask is None else jnp.where(mask, x, jnp.asarray(value, x.dtype))


@dataclass(frozen=True)
class RuleContext:
    """One equation of a padded program. `run` evaluates an inner jaxpr; `place` names the node."""

    equation: JaxprEqn
    padder: Padder
    run: Callable[..., list[Array]]
    place: str

    def __getitem__(self, name: str) -> Any:
        return self.equation.params[name]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def shape(self, position: int = 0) -> Dims:
        """Return the symbolic shape of an operand."""
        return shape_of(self.equation.invars[position])

    def result(self, position: int = 0) -> Dims:
        """Return the symbolic shape of a result."""
        return shape_of(self.equation.outvars[position])

    def filled(self, x: Array, axes: Iterable[int], value: Operand, position: int = 0) -> Array:
        """Return `x`, the operand at `position`, with `value` in its padding along `axes`."""
        return self.padder.filled(x, self.shape(position), axes, value)

    def bind(self, *operands: Array, **changes: object) -> Any:
        """Apply the primitive, with some parameters changed."""
        return self.equation.primitive.bind(*operands, **self.equation.params | changes)

    def refusal(self, why: str) -> Unpaddable:
        where = f", in node {self.place}" if self.place else ""
        return Unpaddable(f"{self.name} {why}{where}")

    def require_fixed(self, *dims: Dim, what: str) -> None:
        if any(map(varies, dims)):
            raise self.refusal(f"has no rule for padding where {what} varies")


def shape_of(variable: Var | Literal) -> Dims:
    return getattr(variable.aval, "shape", ())


def along(axis: int, length: int, ndim: int) -> Array:
    """Return the positions along one axis, in a shape that broadcasts."""
    return lax.broadcasted_iota("int32", [length if i == axis else 1 for i in range(ndim)], axis)


def fitted(x: Array, shape: Sequence[int]) -> Array:
    """Return `x` cut or extended at the end of each axis."""
    if np.shape(x) == tuple(shape):
        return x
    if any(map(varies, [*x.shape, *shape])):  # A negative width cuts.
        return lax.pad(x, jnp.zeros((), x.dtype), [(0, n - m, 0) for n, m in zip(shape, x.shape)])
    x = lax.slice(x, [0] * x.ndim, list(map(min, x.shape, shape)))
    widths = [(0, n - m, 0) for n, m in zip(shape, x.shape)]
    return x if x.shape == tuple(shape) else lax.pad(x, jnp.zeros((), x.dtype), widths)


def fitted_along(x: Array, axis: int, length: int) -> Array:
    return fitted(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))


def neutral(name: str, dtype: np.dtype) -> Operand:
    """Return the identity element of the operation `name`."""
    if name in ("sum", "add", "sub", "or", "xor", "prod", "mul"):
        return name in ("prod", "mul")
    if dtype.kind == "b":
        return name in ("min", "and")
    if name == "and":
        return ~np.zeros((), dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if name == "min" else jnp.iinfo(dtype).min
    if not jax.dtypes.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise Unpaddable(f"{dtype} has no element to pad the operation {name} with")
    return np.inf if name == "min" else -np.inf
