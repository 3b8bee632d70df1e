"""Run-time checks inside a sampler that compiles the log density itself, as NumPyro does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.lowering.checks import PASSED, failure_of
from jaxlinker.pytensor.sampling.alarm import FAILED, checking_scope, verdict

Failure = tuple[BaseException, Sequence[Any]]
_failures: ContextVar[list[Failure] | None] = ContextVar("failures", default=None)


@contextmanager
def watching() -> Iterator[list[Failure]]:
    """Let `trace` keep its checks. The list gets the first failure, with its inputs."""
    failures: list[tuple[BaseException, Sequence[Any]]] = []
    token = _failures.set(failures)
    try:
        yield failures
    finally:
        _failures.reset(token)


def trace(stateful: StatefulGraph, values: Sequence[Any]) -> list[Any]:
    """Return ``stateful.trace(values)``. While `watching`, only a failed check calls Python."""
    failures = _failures.get()
    if failures is None:
        return stateful.trace(values)
    outputs = stateful.trace(values, scope := checking_scope())
    if not scope.statuses:
        return outputs

    def note(status: Any, words: Any, inputs: Any) -> None:
        if not failures:
            failures.append((failure_of(int(status) << 32 | int(words), scope.table or []), inputs))

    @custom_vmap
    def report(status: jax.Array, inputs: Any) -> jax.Array:
        # In halves, since a callback may run with 64 bits off.
        halves = (status >> 32).astype("uint32"), status.astype("uint32")
        jax.lax.cond(
            status == PASSED, lambda: None, lambda: jax.debug.callback(note, *halves, inputs)
        )
        return status

    @report.def_vmap
    def report_first(size: int, batched: Any, status: jax.Array, inputs: Any) -> Any:
        """Mapped as it is, the branch would be taken for every element."""
        first = jnp.argmin(status) if batched[0] else 0
        report(*jax.tree.map(lambda x, maps: x[first] if maps else x, [status, inputs], batched))
        return status, batched[0]

    is_density = len(outputs) == 1 and outputs[0].ndim == 0
    fatal = verdict(scope, outputs[0] if is_density else 0.0) == FAILED
    report(jnp.where(fatal, scope.status(), PASSED), jax.lax.stop_gradient(list(values)))
    return outputs
