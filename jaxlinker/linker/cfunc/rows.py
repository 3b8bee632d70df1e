"""``vmap`` of a jaxpr, in which a branch runs only if some row takes it.

JAX's own runs every branch of a ``cond`` for every row. Our lowerings keep their rare and slow
cases in branches, such as the plain sum behind sufficient statistics.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxlinker.linker.pad.control import CALLS

_ROWS = "jaxlinker_rows"


def map_rows(
    jaxpr: Jaxpr, constants: Sequence[Array], inputs: Array, arguments: Sequence[Array]
) -> list[Array]:
    """Evaluate `jaxpr` on each of `inputs`, which has the axes group and row first.

    Its other `arguments` have a leading axis of groups. The result cannot be differentiated.
    Like ``vmap``, this raises `NotImplementedError` for what it cannot map.
    """
    if _has_guarded_loop(jaxpr):
        raise NotImplementedError("a loop in a branch may never end for the rows that skip it")

    def row(x: Array, arguments: Sequence[Array]) -> list[Array]:
        return _evaluate(jaxpr, constants, x, *arguments)

    group = jax.vmap(row, (0, None), axis_name=(_ROWS, 1))
    return jax.vmap(group, axis_name=(_ROWS, 0))(inputs, arguments)


def _has_guarded_loop(jaxpr: Jaxpr, in_branch: bool = False) -> bool:
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, jaxprs_in_params(equation.params)
        if name == "while" and in_branch:
            return True
        if any(_has_guarded_loop(body, in_branch or name == "cond") for body in inner):
            return True
    return False


def _evaluate(jaxpr: Jaxpr, constants: Sequence[Array], *arguments: Array) -> list[Array]:
    values: dict[Var, Array] = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments])
    )

    def read(variable: Var | Literal) -> Array:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, list(map(read, equation.invars)))))
    return list(map(read, jaxpr.outvars))


def _call(called: ClosedJaxpr | Jaxpr, *arguments: Array) -> list[Array]:
    if not isinstance(called, ClosedJaxpr):
        return _evaluate(called, [], *arguments)
    return _evaluate(called.jaxpr, called.consts, *arguments)


def _apply(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        return _call(params[CALLS[name]], *operands)
    if name == "cond" and params.get("branches_platforms") is None:
        index, *rest = operands
        results = [_if_any(index == k, branch, rest) for k, branch in enumerate(params["branches"])]
        return [lax.select_n(index, *choices) for choices in zip(*results)]
    if name == "dot_general" and [jnp.ndim(x) for x in operands] == [2, 1]:
        contracted, batch = params["dimension_numbers"]
        if contracted[0]:  # The CPU multiplies a few vectors faster from the left.
            operands = operands[::-1]
            params = params | {"dimension_numbers": (contracted[::-1], batch[::-1])}
    results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


def _if_any(taken: Array, branch: ClosedJaxpr, operands: list[Array]) -> list[Array]:
    def zeros() -> list[Array]:
        return [jnp.zeros(aval.shape, aval.dtype) for aval in branch.out_avals]

    by_any = lax.psum(taken.astype("int32"), ((_ROWS, 0), (_ROWS, 1))) > 0
    return lax.cond(by_any, partial(_call, branch, *operands), zeros)
