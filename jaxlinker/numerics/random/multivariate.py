"""Draws of correlated normal vectors and matrices, and of stick-breaking weights."""

import math

import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics.linalg import cholesky, matmul
from jaxlinker.numerics.random.bits import Shape, exponentials, normals
from jaxlinker.numerics.random.interface import sampler


def covariance_factor(covariance: Array, method: str) -> Array:
    """A matrix A with A A' = `covariance`, by "cholesky", "svd" or "eigh" as NumPy does them."""
    if method == "cholesky":
        return cholesky(covariance)
    if method == "svd":
        vectors, values, _ = jnp.linalg.svd(covariance)
    else:
        values, vectors = jnp.linalg.eigh(covariance, symmetrize_input=False)
        # The zero eigenvalues of a singular covariance come out with either sign.
        rounding = values.shape[-1] * jnp.finfo(values.dtype).eps * values[..., -1:]
        values = jnp.where(values < -rounding, values, jnp.maximum(values, 0))
    return vectors * jnp.sqrt(values)[..., None, :]


@sampler(core_ndims=[1, 2])
def multivariate_normal(key: Array, mean: Array, factor: Array, shape: Shape) -> Array:
    """Normal vectors of covariance `factor` times its transpose."""
    noise = normals(key, (*shape, factor.shape[-1]))
    if math.prod(factor.shape[:-2]) == 1:
        return mean + matmul(noise, factor.reshape(factor.shape[-2:]).T)
    return mean + jnp.einsum("...ij,...j->...i", factor, noise, precision="highest")


@sampler(core_ndims=[2, 2, 2])
def matrix_normal(key: Array, mean: Array, rows: Array, columns: Array, shape: Shape) -> Array:
    """Normal matrices, given factors of the covariance among `rows` and among `columns`."""
    noise = normals(key, (*shape, rows.shape[-1], columns.shape[-1]))
    return mean + jnp.einsum("...ij,...jk,...lk->...il", rows, noise, columns, precision="highest")


@sampler(core_ndims=[1])
def stick_breaking(key: Array, alpha: Array, shape: Shape) -> Array:
    """The K + 1 pieces of a stick from which beta(1, alpha[..., k]) of the rest is broken off."""
    log_kept = -exponentials(key, (*shape, alpha.shape[-1])) / alpha
    whole = jnp.ones((*shape, 1), alpha.dtype)
    left = jnp.concatenate([whole, jnp.exp(jnp.cumsum(log_kept, axis=-1))], axis=-1)
    return left * jnp.concatenate([-jnp.expm1(log_kept), whole], axis=-1)
