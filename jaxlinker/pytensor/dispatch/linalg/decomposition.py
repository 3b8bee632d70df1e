"""Cholesky, LU and QR."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.decomposition.lu import LU, LUFactor, PivotToPermutations
from pytensor.tensor.linalg.decomposition.qr import QR

from jaxlinker.dispatch import jax_funcify, require
from jaxlinker.lowering.registry import pack
from jaxlinker.numerics import linalg
from jaxlinker.numerics.linalg.products import in_full_precision
from jaxlinker.numerics.linalg.stacks import nan_where
from jaxlinker.pytensor.dispatch.linalg.inputs import floats, require_finite


@jax_funcify.register(Cholesky)
def lower_cholesky(op: Cholesky) -> Callable[[Array], Array]:
    return lambda a: linalg.cholesky(*floats(a), lower=op.lower)


@jax_funcify.register(LU)
def lower_lu(op: LU) -> Callable[[Array], tuple[Array, ...]]:
    def lu(a: Array) -> tuple[Array, ...]:
        [a] = floats(a)
        require_finite(a)
        m, k = a.shape[0], min(a.shape)
        packed, _, order = lax.linalg.lu(a)
        lower = jnp.tril(packed[:, :k], -1) + jnp.eye(m, k, dtype=a.dtype)
        upper = jnp.triu(packed[:k])
        if op.permute_l:
            return lower[jnp.argsort(order)], upper
        return jnp.argsort(order) if op.p_indices else np.arange(m)[:, None] == order, lower, upper

    return lu


@jax_funcify.register(LUFactor)
def lower_lu_factor(op: LUFactor) -> Callable[[Array], tuple[Array, Array]]:
    def lu_factor(a: Array) -> tuple[Array, Array]:
        packed, pivots, _ = lax.linalg.lu(*floats(a))
        return nan_where((jnp.diagonal(packed) == 0).any(), packed), pivots

    return lu_factor


@jax_funcify.register(PivotToPermutations)
def lower_pivot_to_permutations(op: PivotToPermutations) -> Callable[[Array], Array]:
    def permutation(pivots: Array) -> Array:
        n = len(pivots)
        message = f"pivot {{value}} is out of bounds for {n} rows"
        require((pivots >= np.int32(-n)) & (pivots < np.int32(n)), IndexError, message, pivots)
        order = lax.linalg.lu_pivots_to_permutation(pivots.astype(np.int32) % max(n, 1), n)
        return order if op.inverse else jnp.argsort(order)

    return permutation


@jax_funcify.register(QR)
def lower_qr(op: QR) -> Callable[[Array], Array | list[Array]]:
    def qr(a: Array) -> Array | list[Array]:
        [a] = floats(a)
        m, n = a.shape
        # JAX differentiates only the economic form, which for a wide matrix is the full one.
        full = op.mode == "full" and m > n
        q, r, *order = in_full_precision(
            lambda a: list(lax.linalg.qr(a, pivoting=op.pivoting, full_matrices=full)), a
        )
        if op.mode == "r":
            return pack([jnp.pad(r, [(0, m - len(r)), (0, 0)]), *order])
        if op.mode == "raw":
            reflectors, scales = jnp.linalg.qr(a[:, order[0]] if order else a, mode="raw")
            return [reflectors.T, scales, r, *order]
        return [q, r, *order]

    return qr
