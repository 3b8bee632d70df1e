"""Lowerings of Ops that order or search along an axis."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import cast
from jaxlinker.numerics import ordering, varying
from jaxlinker.numerics.torch_elementwise import logaddexp
from jaxlinker.ops import ordering as ops

_STATISTICS: dict[str, Callable[[Array], Array]] = {
    "max": partial(jnp.argmax, axis=-1, keepdims=True),
    "min": partial(jnp.argmin, axis=-1, keepdims=True),
    "median": ordering.median,
    "nanmedian": ordering.nanmedian,
    "mode": ordering.mode,
}


def _picking(axis: int, find: Callable[..., Array]) -> Lowering:
    """Return the lowering of a `Pick`. `find` returns its indices along the last axis."""

    def pick(x: Array, *sizes: np.ndarray) -> list[Array]:
        lines = jnp.moveaxis(jnp.atleast_1d(x), axis, -1)
        positions = find(lax.stop_gradient(lines), *map(int, sizes))
        values = jnp.take_along_axis(lines, positions, -1, mode="promise_in_bounds")
        results = [jnp.moveaxis(y, -1, axis) for y in (values, cast(positions, "int64"))]
        return results if x.ndim or not positions.size else [y[0] for y in results]

    return Lowering(pick, static=[1])


def _check_rank(k: int, least: int, lines: Array) -> None:
    if not least <= k <= lines.shape[-1]:
        raise RuntimeError(f"k = {k} is out of range for an axis of length {lines.shape[-1]}")


@jax_funcify.register(ops.Sort)
def lower_sort(op: ops.Sort) -> Lowering:
    return _picking(op.axis, partial(ordering.order, descending=op.descending))


@jax_funcify.register(ops.TopK)
def lower_top_k(op: ops.TopK) -> Lowering:
    def top(lines: Array, k: int) -> Array:
        _check_rank(k, 0, lines)
        return ordering.top(lines, k, op.largest)

    return _picking(op.axis, top)


@jax_funcify.register(ops.KthSmallest)
def lower_kth_smallest(op: ops.KthSmallest) -> Lowering:
    def kth(lines: Array, k: int) -> Array:
        _check_rank(k, 1, lines)
        return ordering.order(lines)[..., k - 1 : k]

    return _picking(op.axis, kth)


@jax_funcify.register(ops.Statistic)
def lower_statistic(op: ops.Statistic) -> Lowering:
    def statistic(lines: Array) -> Array:
        if not lines.shape[-1]:
            raise IndexError(f"{op.name} needs an axis that is not empty")
        return _STATISTICS[op.name](lines)

    return _picking(op.axis, statistic)


@jax_funcify.register(ops.RunningExtreme)
def lower_running_extreme(op: ops.RunningExtreme) -> Lowering:
    return _picking(op.axis, partial(ordering.running_extreme, largest=op.largest))


@jax_funcify.register(ops.RunningLogSumExp)
def lower_running_logsumexp(op: ops.RunningLogSumExp) -> Lowering:
    def running(x: Array) -> Array:
        if not jnp.iscomplexobj(x):
            return lax.cumlogsumexp(x, op.axis % x.ndim)
        # The branch of each logarithm depends on the order in which the terms are added.
        terms = jnp.moveaxis(x, op.axis, 0)
        start = jnp.full(terms.shape[1:], -jnp.inf, x.dtype)
        totals = varying.scan(lambda total, term: (logaddexp(term, total),) * 2, start, terms)[1]
        return jnp.moveaxis(totals, 0, op.axis)

    return Lowering(running)


@jax_funcify.register(ops.SearchSorted)
def lower_search_sorted(op: ops.SearchSorted) -> Lowering:
    def search(rows: Array, values: Array, sorter: Array | None = None) -> Array:
        if rows.ndim != 1 and (not rows.ndim or rows.shape[:-1] != values.shape[:-1]):
            raise RuntimeError(f"cannot search rows of shape {rows.shape} for {values.shape}")
        rows = rows if sorter is None else jnp.take_along_axis(rows, sorter, -1)
        lines = values.ravel() if rows.ndim == 1 else values
        return cast(ordering.bisect(rows, lines, op.right), "int64").reshape(values.shape)

    return Lowering(search)


@jax.custom_jvp
def _shared_among_ties(element: Array, x: Array) -> Array:
    return element


@_shared_among_ties.defjvp
def _shared_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    element, x = primals
    return element, jnp.mean(tangents[1], where=(x == element) | jnp.isnan(x) & jnp.isnan(element))


@jax_funcify.register(ops.SharedAmongTies)
def lower_shared_among_ties(op: ops.SharedAmongTies) -> Lowering:
    return Lowering(_shared_among_ties)
