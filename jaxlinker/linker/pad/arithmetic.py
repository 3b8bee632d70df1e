"""Rules for the primitives that compute: elementwise, reductions, products and factorisations."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from jaxlinker.linker.pad.context import (
    Dims,
    Results,
    RuleContext,
    along,
    fitted_along,
    neutral,
    rule,
    varies,
)
from jaxlinker.numerics.cpu.totals import total

# The number of last axes that a primitive works across. The others hold a batch.
_CORE_AXES = {"eigh": 2, "svd": 2, "qr": 2, "jaxlinker_select": 1}


@rule("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type bitcast_convert_type copy cos cosh digamma div eq
    erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p log2
    logistic lt max min mul ne neg nextafter not one_minus_square optimization_barrier or polygamma
    polynomial population_count pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor zeta eq_to le_to lt_to mulhi name device_put stage squeeze stack unstack
""")
def _elementwise(ctx: RuleContext, *operands: Array) -> Results:
    return ctx.bind(*operands)


@rule("transpose")
def _transposed(ctx: RuleContext, x: Array) -> Array:
    result = ctx.bind(x)
    if id(x) in ctx.padder.zeroed:
        ctx.padder.zeroed[id(result)] = result
    return result


@rule("igamma igammac igamma_grad_a regularized_incomplete_beta")
def _iterated(ctx: RuleContext, *operands: Array) -> Array:
    """These loop until every element has converged, which arbitrary padding might never do."""
    return ctx.bind(*(ctx.filled(x, range(x.ndim), 1, i) for i, x in enumerate(operands)))


@rule("dim_as_value")
def _size(ctx: RuleContext) -> Array:
    return jnp.asarray(ctx.padder.true(ctx["dim"]), ctx.equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]


@rule("iota broadcast_in_dim")
def _made(ctx: RuleContext, *operands: Array) -> Array:
    return ctx.bind(*operands, shape=ctx.padder.padded_shape(ctx["shape"]))


@rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin")
def _reduction(ctx: RuleContext, x: Array) -> Array:
    # Of equal elements argmax takes the first, which is never padding.
    name = ctx.name.removeprefix("reduce_").removeprefix("arg")
    x = ctx.filled(x, ctx["axes"], neutral(name, x.dtype))
    return total(x, ctx["axes"]) if name == "sum" and x.dtype == "float64" else ctx.bind(x)


@rule("reduce")
def _general_reduction(ctx: RuleContext, *operands: Array) -> Sequence[Array]:
    starts = operands[len(operands) // 2 :]
    filled = [ctx.filled(x, ctx["dimensions"], start) for x, start in zip(operands, starts)]
    return ctx.bind(*filled, *starts)


@rule("cumsum cumprod cummax cummin cumlogsumexp")
def _cumulative(ctx: RuleContext, x: Array) -> Array:
    name = ctx.name.removeprefix("cum").replace("logsumexp", "max")
    return ctx.bind(ctx.filled(x, [ctx["axis"]], neutral(name, x.dtype)))


@rule("sort")
def _sort(ctx: RuleContext, *operands: Array) -> Sequence[Array]:
    def padding_last(x: Array) -> Array:
        greatest = np.nan if jnp.issubdtype(x.dtype, jnp.floating) else neutral("min", x.dtype)
        return ctx.filled(x, [ctx["dimension"]], greatest)

    keys = ctx["num_keys"]
    return ctx.bind(*map(padding_last, operands[:keys]), *operands[keys:], is_stable=True)


@rule("top_k")
def _top(ctx: RuleContext, x: Array) -> Sequence[Array]:
    # Of equal elements the first are taken, and a NaN with all bits set is the least of all.
    ctx.require_fixed(ctx["k"], what="the count")
    all_bits = np.array(-1, f"i{x.dtype.itemsize}").view(x.dtype)
    least = all_bits if jnp.issubdtype(x.dtype, jnp.floating) else neutral("max", x.dtype)
    axis = ctx.equation.params.get("axis", -1) % x.ndim
    # This adds nothing, but tells JAX that a symbolic capacity is long enough.
    return ctx.bind(
        fitted_along(ctx.filled(x, [axis], least), axis, max_dim(x.shape[axis], ctx["k"]))
    )


@rule("fft " + " ".join(_CORE_AXES))
def _in_batches(ctx: RuleContext, x: Array) -> Results:
    core = _CORE_AXES.get(ctx.name) or len(ctx["fft_lengths"])
    lengths = ctx.equation.params.get("fft_lengths", ())
    ctx.require_fixed(*ctx.shape()[-core:], *lengths, what="more than the batch")
    return ctx.bind(ctx.filled(x, range(x.ndim), 0))


@rule("dot_general")
def _product(ctx: RuleContext, a: Array, b: Array) -> Array:
    # Both operands are filled, since zero times NaN is NaN.
    left, right = ctx["dimension_numbers"][0]
    return ctx.bind(ctx.filled(a, left, 0), ctx.filled(b, right, 0, position=1))


def _with_identity(ctx: RuleContext, a: Array) -> Array:
    """Return square matrices with the identity as a second block on their diagonal."""
    shape = ctx.shape()
    if shape[-1] != shape[-2]:
        ctx.require_fixed(*shape[-2:], what="a matrix that is not square")
    mask = ctx.padder.mask(shape, range(a.ndim))
    rows, columns = (along(axis, a.shape[axis], a.ndim) for axis in (a.ndim - 2, a.ndim - 1))
    return a if mask is None else jnp.where(mask, a, (rows == columns).astype(a.dtype))


@rule("cholesky lu")
def _factor(ctx: RuleContext, a: Array) -> Results:
    return ctx.bind(_with_identity(ctx, a))


@rule("triangular_solve")
def _solve(ctx: RuleContext, a: Array, b: Array) -> Array:
    return ctx.bind(_with_identity(ctx, a), ctx.filled(b, range(b.ndim), 0, position=1))


def _borders(
    ctx: RuleContext,
    axes: tuple[Dims, Dims],
    window: Dims,
    dilations: tuple[Sequence[int], Sequence[int]],
) -> tuple[tuple[int, int], ...]:
    """Return the "padding" of a convolution or pooling that gives its result the padded shape."""
    lows, strides = [low for low, _ in ctx["padding"]], ctx["window_strides"]
    ctx.require_fixed(*window, *lows, *strides, what="the window or its border")
    borders = []
    for n, m, k, low, stride, spread, reach in zip(*axes, window, lows, strides, *dilations):
        needed = (ctx.padder.capacity(m) - 1) * stride + (k - 1) * reach
        borders.append((low, max_dim(needed - low - (ctx.padder.capacity(n) - 1) * spread, 0)))
    return tuple(new if varies(n) else old for n, new, old in zip(axes[0], borders, ctx["padding"]))


@rule("conv_general_dilated")
def _convolution(ctx: RuleContext, x: Array, kernel: Array) -> Array:
    (batch, feature, *space), (filters, channel, *taps), (_, _, *places) = ctx["dimension_numbers"]
    shape, own = ctx.shape(0), ctx.shape(1)
    ctx.require_fixed(ctx["feature_group_count"], ctx["batch_group_count"], what="the grouping")
    if ctx["feature_group_count"] != 1:
        ctx.require_fixed(shape[feature], own[filters], what="the size of a group")
    if ctx["batch_group_count"] != 1:
        ctx.require_fixed(shape[batch], own[filters], what="the size of a group")
    axes = [shape[i] for i in space], [ctx.result()[i] for i in places]
    borders = _borders(
        ctx, axes, [own[i] for i in taps], (ctx["lhs_dilation"], ctx["rhs_dilation"])
    )
    x = ctx.filled(x, [feature, *space], 0)
    return ctx.bind(x, ctx.filled(kernel, [channel], 0, position=1), padding=borders)


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _pooling(ctx: RuleContext, x: Array) -> Array:
    dilations = ctx["base_dilation"], ctx["window_dilation"]
    borders = _borders(ctx, (ctx.shape(), ctx.result()), ctx["window_dimensions"], dilations)
    start = neutral(ctx.name.rpartition("_")[2], x.dtype)
    return ctx.bind(ctx.filled(x, range(x.ndim), start), padding=borders)


@rule("empty empty2")
def _empty(ctx: RuleContext) -> Array:
    return lax.full(ctx.padder.padded_shape(ctx.result()), 0, ctx["dtype"])
