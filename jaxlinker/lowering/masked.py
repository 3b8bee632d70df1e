"""``x[mask]`` in a form of fixed shape, for graphs that only reduce it or write it back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.lowering.checks import passed
from jaxlinker.lowering.scope import Signal, current_scope, require
from jaxlinker.lowering.values import Array, Operand, Value


class NoFixedShape(Signal):
    """This use of a `Masked` value needs its true shape."""


@dataclass(frozen=True, eq=False)
class Masked:
    """The rows of `data` along `axis` at which `mask`, flattened, is true.

    The other rows repeat a selected one, so that no function makes a NaN of them that could reach
    a gradient. `origins` is the linker's record of the steps that selected.
    """

    data: jax.Array
    mask: jax.Array
    axis: int
    origins: frozenset[Any] = frozenset()

    @property
    def count(self) -> jax.Array:
        return jnp.sum(self.mask)

    @property
    def shape(self) -> tuple[int | jax.Array, ...]:
        """The true shape, of which one length is traced."""
        return (*self.data.shape[: self.axis], self.count, *self.data.shape[self.axis + 1 :])

    @property
    def valid(self) -> jax.Array:
        """The mask in a shape that broadcasts with `data`."""
        return self.mask.reshape(-1, *[1] * (self.data.ndim - self.axis - 1))

    def filled(self, value: Operand) -> jax.Array:
        """Return `data` with `value` in the rows that are not selected."""
        return jnp.where(self.valid, self.data, jnp.asarray(value, self.data.dtype))


def merge_axes(x: jax.Array, axis: int, mask: jax.Array) -> jax.Array:
    """Return `x` with the axes that `mask` covers, from `axis` on, made into one."""
    return x.reshape(*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])


def select(x: jax.Array, mask: jax.Array, axis: int) -> Masked:
    """Return ``x[mask]``, where `mask` covers the axes from `axis` on and has a nonzero size."""
    rows = Masked(merge_axes(x, axis, mask), mask, axis)
    first = jax.lax.dynamic_index_in_dim(rows.data, jnp.argmax(mask), axis)
    filler = jax.lax.stop_gradient(jnp.where(mask.any(), first, jnp.ones_like(first)))
    return replace(rows, data=jnp.where(rows.valid, rows.data, filler))


def elementwise(fn: Callable[..., Value]) -> Callable[..., Value]:
    """Return the masked form of a function that broadcasts its inputs."""

    def masked(*inputs: Masked | Array) -> Masked | Sequence[Masked]:
        first = next(x for x in inputs if isinstance(x, Masked))
        from_end = first.axis - first.data.ndim
        for x in inputs:
            if isinstance(x, Masked):
                if x.mask is not first.mask or x.axis - x.data.ndim != from_end:
                    raise NoFixedShape
            elif jnp.ndim(x) >= -from_end and x.shape[from_end] != 1:
                raise NoFixedShape
        statuses = current_scope().statuses
        earlier = len(statuses)
        result = fn(*(x.data if isinstance(x, Masked) else x for x in inputs))
        # If no row is selected, the checks that `fn` made saw only filler, and do not count.
        statuses[earlier:] = [jnp.where(first.mask.any(), s, passed()) for s in statuses[earlier:]]
        return jax.tree.map(lambda data: Masked(data, first.mask, data.ndim + from_end), result)

    return masked


def product(fn: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable[..., Masked | jax.Array]:
    """Return the masked form of a product of vectors or matrices."""

    def masked(a: Masked | jax.Array, b: Masked | jax.Array) -> Masked | jax.Array:
        left, right = (x.data if isinstance(x, Masked) else x for x in (a, b))
        if (jnp.ndim(left), jnp.ndim(right)) not in ((1, 1), (1, 2), (2, 1), (2, 2)):
            raise NoFixedShape
        if isinstance(a, Masked) and isinstance(b, Masked):
            if a.mask is b.mask and (a.axis, b.axis) == (left.ndim - 1, 0):
                return fn(a.filled(0), b.filled(0))
        elif isinstance(a, Masked) and a.axis < left.ndim - 1:
            return Masked(fn(left, right), a.mask, 0)
        elif isinstance(b, Masked) and b.axis > 0:
            return Masked(fn(left, right), b.mask, left.ndim - 1)
        raise NoFixedShape

    return masked


def _identity(name: str, dtype: np.dtype) -> float:
    if name in ("sum", "any", "prod", "all"):
        return name in ("prod", "all")
    if dtype.kind == "b":
        return name == "min"
    if dtype.kind in "iu":
        return jnp.iinfo(dtype).max if name == "min" else jnp.iinfo(dtype).min
    return jnp.inf if name == "min" else -jnp.inf


def reduction(
    name: str, axes: tuple[int, ...] | None, fn: Callable[[jax.Array], jax.Array]
) -> Callable[[Masked], Masked | jax.Array]:
    """Return the masked form of `fn`, which is the reduction `name` over `axes`."""

    def masked(x: Masked) -> Masked | jax.Array:
        ndim = x.data.ndim
        reduced = range(ndim) if axes is None else [axis % ndim for axis in axes]
        if x.axis not in reduced:
            data = fn(x.data)
            dropped = 0 if data.ndim == ndim else sum(axis < x.axis for axis in reduced)
            return Masked(data, x.mask, x.axis - dropped)
        if name == "mean":
            mean_of_all = fn(x.filled(0))
            return mean_of_all * (x.mask.size / x.count).astype(mean_of_all.dtype)
        if name not in ("sum", "prod", "any", "all", "max", "min"):
            raise NoFixedShape
        if name in ("max", "min"):
            require(x.count > 0, ValueError, f"zero-size array to reduction operation {name}")
        return fn(x.filled(_identity(name, x.data.dtype)))

    return masked
