"""Multiplying by a sparse matrix that is known at compile time, with gathers alone.

On the CPU a scatter costs about three gathers, and keeps XLA from compiling the loop around it
into one kernel. The derivative of a gather is a scatter, so the product is a primitive whose
transpose is the product with the transposed matrix.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_SCATTER_COST = 3
_WIDTHS = range(1, 9)


@dataclass(frozen=True, eq=False, repr=False)
class ConstantMatrix:
    """Entries in any order. Without `weights` each of them is one."""

    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]
    weights: np.ndarray | None = None

    def __matmul__(self, x: Array) -> Array:
        """Multiply along the first axis of `x`, which is not empty."""
        return _product.bind(x, matrix=self)

    def __repr__(self) -> str:
        return f"ConstantMatrix({self.shape}, {self.rows.size} entries)"


def _runs(lengths: np.ndarray, width: int) -> np.ndarray:
    """Return into how many runs of `width` entries each row is cut."""
    return np.maximum(-(-lengths // width), 1)


def _best_width(lengths: np.ndarray) -> int | None:
    """Return the cheapest width of a run, or None if padding would cost more than a scatter."""

    def cost(width: int) -> int:
        runs = int(_runs(lengths, width).sum())
        return runs * (width if runs == lengths.size else width + _SCATTER_COST)

    width = min(_WIDTHS, key=cost)
    return width if cost(width) <= _SCATTER_COST * lengths.sum() else None


def _terms(x: Array, columns: np.ndarray, weights: np.ndarray | None) -> Array:
    """Return weighted rows of `x`, and zero for the column one past the end."""
    mode = "fill" if (columns == len(x)).any() else "promise_in_bounds"
    rows = x.at[columns].get(mode=mode, fill_value=0, wrap_negative_indices=False)
    return rows if weights is None else rows * weights.reshape(-1, *[1] * (x.ndim - 1))


def _kernel(x: Array, matrix: ConstantMatrix) -> Array:
    # XLA would otherwise compute an element of `x` again for each entry that reads it.
    x = lax.optimization_barrier(x)
    n_rows = matrix.shape[0]
    lengths = np.bincount(matrix.rows, minlength=n_rows)
    width = _best_width(lengths)
    if width is None:
        total = jnp.zeros((n_rows, *x.shape[1:]), x.dtype).at[matrix.rows]
        terms = _terms(x, matrix.columns, matrix.weights)
        return total.add(terms, mode="promise_in_bounds", wrap_negative_indices=False)

    runs = _runs(lengths, width)
    n_runs = int(runs.sum())
    order = np.argsort(matrix.rows, kind="stable")
    padding = runs * width - lengths
    places = np.arange(order.size) + np.repeat(np.cumsum(padding) - padding, lengths)

    def lanes(values: np.ndarray, filler: int) -> list[Any]:
        padded = np.full(n_runs * width, filler, values.dtype)
        padded[places] = values[order]
        return list(np.ascontiguousarray(padded.reshape(n_runs, width).T))

    weights = [None] * width if matrix.weights is None else lanes(matrix.weights, 0)
    terms_of_lanes = (_terms(x, c, w) for c, w in zip(lanes(matrix.columns, len(x)), weights))
    sums = reduce(operator.add, terms_of_lanes)
    if n_runs == n_rows:
        return lax.optimization_barrier(sums)  # Or each reader would repeat the gathers.
    owners = np.repeat(np.arange(n_rows, dtype=np.int32), runs)
    rest = ConstantMatrix(owners, np.arange(n_runs, dtype=np.int32), (n_rows, n_runs))
    return _kernel(sums, rest)


def _result(x: Any, matrix: ConstantMatrix) -> Any:
    return jax.core.ShapedArray((matrix.shape[0], *x.shape[1:]), x.dtype)


def _transpose(cotangent: Array, _: Any, matrix: ConstantMatrix) -> list[Array]:
    n_rows, n_columns = matrix.shape
    flipped = ConstantMatrix(matrix.columns, matrix.rows, (n_columns, n_rows), matrix.weights)
    return [flipped @ ad.instantiate_zeros(cotangent)]


def _batched(operands: Any, axes: Any, matrix: ConstantMatrix) -> tuple[Array, int]:
    x = jnp.moveaxis(operands[0], axes[0], -1)
    return matrix @ x, x.ndim - 1


_product = Primitive("jaxlinker_sparse_product")
_product.def_impl(_kernel)
_product.def_abstract_eval(_result)
ad.deflinear2(_product, _transpose)
batching.primitive_batchers[_product] = _batched
mlir.register_lowering(_product, mlir.lower_fun(_kernel, multiple_results=False))
