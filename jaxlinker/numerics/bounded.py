"""A while loop that reverse-mode differentiation can pass through."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxlinker.numerics import varying

# Reverse mode stores this many steps at a time. A longer loop is cut into chunks, which are skipped
# once the loop has ended, and recomputed in the backward pass.
_CHUNK = 256

Carry = TypeVar("Carry")
_State = tuple[Array, list[Array]]  # The number of steps so far, and the leaves of the carry.


def while_loop(
    condition: Callable[[Carry], ArrayLike],
    body: Callable[[Carry], Carry],
    init: Carry,
    max_steps: int,
) -> Carry:
    """``lax.while_loop`` for at most `max_steps`. Only `body` may close over tracers.

    It is a plain while loop until it is differentiated. Then it is a scan whose step sits behind
    a conditional: masking the step with ``where`` would give NaN gradients.
    """
    body, init = varying.typed_loop(condition, body, init)
    traced = jax.make_jaxpr(body)(init)
    structure = jax.tree.structure(init)

    def continues(state: _State) -> Array:
        return (state[0] < max_steps) & condition(jax.tree.unflatten(structure, state[1]))

    def run(loop: Callable[..., _State], operands: list[Array]) -> list[Array]:
        consts, leaves = operands[: len(traced.consts)], operands[len(traced.consts) :]

        def advance(state: _State) -> _State:
            return state[0] + 1, jax.core.eval_jaxpr(traced.jaxpr, consts, *state[1])

        return loop(continues, advance, (jnp.zeros((), int), leaves))[1]

    def derivative(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        perturbed = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def scanned(changed: dict[int, Array]) -> list[Array]:
            operands = [changed.get(i, x) for i, x in enumerate(primals)]
            return run(partial(_guarded_scan, max_steps), operands)

        return jax.jvp(scanned, ({i: primals[i] for i in perturbed},), (perturbed,))

    function = jax.custom_jvp(lambda *operands: run(varying.while_loop, list(operands)))
    function.defjvp(derivative, symbolic_zeros=True)
    return jax.tree.unflatten(structure, function(*traced.consts, *jax.tree.leaves(init)))


def _guarded_scan(
    steps: int,
    continues: Callable[[_State], Array],
    advance: Callable[[_State], _State],
    state: _State,
) -> _State:
    if steps <= _CHUNK:
        guard, piece, length = continues, advance, steps
    else:
        length = min(_CHUNK, math.isqrt(steps) + 1)
        piece = partial(_guarded_scan, -(-steps // length), continues, advance)

        def guard(state: _State) -> Array:
            return _anywhere(continues(state))

    def step(state: _State, _: None) -> tuple[_State, None]:
        return varying.cond(guard(state), piece, lambda same: same, state), None

    return varying.scan(step if steps <= _CHUNK else jax.checkpoint(step), state, length=length)[0]


@jax.custom_batching.custom_vmap
def _anywhere(flag: Array) -> Array:
    """Whether `flag` holds anywhere in a ``vmap``, since a batched ``cond`` skips nothing."""
    return flag


_anywhere.def_vmap(lambda size, batched, flags: (_anywhere(flags.any()), False))
