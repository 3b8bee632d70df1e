"""Rules for the primitives that hold jaxprs: calls, branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.linker import upstream
from jaxlinker.linker.pad.context import Site, rule, varies

# The parameter that holds what a call computes. A padded program is never differentiated, so
# the rules for derivatives that some of these carry are left behind.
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
def _call(at: Site, *operands: Array) -> list[Array]:
    return at.run(at[CALLS[at.equation.primitive.name]], *operands)


@rule("custom_linear_solve")
def _linear_solve(at: Site, *operands: Array) -> list[Array]:
    counts = at["const_lengths"]
    start = counts.matvec + counts.vecmat
    own = operands[start : start + counts.solve]
    return at.run(at["jaxprs"].solve, *own, *operands[sum(counts) :])


@rule("cond")
def _branch(at: Site, index: Array, *operands: Array) -> list[Array]:
    branches = [partial(at.run, branch) for branch in at["branches"]]
    if (platforms := at.equation.params.get("branches_platforms")) is None:
        return lax.switch(index, branches, *operands)
    named = {name: f for names, f in zip(platforms, branches) for name in names or ["default"]}
    return lax.platform_dependent(*operands, **named)


@rule("while")
def _while(at: Site, *operands: Array) -> list[Array]:
    first, second = at["cond_nconsts"], at["cond_nconsts"] + at["body_nconsts"]
    shape = at["cond_jaxpr"].out_avals[0].shape

    def running(carry: Sequence[Array]) -> Array:
        [flags] = at.run(at["cond_jaxpr"], *operands[:first], *carry)
        return at.frame.filled(flags, shape, range(len(shape)), False)

    def advance(carry: Sequence[Array]) -> list[Array]:
        after = at.run(at["body_jaxpr"], *operands[first:second], *carry)
        if not shape:
            return after
        flags = running(carry)  # Under vmap, each member of the batch stops on its own.
        masks = [lax.expand_dims(flags, range(flags.ndim, x.ndim)) for x in after]
        return list(map(jnp.where, masks, after, carry))

    return lax.while_loop(lambda carry: jnp.any(running(carry)), advance, list(operands[second:]))


@rule("scan")
def _scan(at: Site, *operands: Array) -> list[Array]:
    first, carried = upstream.scan_counts(at.equation.params)
    start, xs = list(operands[first : first + carried]), list(operands[first + carried :])

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = at.run(at["jaxpr"], *operands[:first], *carry, *rows)
        return results[:carried], results[carried:]

    if not varies(at["length"]):
        carry, ys = lax.scan(step, start, xs, at["length"], at["reverse"], at["unroll"])
        return [*carry, *ys]
    length, options = at.frame.true(at["length"]), {"allow_negative_indices": False}

    def advance(count: Array, state: Any) -> Any:
        i = length - 1 - count if at["reverse"] else count
        rows = [lax.dynamic_index_in_dim(x, i, 0, False, **options) for x in xs]
        carry, rows = step(state[0], rows)
        write = partial(lax.dynamic_update_index_in_dim, index=i, axis=0, **options)
        return carry, list(map(write, state[1], rows))

    stacked: list[Any] = [y.aval for y in at.equation.outvars[carried:]]
    blank = [jnp.zeros(at.frame.padded_shape(y.shape), y.dtype) for y in stacked]
    carry, ys = lax.fori_loop(jnp.zeros_like(length), length, advance, (start, blank))
    return [*carry, *ys]
