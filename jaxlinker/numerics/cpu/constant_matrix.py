"""Multiplying by a sparse matrix that is known at compile time, with gathers alone.

On the CPU a scatter costs about three gathers, and keeps XLA from compiling the loop around it
into one kernel. The derivative of a gather is a scatter, so the product is a primitive whose
transpose is the product with the transposed matrix.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxlinker.numerics import primitives

_SCATTER_COST = 3
_WIDTHS = range(1, 9)


@dataclass(frozen=True, eq=False, repr=False)
class ConstantMatrix:
    """A matrix in COO form, with entries in any order. Without `weights` each entry is one.

    Only `multiply` takes traced weights. There a zero weight adds nothing, even times NaN.
    """

    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]
    weights: np.ndarray | Array | None = None

    def __matmul__(self, x: Array) -> Array:
        """Multiply along the first axis of `x`, which is not empty."""
        return _product.bind(x, matrix=self)

    def __repr__(self) -> str:
        return f"ConstantMatrix({self.shape}, {self.rows.size} entries)"


def _runs(lengths: np.ndarray, width: int) -> np.ndarray:
    """Return how many runs of `width` entries each row needs. A run is summed without a scatter."""
    return np.maximum(-(-lengths // width), 1)


def _best_width(lengths: np.ndarray) -> int | None:
    """Return the cheapest width of a run, or None if padding would cost more than a scatter."""

    def cost(width: int) -> int:
        runs = int(_runs(lengths, width).sum())
        return runs * (width if runs == lengths.size else width + _SCATTER_COST)

    width = min(_WIDTHS, key=cost)
    return width if cost(width) <= _SCATTER_COST * lengths.sum() else None


def rows_at(x: Array, positions: np.ndarray) -> Array:
    """Return rows of `x`, and zero for the position one past the end."""
    mode = "fill" if (positions == len(x)).any() else "promise_in_bounds"
    return x.at[positions].get(mode=mode, fill_value=0, wrap_negative_indices=False)


def _terms(x: Array, matrix: ConstantMatrix, entries: np.ndarray) -> Array:
    """Return the terms of some entries, and zero for the entry one past the end."""
    columns, weights = matrix.columns, matrix.weights
    shape = -1, *[1] * (x.ndim - 1)
    if isinstance(weights, Array):
        chosen = rows_at(weights, entries).reshape(shape)
        return jnp.where(chosen == 0, 0, chosen * rows_at(x, columns.take(entries, mode="clip")))
    rows = rows_at(x, np.pad(columns, (0, 1), constant_values=len(x))[entries])
    return rows if weights is None else rows * np.pad(weights, (0, 1))[entries].reshape(shape)


def multiply(x: Array, matrix: ConstantMatrix) -> Array:
    """The kernel of ``matrix @ x``."""
    # XLA would otherwise compute an element of `x` again for each entry that reads it.
    x = lax.optimization_barrier(x)
    n_rows = matrix.shape[0]
    lengths = np.bincount(matrix.rows, minlength=n_rows)
    width = _best_width(lengths)
    if width is None:
        total = jnp.zeros((n_rows, *x.shape[1:]), x.dtype).at[matrix.rows]
        terms = _terms(x, matrix, np.arange(matrix.rows.size, dtype=np.int32))
        return total.add(terms, mode="promise_in_bounds", wrap_negative_indices=False)

    runs = _runs(lengths, width)
    n_runs = int(runs.sum())
    order = np.argsort(matrix.rows, kind="stable")
    padding = runs * width - lengths
    places = np.arange(order.size) + np.repeat(np.cumsum(padding) - padding, lengths)
    entries = np.full(n_runs * width, order.size, np.int32)
    entries[places] = order
    lanes = np.ascontiguousarray(entries.reshape(n_runs, width).T)
    sums = reduce(operator.add, (_terms(x, matrix, lane) for lane in lanes))
    if n_runs == n_rows:
        return lax.optimization_barrier(sums)  # Or each reader would repeat the gathers.
    owners = np.repeat(np.arange(n_rows, dtype=np.int32), runs)
    rest = ConstantMatrix(owners, np.arange(n_runs, dtype=np.int32), (n_rows, n_runs))
    return multiply(sums, rest)


def _transpose(cotangent: Array, _: object, matrix: ConstantMatrix) -> list[Array]:
    n_rows, n_columns = matrix.shape
    flipped = ConstantMatrix(matrix.columns, matrix.rows, (n_columns, n_rows), matrix.weights)
    return [flipped @ ad.instantiate_zeros(cotangent)]


def _batched(
    operands: Sequence[Array], axes: Sequence[int], matrix: ConstantMatrix
) -> tuple[Array, int]:
    x = jnp.moveaxis(operands[0], axes[0], -1)
    return matrix @ x, x.ndim - 1


_product = primitives.define(
    "sparse_product", multiply, lambda x, matrix: (matrix.shape[0], *x.shape[1:]), _batched
)
ad.deflinear2(_product, _transpose)
