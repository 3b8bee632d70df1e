"""A while loop that reverse-mode differentiation can pass through."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

# A derivative keeps this many steps at a time. A longer loop is cut into chunks, which are
# skipped whole once it has ended and recomputed on the way back.
_CHUNK = 256


def while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: int
) -> Any:
    """``lax.while_loop`` for at most `max_steps`. Only `body` may close over tracers.

    It is a plain while loop until it is differentiated. Then it is a scan whose step sits behind
    a conditional: masking the step with ``where`` would give NaN gradients.
    """
    traced = jax.make_jaxpr(body)(init)
    structure = jax.tree.structure(init)

    def goes_on(state: Any) -> Any:
        return (state[0] < max_steps) & condition(jax.tree.unflatten(structure, state[1]))

    def run(loop: Callable[..., Any], operands: list[Any]) -> list[Any]:
        consts, leaves = operands[: len(traced.consts)], operands[len(traced.consts) :]

        def advance(state: Any) -> Any:
            return state[0] + 1, jax.core.eval_jaxpr(traced.jaxpr, consts, *state[1])

        return loop(goes_on, advance, (jnp.zeros((), int), leaves))[1]

    def derivative(primals: Any, tangents: Any) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def scanned(changed: dict[int, Any]) -> list[Any]:
            operands = [changed.get(i, x) for i, x in enumerate(primals)]
            return run(partial(_guarded_scan, max_steps), operands)

        return jax.jvp(scanned, ({i: primals[i] for i in moving},), (moving,))

    function = jax.custom_jvp(lambda *operands: run(lax.while_loop, list(operands)))
    function.defjvp(derivative, symbolic_zeros=True)
    return jax.tree.unflatten(structure, function(*traced.consts, *jax.tree.leaves(init)))


def _guarded_scan(
    steps: int, goes_on: Callable[[Any], Any], advance: Callable[[Any], Any], state: Any
) -> Any:
    if steps <= _CHUNK:
        guard, piece, length = goes_on, advance, steps
    else:
        length = min(_CHUNK, math.isqrt(steps) + 1)
        piece = partial(_guarded_scan, -(-steps // length), goes_on, advance)

        def guard(state: Any) -> Any:
            return _anywhere(goes_on(state))

    def step(state: Any, _: None) -> Any:
        return lax.cond(guard(state), piece, lambda same: same, state), None

    return lax.scan(step if steps <= _CHUNK else jax.checkpoint(step), state, length=length)[0]


@jax.custom_batching.custom_vmap
def _anywhere(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds for any member of a ``vmap``, which would otherwise skip nothing."""
    return flag


_anywhere.def_vmap(lambda size, batched, flags: (_anywhere(flags.any()), False))
