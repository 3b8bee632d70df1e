"""Lowerings of Ops that draw random values. Parameters that PyTorch refuses raise."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlinker.lowering.registry import Lowering, from_position, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Operand, as_new_shape, canonical, cast
from jaxlinker.numerics import random
from jaxlinker.numerics.random.bits import Shape
from jaxlinker.ops.draws import Choice, Draw, Permutation


def _uniform(key: Array, low: Operand, high: Operand, shape: Shape, dtype: np.dtype) -> Array:
    """Draws below `high`, which rounding to a narrow dtype could otherwise reach."""
    draws = random.uniform(key, low, high, shape=shape, dtype=dtype)
    return jnp.where(draws == jnp.asarray(high, dtype), jnp.asarray(low, dtype), draws)


def _integers(key: Array, low: Operand, high: Operand, shape: Shape, dtype: np.dtype) -> Array:
    return random.integers(key, low, high - 1, shape=shape, dtype=dtype)


def _exponential(key: Array, rate: Operand, shape: Shape, dtype: np.dtype) -> Array:
    return random.exponential(key, 1 / rate, shape=shape, dtype=dtype)


def _gamma(key: Array, alpha: Operand, shape: Shape, dtype: np.dtype) -> Array:
    """Positive draws, however small `alpha` is."""
    return jnp.maximum(random.gamma(key, alpha, shape=shape, dtype=dtype), jnp.finfo(dtype).tiny)


def _dirichlet(key: Array, alpha: Operand, shape: Shape, dtype: np.dtype) -> Array:
    """Draws inside the simplex, where their log density is finite."""
    draws, limits = random.dirichlet(key, alpha, shape=shape[:-1], dtype=dtype), jnp.finfo(dtype)
    return jnp.clip(draws, limits.tiny, 1 - limits.epsneg)


def _always_valid(*_: Operand) -> bool:
    return True


# The sampler, the condition on its parameters, and that condition in words.
_DISTRIBUTIONS: dict[str, tuple[Callable[..., Array], Callable[..., Operand], str]] = {
    "uniform": (_uniform, lambda low, high: low <= high, "low <= high"),
    "integers": (_integers, lambda low, high: low < high, "low < high"),
    "normal": (random.normal, lambda _, std: std >= 0, "std >= 0"),
    "log_normal": (random.log_normal, lambda _, std: std > 0, "std > 0"),
    "cauchy": (random.cauchy, lambda _, sigma: sigma > 0, "sigma > 0"),
    "exponential": (_exponential, lambda rate: rate > 0, "rate > 0"),
    "geometric": (random.geometric, lambda p: (p > 0) & (p < 1), "0 < p < 1"),
    "bernoulli": (random.bernoulli, lambda p: (p >= 0) & (p <= 1), "0 <= p <= 1"),
    "poisson": (random.poisson, lambda rate: rate >= 0, "rate >= 0"),
    "binomial": (random.binomial, _always_valid, ""),
    "gamma": (_gamma, _always_valid, ""),
    "dirichlet": (_dirichlet, _always_valid, ""),
}


@jax_funcify.register(Draw)
def lower_draw(op: Draw) -> Lowering:
    sample, is_valid, rule = _DISTRIBUTIONS[op.name]

    def draw(key: Array, shape: np.ndarray, *parameters: Operand) -> Array:
        require(is_valid(*parameters), RuntimeError, f"{op.name} draws need {rule}")
        return sample(key, *parameters, shape=as_new_shape([shape]), dtype=canonical(op.dtype))

    return Lowering(draw, static=[1], peek=from_position(2))


@jax_funcify.register(Permutation)
def lower_permutation(op: Permutation) -> Lowering:
    def permutation(key: Array, length: np.ndarray) -> Array:
        (n,) = as_new_shape([length])
        return random.subset(key, n, n)

    return Lowering(permutation, static=[1])


@jax_funcify.register(Choice)
def lower_choice(op: Choice) -> Lowering:
    def choice(key: Array, weights: Array, count: np.ndarray) -> Array:
        if weights.ndim not in (1, 2):
            raise RuntimeError(f"weights must have one or two axes, got shape {weights.shape}")
        if count < 1 or not (op.replacement or count <= weights.shape[-1]):
            raise RuntimeError(f"cannot draw {count} of {weights.shape[-1]} categories")
        weights = cast(weights, "float64")
        total = weights.sum(-1, keepdims=True)
        valid = (weights >= 0) & jnp.isfinite(weights) & (total > 0)
        require(valid, RuntimeError, "weights must be finite, not negative and not all zero")
        if not op.replacement and count > 1:
            return random.weighted_order(key, weights)[..., : int(count)]
        shape = (*weights.shape[:-1], int(count))
        return random.categorical(key, (weights / total)[..., None, :], shape=shape)

    return Lowering(choice, static=[2])
