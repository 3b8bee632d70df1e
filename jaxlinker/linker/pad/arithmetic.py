"""Rules for the primitives that compute: elementwise, reductions, products and factorisations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.linker.pad.context import Dims, Site, along, neutral, rule, varies
from jaxlinker.numerics.cpu.totals import total

# The number of last axes that a primitive works across. The others hold a batch.
_CORE_AXES = {"eigh": 2, "svd": 2, "qr": 2, "jaxlinker_select": 1}


@rule("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type bitcast_convert_type copy cos cosh digamma div eq
    erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p log2
    logistic lt max min mul ne neg nextafter not one_minus_square optimization_barrier or polygamma
    population_count pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor zeta eq_to le_to lt_to mulhi name device_put stage squeeze stack unstack
""")
def _as_it_is(at: Site, *operands: Array) -> Any:
    return at.bind(*operands)


@rule("transpose")
def _transposed(at: Site, x: Array) -> Array:
    result = at.bind(x)
    if id(x) in at.frame.zeroed:
        at.frame.zeroed[id(result)] = result
    return result


@rule("igamma igammac igamma_grad_a regularized_incomplete_beta")
def _iterated(at: Site, *operands: Array) -> Array:
    """These loop until every element has converged."""
    shapes = map(at.shape, range(len(operands)))
    return at.bind(*(at.frame.filled(x, s, range(len(s)), 1) for x, s in zip(operands, shapes)))


@rule("dim_as_value")
def _size(at: Site) -> Array:
    return jnp.asarray(at.frame.true(at["dim"]), at.equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]


@rule("iota broadcast_in_dim")
def _made(at: Site, *operands: Array) -> Array:
    return at.bind(*operands, shape=at.frame.padded_shape(at["shape"]))


@rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin")
def _reduction(at: Site, x: Array) -> Array:
    # Of equal elements argmax takes the first, which is never padding.
    name = at.equation.primitive.name.removeprefix("reduce_").removeprefix("arg")
    x = at.frame.filled(x, at.shape(), at["axes"], neutral(name, x.dtype))
    return total(x, at["axes"]) if name == "sum" and x.dtype == "float64" else at.bind(x)


@rule("reduce")
def _general_reduction(at: Site, *operands: Array) -> Sequence[Array]:
    starts = operands[len(operands) // 2 :]
    pairs = zip(operands, starts)
    return at.bind(
        *(at.frame.filled(x, at.shape(), at["dimensions"], y) for x, y in pairs), *starts
    )


@rule("cumsum cumprod cummax cummin cumlogsumexp")
def _running(at: Site, x: Array) -> Array:
    name = at.equation.primitive.name.removeprefix("cum").replace("logsumexp", "max")
    return at.bind(at.frame.filled(x, at.shape(), [at["axis"]], neutral(name, x.dtype)))


@rule("sort")
def _sort(at: Site, *operands: Array) -> Sequence[Array]:
    def last(x: Array) -> Array:
        greatest = np.nan if jnp.issubdtype(x.dtype, jnp.floating) else neutral("min", x.dtype)
        return at.frame.filled(x, at.shape(), [at["dimension"]], greatest)

    keys = at["num_keys"]
    return at.bind(*map(last, operands[:keys]), *operands[keys:], is_stable=True)


@rule("top_k")
def _top(at: Site, x: Array) -> Sequence[Array]:
    # Of equal elements the first are taken, and a NaN with all bits set is the least of all.
    at.require_fixed(at["k"], what="the count")
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    least = np.array(-1, f"i{x.dtype.itemsize}").view(x.dtype) if is_float else None
    axes = [at.equation.params.get("axis", -1) % x.ndim]
    return at.bind(
        at.frame.filled(x, at.shape(), axes, least if is_float else neutral("max", x.dtype))
    )


@rule("fft " + " ".join(_CORE_AXES))
def _in_batches(at: Site, x: Array) -> Any:
    core = _CORE_AXES.get(at.equation.primitive.name) or len(at["fft_lengths"])
    lengths = at.equation.params.get("fft_lengths", ())
    at.require_fixed(*at.shape()[-core:], *lengths, what="more than the batch")
    return at.bind(at.frame.filled(x, at.shape(), range(x.ndim), 0))


@rule("dot_general")
def _product(at: Site, a: Array, b: Array) -> Array:
    # Both sides, since zero times NaN is NaN.
    left, right = at["dimension_numbers"][0]
    return at.bind(
        at.frame.filled(a, at.shape(0), left, 0), at.frame.filled(b, at.shape(1), right, 0)
    )


def _with_identity(at: Site, a: Array) -> Array:
    """Return square matrices with the identity as a second block on their diagonal."""
    shape = at.shape()
    if shape[-1] != shape[-2]:
        at.require_fixed(*shape[-2:], what="a matrix that is not square")
    inside = at.frame.inside(shape, range(a.ndim))
    rows, columns = (along(axis, a.shape[axis], a.ndim) for axis in (a.ndim - 2, a.ndim - 1))
    return a if inside is None else jnp.where(inside, a, (rows == columns).astype(a.dtype))


@rule("cholesky lu")
def _factor(at: Site, a: Array) -> Any:
    return at.bind(_with_identity(at, a))


@rule("triangular_solve")
def _solve(at: Site, a: Array, b: Array) -> Array:
    return at.bind(_with_identity(at, a), at.frame.filled(b, at.shape(1), range(b.ndim), 0))


def _borders(
    at: Site,
    axes: tuple[Dims, Dims],
    window: Dims,
    dilations: tuple[Sequence[int], Sequence[int]],
) -> tuple[tuple[int, int], ...]:
    """Return borders with which windows over the padded input fill the padded result."""
    lows, strides = [low for low, _ in at["padding"]], at["window_strides"]
    at.require_fixed(*window, *lows, *strides, what="the window or its border")
    borders = []
    for n, m, k, low, stride, spread, reach in zip(*axes, window, lows, strides, *dilations):
        needed = (at.frame.capacity(m) - 1) * stride + (k - 1) * reach
        borders.append((low, max(needed - low - (at.frame.capacity(n) - 1) * spread, 0)))
    return tuple(new if varies(n) else old for n, new, old in zip(axes[0], borders, at["padding"]))


@rule("conv_general_dilated")
def _convolution(at: Site, x: Array, kernel: Array) -> Array:
    (batch, feature, *space), (filters, channel, *taps), (_, _, *places) = at["dimension_numbers"]
    shape, own = at.shape(0), at.shape(1)
    at.require_fixed(at["feature_group_count"], at["batch_group_count"], what="the grouping")
    if at["feature_group_count"] != 1:
        at.require_fixed(shape[feature], own[filters], what="the size of a group")
    if at["batch_group_count"] != 1:
        at.require_fixed(shape[batch], own[filters], what="the size of a group")
    axes = [shape[i] for i in space], [at.result()[i] for i in places]
    borders = _borders(at, axes, [own[i] for i in taps], (at["lhs_dilation"], at["rhs_dilation"]))
    x = at.frame.filled(x, shape, [feature, *space], 0)
    return at.bind(x, at.frame.filled(kernel, own, [channel], 0), padding=borders)


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _pooling(at: Site, x: Array) -> Array:
    dilations = at["base_dilation"], at["window_dilation"]
    borders = _borders(at, (at.shape(), at.result()), at["window_dimensions"], dilations)
    start = neutral(at.equation.primitive.name.rpartition("_")[2], x.dtype)
    return at.bind(at.frame.filled(x, at.shape(), range(x.ndim), start), padding=borders)


@rule("empty empty2")
def _empty(at: Site) -> Array:
    return lax.full(at.frame.padded_shape(at.result()), 0, at["dtype"])
