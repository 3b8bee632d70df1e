"""Rules for the primitives that hold jaxprs: calls, branches and loops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.linker import upstream
from jaxlinker.linker.pad.context import RuleContext, rule, varies

# The carry of a scan, and its rows of results or all of those.
_ScanState = tuple[list[Array], list[Array]]

# For each primitive that is a call, the parameter that holds its jaxpr. A padded program is never
# differentiated, so custom derivative rules are dropped.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


@rule(" ".join(CALLS))
def _call(ctx: RuleContext, *operands: Array) -> list[Array]:
    return ctx.run(ctx[CALLS[ctx.name]], *operands)


@rule("custom_linear_solve")
def _linear_solve(ctx: RuleContext, *operands: Array) -> list[Array]:
    counts = ctx["const_lengths"]
    start = counts.matvec + counts.vecmat
    own = operands[start : start + counts.solve]
    return ctx.run(ctx["jaxprs"].solve, *own, *operands[sum(counts) :])


@rule("cond")
def _branch(ctx: RuleContext, index: Array, *operands: Array) -> list[Array]:
    branches = [partial(ctx.run, branch) for branch in ctx["branches"]]
    if (platforms := ctx.equation.params.get("branches_platforms")) is None:
        return lax.switch(index, branches, *operands)
    named = {name: f for names, f in zip(platforms, branches) for name in names or ["default"]}
    return lax.platform_dependent(*operands, **named)


@rule("while")
def _while(ctx: RuleContext, *operands: Array) -> list[Array]:
    first, second = ctx["cond_nconsts"], ctx["cond_nconsts"] + ctx["body_nconsts"]
    shape = ctx["cond_jaxpr"].out_avals[0].shape

    def running(carry: Sequence[Array]) -> Array:
        [flags] = ctx.run(ctx["cond_jaxpr"], *operands[:first], *carry)
        return ctx.padder.filled(flags, shape, range(len(shape)), False)

    def advance(carry: Sequence[Array]) -> list[Array]:
        after = ctx.run(ctx["body_jaxpr"], *operands[first:second], *carry)
        if not shape:
            return after
        flags = running(carry)  # Under vmap, each member of the batch stops on its own.
        masks = [lax.expand_dims(flags, range(flags.ndim, x.ndim)) for x in after]
        return list(map(jnp.where, masks, after, carry))

    return lax.while_loop(lambda carry: jnp.any(running(carry)), advance, list(operands[second:]))


@rule("scan")
def _scan(ctx: RuleContext, *operands: Array) -> list[Array]:
    first, carried = upstream.scan_counts(ctx.equation.params)
    start, xs = list(operands[first : first + carried]), list(operands[first + carried :])

    def step(carry: list[Array], rows: list[Array]) -> _ScanState:
        results = ctx.run(ctx["jaxpr"], *operands[:first], *carry, *rows)
        return results[:carried], results[carried:]

    if not varies(ctx["length"]):
        carry, ys = lax.scan(step, start, xs, ctx["length"], ctx["reverse"], ctx["unroll"])
        return [*carry, *ys]
    length = ctx.padder.true(ctx["length"])
    options = {"allow_negative_indices": False}

    def advance(count: Array, state: _ScanState) -> _ScanState:
        i = length - 1 - count if ctx["reverse"] else count
        rows = [lax.dynamic_index_in_dim(x, i, 0, False, **options) for x in xs]
        carry, rows = step(state[0], rows)
        write = partial(lax.dynamic_update_index_in_dim, index=i, axis=0, **options)
        return carry, list(map(write, state[1], rows))

    stacked: list[Any] = [y.aval for y in ctx.equation.outvars[carried:]]
    blank = [jnp.zeros(ctx.padder.padded_shape(y.shape), y.dtype) for y in stacked]
    carry, ys = lax.fori_loop(jnp.zeros_like(length), length, advance, (start, blank))
    return [*carry, *ys]
