"""Scaled dot-product attention, whose memory is linear in the length of a long sequence."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics.cpu.device import has_plain_shape, on_cpu, platform, tunable
from jaxlinker.numerics.nn.dense import exponentials, product, thin_product, working_dtype
from jaxlinker.numerics.random import bits

# Scores in one block of queries: on a CPU for one head, to fit the cache; elsewhere for all heads.
_CPU_BLOCK, _BLOCK = 1 << 20, 1 << 27
_MIN_ROWS = 128
# Causal queries are cut into this many spans, each a loop of its own that skips all later keys.
_SPANS = 8
_RNG_IMPL = "threefry2x32"


class _Operands(NamedTuple):
    """What a block of queries reads. `positions` is set if causal, and `rng` for dropout."""

    query: Array
    key: Array
    value: Array
    mask: Array | None
    positions: Array | None
    rng: Array | None


_Weigh = Callable[..., tuple[Array, Array]]


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    causal: bool,
    scale: float | None,
    dropout: tuple[float, Array] | None,
    tf32: bool,
) -> Array:
    """Return scaled dot-product attention. A query that sees no key gets zeros."""
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    if mask is None and dropout is None and _fits_cudnn(query, key, value, causal):
        by_position = (x.swapaxes(1, 2) for x in (query, key, value))
        fused = partial(jax.nn.dot_product_attention, implementation="cudnn")
        return fused(*by_position, scale=scale, is_causal=causal).swapaxes(1, 2)
    rate, rng = dropout or (0.0, None)
    positions = lax.iota("int32", query.shape[-2])[:, None] if causal else None
    operands = _Operands(query, key, value, mask, positions, rng)
    weigh = partial(_weigh, scale=scale, rate=rate, tf32=tf32)
    if _is_long(operands):
        return (_by_heads if on_cpu() else _in_spans)(weigh, operands)
    if _splits_heads(query, key, value, mask):
        query, key, value = (x.reshape(2, -1, *x.shape[2:]) for x in (query, key, value))
        result = _attend(weigh, operands._replace(query=query, key=key, value=value))
        return result.reshape(1, -1, *result.shape[2:])
    return _attend(weigh, operands)


def _attend(weigh: _Weigh, operands: _Operands) -> Array:
    # Normalise the results and not the weights, since there are fewer of them.
    weighted, total = weigh(operands)
    return (weighted / total).astype(operands.query.dtype)


def _weigh(
    operands: _Operands,
    *,
    scale: float,
    rate: float,
    tf32: bool,
    multiply: Callable[[Array, Array, bool], Array] = product,
    past: int = 0,
) -> tuple[Array, Array]:
    """Return the weighted sums of the values and the sums of the weights, by `multiply`.

    Every causal query sees the first `past` keys, whose scores need no pass to mask them.
    """
    query, key, value, mask, positions, rng = operands
    # Scaling the queries is cheaper than scaling the scores, unless it could overflow or round.
    if working_dtype(query) == query.dtype and abs(scale) <= 1:
        scores = multiply(query * scale, key.mT, tf32)
    else:
        scores = multiply(query, key.mT, tf32) * scale
    if positions is not None:
        seen = lax.iota("int32", key.shape[-2])[None] <= positions
        recent = jnp.where(seen[..., past:], scores[..., past:], -jnp.inf)
        scores = lax.dynamic_update_slice_in_dim(scores, recent, past, -1) if past else recent
    if mask is not None:
        mask = jnp.where(mask, np.float32(0), -np.inf) if mask.dtype == bool else mask
        scores += mask.astype(scores.dtype)
    _, weights, total = exponentials(scores, -1, safe=True)
    if rng is not None:
        kept = bits.computed_once(_uniform_like(weights, rng.ravel()) >= rate)
        weights = jnp.where(kept, weights * (1 / (1 - rate) if rate < 1 else 0), 0)
    return multiply(weights.astype(value.dtype), value, tf32), total


def _uniform_like(x: Array, rng: Array) -> Array:
    """Return JAX's uniform draws. On the CPU it loops, and stores two words for each."""
    if not (tunable(x) and x.size < 2**31):
        return jax.random.uniform(jax.random.wrap_key_data(rng, impl=_RNG_IMPL), x.shape, "float32")
    high, low = bits.threefry(rng, np.uint32(0), bits.positions(x.shape))
    return ((high ^ low) >> 9).astype("int32").astype("float32") * 2.0**-23


def _heads(operands: _Operands) -> tuple[int, ...]:
    """Return the shape of the axes before the last two."""
    return jnp.broadcast_shapes(*(x.shape[:-2] for x in operands[:4] if x is not None))


def _block_height(operands: _Operands) -> int:
    keys, heads = operands.key.shape[-2], math.prod(_heads(operands))
    return max(_MIN_ROWS, _CPU_BLOCK // keys if on_cpu() else _BLOCK // (keys * heads))


def _is_long(operands: _Operands) -> bool:
    """Whether the arrays are unsharded, of known size, and have queries enough for blocks."""
    if not all(map(has_plain_shape, jax.tree.leaves(operands))):
        return False
    return operands.query.shape[-2] > max(_MIN_ROWS, _block_height(operands) // 2)


def _by_heads(weigh: _Weigh, operands: _Operands) -> Array:
    """Attend in a loop over the heads, so that a block's scores stay in the cache."""
    heads = _heads(operands)
    operands = operands._replace(rng=_split_rng(operands.rng, 0, heads))
    stacks = jax.tree.map(partial(lax.broadcast_to_rank, rank=len(heads) + 2), operands)
    each = partial(_in_spans, partial(weigh, multiply=thin_product))
    return _looped(each, stacks, range(-len(heads) - 2, -2))


def _split_rng(rng: Array | None, number: int, shape: tuple[int, ...]) -> Array | None:
    """Return raw key data for each element of `shape`, from `rng` and `number`."""
    if rng is None:
        return None
    random = jax.random.fold_in(jax.random.wrap_key_data(rng.ravel(), impl=_RNG_IMPL), number)
    return jax.random.bits(random, (*shape, 1, 2), "uint32")


def _in_spans(weigh: _Weigh, operands: _Operands) -> Array:
    query, key, value, mask, positions, rng = operands
    rows, keys, causal = query.shape[-2], key.shape[-2], positions is not None
    count = min(_SPANS, math.ceil(rows / (2 * _MIN_ROWS))) if causal else 1
    mask = None if mask is None else jnp.atleast_2d(mask)
    parts = []
    for number in range(count):
        own = slice(rows * number // count, rows * (number + 1) // count)
        seen = slice(own.stop if causal else keys)
        span = _Operands(
            query[..., own, :],
            key[..., seen, :],
            value[..., seen, :],
            None if mask is None else mask[..., own if mask.shape[-2] > 1 else slice(1), seen],
            None if positions is None else positions[own],
            rng,
        )
        parts.append(_in_blocks(partial(weigh, past=min(own.start, keys)), span, number))
    return jnp.concatenate(parts, -2)


def _in_blocks(weigh: _Weigh, operands: _Operands, number: int) -> Array:
    """Attend in a loop over blocks of queries, whose scores a gradient computes again."""
    query, key, value, mask, positions, rng = operands
    rows = query.shape[-2]
    count = math.ceil(rows / _block_height(operands))
    height = math.ceil(rows / count)

    def cut(x: Array | None) -> Array | None:
        if x is None or x.shape[-2] == 1:
            return None if x is None else x[..., None, :, :]
        x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, count * height - rows), (0, 0)])
        return x.reshape(*x.shape[:-2], count, height, x.shape[-1])

    rng = _split_rng(rng, number, (count,))
    shared = key.mT[..., None, :, :], value.mT[..., None, :, :]
    blocks = _Operands._make([cut(query), *shared, cut(mask), cut(positions), rng])

    @jax.checkpoint
    def block(operands: _Operands) -> tuple[Array, Array]:
        # Without the barrier a gradient lifts masks out of the loops, and stores them whole.
        query, key, value, mask, positions, rng = lax.optimization_barrier(operands)
        # Keys and values come transposed, which is how their gradients are quickest added up.
        return weigh(_Operands(query, key.mT, value.mT, mask, positions, rng))

    result = _looped(partial(_attend, block), blocks, [-3])
    return lax.collapse(result, -3, -1)[..., :rows, :]


def _looped(
    attend: Callable[[_Operands], Array], operands: _Operands, axes: Sequence[int]
) -> Array:
    """Loop over `axes`, along which the operands broadcast."""
    if not axes:
        return attend(operands)
    axis = axes[0]
    # Outside of the loop, or the gradient of JAX 0.12 would store these for each step.
    shared = [x.squeeze(axis) if x is not None and x.shape[axis] == 1 else None for x in operands]

    def step(slices: list[Array | None]) -> Array:
        given = (x if y is None else y for x, y in zip(shared, slices))
        return _looped(attend, _Operands._make(given), axes[1:])

    stacks = [
        None if x is None or x.shape[axis] == 1 else jnp.moveaxis(x, axis, 0) for x in operands
    ]
    if all(x is None for x in stacks):
        return jnp.expand_dims(step(stacks), axis)
    return jnp.moveaxis(lax.map(step, stacks), 0, axis)


def _fits_cudnn(query: Array, key: Array, value: Array, causal: bool) -> bool:
    """Whether the GPU has a fused kernel, which takes half precision from Ampere on."""
    if platform() != "gpu" or query.dtype.name not in ("float16", "bfloat16"):
        return False
    if query.ndim != 4 or not all(isinstance(n, int) and n for n in query.shape + key.shape):
        return False
    batch, heads, rows, depth = query.shape
    keys = rows if causal else key.shape[-2]
    alike = key.shape == value.shape == (batch, heads, keys, depth)
    return alike and min(rows, keys) > 1 and depth % 8 == 0 and depth <= 128 and _is_ampere()


def _is_ampere() -> bool:
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8


def _splits_heads(query: Array, key: Array, value: Array, mask: Array | None) -> bool:
    """Whether to split the heads into a batch of two: XLA does not fuse a batch of one."""
    if not (query.ndim == key.ndim == value.ndim == 4 and tunable(query, key, value)):
        return False
    batch, heads = query.shape[:2]
    alike = query.shape[:2] == key.shape[:2] == value.shape[:2]
    shared = mask is None or all(n == 1 for n in mask.shape[:-2])
    return alike and shared and batch == 1 and heads % 2 == 0


def _for_each_head(x: Array, query: Array) -> Array:
    """Repeat keys or values that groups of query heads share."""
    if min(x.ndim, query.ndim) < 3 or not 1 < x.shape[-3] < query.shape[-3]:
        return x
    return jnp.repeat(x, query.shape[-3] // x.shape[-3], axis=-3)
