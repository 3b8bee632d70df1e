"""Permutations and draws without replacement, of the rows of an array or of a range."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike
from pytensor.graph import Apply
from pytensor.tensor.random.basic import ChoiceWithoutReplacement, PermutationRV

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array, Traced, as_new_shape, cast, namespace
from jaxlinker.numerics import random
from jaxlinker.numerics.random.bits import Shape
from jaxlinker.pytensor.dispatch.random.base import ANY, AT_LEAST_ZERO, lower_draw


def _population(items: Array, core_ndim: int) -> Any:
    """Return the number of items: an int, unless it differs along the batch."""
    if core_ndim:
        return items.shape[-core_ndim]
    if items.dtype.kind not in "iu":
        raise ValueError(f"a scalar population must be an integer, got {items.dtype}")
    lengths = np.unique(items)
    return int(lengths[0]) if len(lengths) == 1 else items.astype("int64")


def _take(items: Array, core_ndim: int, index: Traced) -> Traced:
    """Return the items at the positions along the last axis of `index`."""
    if not core_ndim:
        return index
    axis = index.ndim - 1
    items = lax.broadcast_to_rank(jnp.asarray(items), axis + core_ndim)
    return jnp.take_along_axis(items, index.reshape(index.shape + (1,) * (core_ndim - 1)), axis)


@jax_funcify.register(PermutationRV)
def lower_permutation(op: PermutationRV, node: Apply) -> Lowering:
    [core_ndim] = op.ndims_params

    def permute(key: Traced, items: Array, shape: Shape, dtype: DTypeLike) -> Traced:
        n = _population(items, core_ndim)
        if np.ndim(n):
            raise ValueError("a batch of permutations must share one length")
        return _take(items, core_ndim, random.subset(key, max(n, 0), max(n, 0), shape))

    return lower_draw(op, node, permute, {"x": ANY}, static=[] if core_ndim else [0])


def _check_weights(p: Array, n: int | Array, count: int) -> None:
    if np.any(p.shape[-1] != n):
        raise ValueError(f"p has {p.shape[-1]} entries for a population of {n}")
    slack = math.sqrt(np.finfo(p.dtype if p.dtype.kind == "f" else float).eps)
    total = cast(p, "float64").sum(axis=-1)
    is_one = namespace(total).abs(total - 1) <= slack
    require(is_one, ValueError, "the probabilities of a choice must sum to 1")
    message = f"fewer than {count} entries of p are above 0"
    require((p > 0).sum(axis=-1) >= count, ValueError, message)


@jax_funcify.register(ChoiceWithoutReplacement)
def lower_choice(op: ChoiceWithoutReplacement, node: Apply) -> Lowering:
    core_ndim = op.ndims_params[0]

    def choose(key: Traced, items: Array, *rest: Array, shape: Shape, dtype: DTypeLike) -> Traced:
        *weights, lengths = rest
        core_shape = as_new_shape([lengths[(0,) * (lengths.ndim - 1)]])
        n = _population(items, core_ndim)
        count = math.prod(core_shape)
        if np.any(count > n):
            raise ValueError(f"cannot take {count} of {np.min(n)} items without replacement")
        if weights:
            _check_weights(weights[0], n, count)
            index = random.weighted_order(key, *weights, shape=shape)[..., :count]
        else:
            index = random.subset(key, n, count, shape)
        chosen = _take(items, core_ndim, index)
        return chosen.reshape(*shape, *core_shape, *chosen.shape[index.ndim :])

    constraints = {"a": ANY, **({"p": [AT_LEAST_ZERO]} if op.has_p_param else {}), "size": ANY}
    static = [len(constraints) - 1] if core_ndim else [0, len(constraints) - 1]
    return lower_draw(op, node, choose, constraints, static)
