"""Run-time checks in a caller's trace, where only ``checkify`` can return them.

The graph is traced without its checks. If it has any, its inputs also go to a primitive that
computes nothing, whose rule for ``checkify`` traces the graph again, with checks. Where nothing
is compiled or mapped, as in a bare ``jax.grad``, the primitive gets real values and raises.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.interpreters.partial_eval import JaxprTracer

from jaxlinker.linker import upstream
from jaxlinker.lowering import control
from jaxlinker.lowering.checks import FailedCheck, failure_of, has_passed, to_words
from jaxlinker.lowering.scope import Scope, counting_dropped, entering, is_linked
from jaxlinker.lowering.values import Value, is_traced

Compute = Callable[[Sequence[Value]], list[Value]]
Run = Callable[..., None]

# Both of its parameters take the operands. `run` records their checks in the current scope, and
# `call`, if there is one, raises.
_checks = Primitive("jaxlinker_checks")
# Returns its first operand. Without this use of the second, derivatives of loops would drop it.
_after = Primitive("jaxlinker_after")


def checkable(trace: Compute, values: Sequence[Value], call: Compute | None = None) -> list[Value]:
    """Return ``trace(values)``, with run-time checks for ``checkify``.

    `call` runs the checks instead, if the tracers turn out to hold concrete values.
    """
    with entering(Scope()), counting_dropped() as dropped:
        outputs = trace(values)
    if not dropped or is_linked():
        return outputs
    leaves, structure = jax.tree.flatten(list(values))
    places = [i for i, x in enumerate(leaves) if is_traced(x)]
    fixed = [None if is_traced(x) else x for x in leaves]

    def run(compute: Compute, *operands: jax.Array) -> None:
        given = dict(zip(places, operands))
        compute(jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(fixed)]))

    run_now = None if call is None else partial(run, call)
    mark = _checks.bind(*(leaves[i] for i in places), run=partial(run, trace), call=run_now)
    if not is_traced(mark):
        return outputs
    return jax.tree.map(lambda y: _after.bind(y, mark) if is_traced(y) else y, outputs)


@dataclass(frozen=True, eq=False)
class _Message:
    """Stands in for the format string of a check."""

    table: list[FailedCheck]

    def format(self, words: jax.Array) -> str:
        low, high = np.asarray(words).tolist()
        error = failure_of(high << 32 | low, self.table)
        return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def _check(
    *operands: jax.Array, run: Run, call: Run | None
) -> tuple[jax.Array, _Message, jax.Array]:
    table: list[FailedCheck] = []

    @jax.jit  # XLA then leaves out all that no check needs.
    def verdict(*operands: jax.Array) -> tuple[jax.Array, jax.Array]:
        with entering(Scope([], checking=True, transformed=True, repeated=True)) as scope:
            run(*operands)
        table[:] = scope.table or ()
        status = jax.numpy.asarray(scope.status())
        return ~has_passed(status), to_words(status)

    failed, words = verdict(*map(jax.lax.stop_gradient, operands))
    return failed, _Message(table), words


def _check_now(*operands: jax.Array, run: Run, call: Run | None) -> np.bool_:
    if call is not None:
        call(*operands)
    return np.True_


def _checks_jvp(
    primals: Sequence[jax.Array], tangents: object, **parameters: object
) -> tuple[jax.Array, ad.Zero]:
    mark = _checks.bind(*primals, **parameters)
    return mark, ad.Zero(jax.typeof(mark).to_tangent_aval())


def _checks_batched(
    operands: Sequence[jax.Array], axes: Sequence[int | None], run: Run, call: Run | None
) -> tuple[jax.Array, None]:
    """A mapped ``lax.cond`` runs both branches, so this must not raise by itself."""
    return _checks.bind(*operands, run=control.vmap(run, tuple(axes)), call=None), None


def _after_partial_eval(trace: Any, y: JaxprTracer, mark: JaxprTracer) -> JaxprTracer:
    """Keep a known result known, even if the checks read tangents, as in a custom JVP rule."""
    if y.is_known() and not mark.is_known():
        return y
    return trace.default_process_primitive(_after, (y, mark), {})


def _after_transposed(cotangent: jax.Array, y: object, mark: object) -> list[jax.Array | None]:
    return [cotangent if ad.is_undefined_primal(y) else None, None]


_checks.def_impl(_check_now)
_checks.def_abstract_eval(lambda *operands, **_: jax.core.ShapedArray((), np.dtype(bool)))
mlir.register_lowering(_checks, lambda context, *operands, **_: [mlir.ir_constant(np.True_)])
ad.primitive_jvps[_checks] = _checks_jvp
ad.primitive_transposes[_checks] = lambda cotangent, *operands, **_: [None] * len(operands)
batching.primitive_batchers[_checks] = _checks_batched
upstream.on_checkify(_checks, _check)

_after.def_impl(lambda y, mark: y)
_after.def_abstract_eval(lambda y, mark: y)
mlir.register_lowering(_after, lambda context, y, mark: [y])
ad.primitive_jvps[_after] = lambda primals, tangents: (_after.bind(*primals), tangents[0])
ad.primitive_transposes[_after] = _after_transposed
partial_eval.custom_partial_eval_rules[_after] = _after_partial_eval
batching.primitive_batchers[_after] = lambda operands, axes: (_after.bind(*operands), axes[0])
