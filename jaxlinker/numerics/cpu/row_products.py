"""Inner products of rows that are paired at compile time, as in a matrix factorisation.

XLA stores the gathered rows of ``(x[left] * y[right]).sum(1)``, and the updates of both scatters
in its gradient. Here each of the three is one pass. They are the derivatives of one form, the sum
of ``w[i] * x[left[i]] @ y[right[i]]``, so two primitives give derivatives of any order.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxlinker.numerics import primitives
from jaxlinker.numerics.cpu.constant_matrix import ConstantMatrix, multiply, rows_at

MAX_WIDTH = 64  # The sum over a row is unrolled.
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class RowProducts:
    """Row numbers, in range and not negative, for two matrices with `shape` rows."""

    left: np.ndarray
    right: np.ndarray
    shape: tuple[int, int]

    def __call__(self, x: Array, y: Array) -> Array:
        """Return ``(x[left] * y[right]).sum(1)``, for matrices of one dtype and width."""
        return _inner.bind(x, y, pairs=self)

    def __repr__(self) -> str:
        return f"RowProducts({self.left.size} of {self.shape})"

    @property
    def flipped(self) -> RowProducts:
        return RowProducts(self.right, self.left, (self.shape[1], self.shape[0]))


def _inner_products(x: Array, y: Array, pairs: RowProducts) -> Array:
    x, y = lax.optimization_barrier((x, y))
    terms = rows_at(x, pairs.left) * rows_at(y, pairs.right)
    return lax.optimization_barrier(reduce(operator.add, (terms[:, i] for i in range(x.shape[1]))))


def _weighted_rows(weights: Array, y: Array, pairs: RowProducts) -> Array:
    """Return the gradient in x of the weighted sum of the inner products."""
    weights = lax.optimization_barrier(weights)
    return multiply(y, ConstantMatrix(pairs.left, pairs.right, pairs.shape, weights))


def _primitive(name: str, kernel: Callable[..., Array], shape: Callable[..., Shape]) -> Primitive:
    def batched(
        xs: Sequence[Array], axes: Sequence[int | None], pairs: RowProducts
    ) -> tuple[Array, int]:
        return jax.vmap(partial(kernel, pairs=pairs), tuple(axes))(*xs), 0

    return primitives.define(name, kernel, lambda _, y, pairs: shape(pairs, y.shape[1]), batched)


_inner = _primitive("inner_products", _inner_products, lambda pairs, _: pairs.left.shape)
_weighted = _primitive("weighted_rows", _weighted_rows, lambda pairs, n: (pairs.shape[0], n))
ad.defbilinear(
    _inner,
    lambda weights, _, y, pairs: _weighted.bind(weights, y, pairs=pairs),
    lambda weights, x, _, pairs: _weighted.bind(weights, x, pairs=pairs.flipped),
)
ad.defbilinear(
    _weighted,
    lambda x, _, y, pairs: pairs(x, y),
    lambda x, weights, _, pairs: _weighted.bind(weights, x, pairs=pairs.flipped),
)
