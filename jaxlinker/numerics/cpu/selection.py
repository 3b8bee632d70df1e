"""Gathers and scatters by known indices, as one primitive that is its own transpose.

The derivative of a gather is a scatter, which on the CPU fuses with nothing and keeps XLA from
compiling the loop around it into one kernel. With known indices, most can be gathers too.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jaxlinker.numerics import primitives
from jaxlinker.numerics.cpu.constant_matrix import ConstantMatrix, multiply

_MAX_UNROLLED_TERMS = 4
# XLA hands a larger sum to a library, which also keeps a loop from being one kernel.
_MAX_TABLE_SIZE = 4095
# A scatter waits for each addition if the next has the same target, as in data sorted by group.
_MAX_SHARE_OF_REPEATS = 0.75


@dataclass(frozen=True, eq=False)
class Selection:
    """The linear map along the last axis that adds ``x[sources[i]]`` to ``y[targets[i]]``."""

    targets: np.ndarray
    sources: np.ndarray
    n_targets: int
    n_sources: int

    def __call__(self, x: Array) -> Array:
        return _select.bind(x, selection=self)

    def __repr__(self) -> str:
        return f"Selection({self.n_sources} to {self.n_targets})"

    def transposed(self) -> "Selection":
        return Selection(self.sources, self.targets, self.n_sources, self.n_targets)


def _take(x: Array, index: np.ndarray) -> Array:
    if np.array_equal(index, np.arange(x.shape[-1])):
        return x
    return x.at[..., _narrow(index)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _narrow(index: np.ndarray) -> np.ndarray:
    return index.astype("int32") if index.max() < 2**31 else index


def _kernel(x: Array, selection: Selection) -> Array:
    targets, n = selection.targets, selection.n_targets
    counts = np.bincount(targets, minlength=n)
    depth = counts.max()
    unrolled = depth <= _MAX_UNROLLED_TERMS and n * depth <= 2 * len(targets)
    if not (unrolled or n * depth <= _MAX_TABLE_SIZE):
        if (targets[1:] == targets[:-1]).mean() > _MAX_SHARE_OF_REPEATS:
            matrix = ConstantMatrix(targets, _narrow(selection.sources), (n, selection.n_sources))
            return jnp.moveaxis(multiply(jnp.moveaxis(x, -1, 0), matrix), 0, -1)
        place = jnp.zeros((*x.shape[:-1], n), x.dtype).at[..., _narrow(targets)]
        values = _take(x, selection.sources)
        return place.add(values, mode="promise_in_bounds", wrap_negative_indices=False)
    # Row k of the table has the k-th source of each target.
    used = np.arange(depth)[:, None] < counts
    table = np.zeros(used.shape, "int64")
    table.T[used.T] = selection.sources[np.argsort(targets, kind="stable")]

    def terms(rows: int | slice) -> Array:
        values = _take(x, table[rows])
        return values if used[rows].all() else jnp.where(used[rows], values, 0)

    if depth > _MAX_UNROLLED_TERMS:
        return terms(slice(None)).sum(-2)
    return reduce(operator.add, map(terms, range(depth)))


def _batched(xs: Sequence[Array], axes: Sequence[int], selection: Selection) -> tuple[Array, int]:
    return selection(jnp.moveaxis(xs[0], axes[0], 0)), 0


_select = primitives.define(
    "select", _kernel, lambda x, selection: (*x.shape[:-1], selection.n_targets), _batched
)
ad.deflinear2(_select, lambda cotangent, x, selection: [selection.transposed()(cotangent)])
