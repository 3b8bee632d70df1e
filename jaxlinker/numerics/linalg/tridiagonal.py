"""LU factors of one tridiagonal matrix and systems with them, in the layout of LAPACK's gttrf."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlinker.numerics import varying


class Factors(NamedTuple):
    """``pivots`` counts from one: entry ``i`` is ``i + 2`` where rows were exchanged."""

    multipliers: Array
    main: Array
    first_upper: Array
    second_upper: Array
    pivots: Array


def factor(lower: Array, main: Array, upper: Array) -> Factors:
    """Eliminate with partial pivoting, given the three diagonals."""
    n = len(main)
    if lower.shape != (n - 1,) or upper.shape != (n - 1,):
        shapes = lower.shape, main.shape, upper.shape
        raise ValueError(f"shapes {shapes} are not those of a tridiagonal matrix's diagonals")

    def step(row: Array, below: Array) -> tuple[Array, list[Array]]:
        exchange = _size(row[0]) < _size(below[0])
        top, rest = jnp.where(exchange, below, row), jnp.where(exchange, row, below)
        multiplier = rest[0] / jnp.where(top[0] == 0, 1, top[0])
        return jnp.pad((rest - multiplier * top)[1:], (0, 1)), [multiplier, top, exchange]

    rows = jnp.stack([jnp.pad(lower, (1, 0)), main, jnp.pad(upper, (0, 1))], -1)
    last, steps = varying.scan(step, jnp.roll(rows[0], -1), rows[1:])
    multipliers, tops, exchanged = steps
    pivots = jnp.arange(1, n + 1, dtype=np.int32) + jnp.pad(exchanged, (0, 1))
    return Factors(multipliers, jnp.append(tops[:, 0], last[0]), tops[:, 1], tops[:-1, 2], pivots)


def _size(x: Array) -> Array:
    return abs(x.real) + abs(x.imag)


def solve(factors: Factors, b: Array, *, transposed: bool = False) -> Array:
    """Solve with the factored matrix or its transpose, for a vector or a matrix ``b``."""
    multipliers, main, first, second, pivots = factors
    n = len(main)
    if len(b) != n:
        raise ValueError(f"a right-hand side of shape {b.shape} does not fit {n} equations")
    steps = multipliers, pivots[:-1] != np.arange(1, n, dtype=np.int32)

    def eliminate(row: Array, inputs: Sequence[Array]) -> tuple[Array, Array]:
        multiplier, exchange, below = inputs
        top, rest = jnp.where(exchange, below, row), jnp.where(exchange, row, below)
        return rest - multiplier * top, top

    def eliminate_transposed(below: Array, inputs: Sequence[Array]) -> tuple[Array, Array]:
        multiplier, exchange, row = inputs
        row = row - multiplier * below
        return jnp.where(exchange, below, row), jnp.where(exchange, row, below)

    if transposed:
        y = _substitute(main, first, second, b, reverse=False)
        start, rest = varying.scan(eliminate_transposed, y[-1], (*steps, y[:-1]), reverse=True)
        return jnp.concatenate([start[None], rest])
    end, rest = varying.scan(eliminate, b[0], (*steps, b[1:]))
    return _substitute(main, first, second, jnp.concatenate([rest, end[None]]), reverse=True)


def _substitute(main: Array, first: Array, second: Array, b: Array, *, reverse: bool) -> Array:
    def step(
        previous: tuple[Array, Array], inputs: Sequence[Array]
    ) -> tuple[tuple[Array, Array], Array]:
        pivot, near, far, row = inputs
        x = (row - near * previous[0] - far * previous[1]) / pivot
        return (x, previous[0]), x

    def padded(band: Array) -> Array:
        missing = len(main) - len(band)
        return jnp.pad(band, (0, missing) if reverse else (missing, 0))

    zero = jnp.zeros_like(b[0])
    rows = main, padded(first), padded(second), b
    return varying.scan(step, (zero, zero), rows, reverse=reverse)[1]
