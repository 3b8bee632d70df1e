"""A program as a function of arrays: run in compiled stages, or traced as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxlinker.dispatch.scope import Scope, current_scope, entering
from jaxlinker.dispatch.values import is_traced, to_device, to_host
from jaxlinker.linker import debug, internals, limits, observe
from jaxlinker.linker.evaluate import Evaluation
from jaxlinker.linker.history import History
from jaxlinker.linker.program import Program
from jaxlinker.linker.revise import Stuck, Unmask, is_small, with_revisions
from jaxlinker.linker.signature import Frozen, Signature, abstract, signature
from jaxlinker.linker.stages import Stage, plan
from jaxlinker.linker.variant import Traced, Variant, run_stage

CACHED_VARIANTS = 128
Runner = Callable[[Sequence[Any]], list[Any]]


class Executable:
    """A linked graph. Lowerings get one from `link` and call it with arrays, for a list.

    It keeps two revisions of its program, since what a direct call can do by cutting stages, a
    traced one must do otherwise.
    """

    def __init__(self, program: Program, checks: bool, history: History | None = None) -> None:
        self.checks = checks
        self.traced_program = program
        self.staged = Staged(program, checks, history)

    @property
    def wanted(self) -> list[int]:
        """The positions of the inputs on whose values some shape depends."""
        program = self.traced_program
        return [slot for slot in range(len(program.inputs)) if slot in program.needed]

    @property
    def eager(self) -> bool:
        """Whether some step would rather run between stages."""
        return any(step.eager for step in self.traced_program.steps)

    def __call__(self, *values: Any) -> list[Any]:
        return self.run(values) if current_scope().eager else self.trace(values)

    def run(
        self, values: Sequence[Any], to_numpy: bool = False, key: Signature | None = None
    ) -> list[Any]:
        """Compute the outputs from concrete values, compiling what is new."""
        if limits.forked:
            raise limits.fork_error()
        if debug.wanted.get():
            return debug.checked_run(
                self.traced_program, partial(self.run, to_numpy=to_numpy), values
            )
        observer = observe.current.get()
        staged = self.staged if observer is None else self._observed(observer)
        key, device = key or signature(values), jax.default_device.value
        try:
            return staged.runner(key, to_numpy, device)(values)
        except (Stuck, Unmask) as caught:
            pending = [caught]
        return self._revise(staged, pending, (key, to_numpy, device), values)

    def _revise(
        self, staged: Staged, pending: list[Any], key: tuple[Any, ...], values: Sequence[Any]
    ) -> list[Any]:
        """Run a program that made the `pending` request, and keep the revision that works."""

        def attempt(program: Program) -> tuple[Staged, list[Any]]:
            if pending:
                raise pending.pop()
            revised = Staged(program, self.checks, staged.history)
            return revised, revised.runner(*key)(values)

        revised, outputs = with_revisions(staged.program, attempt)[1]
        if (observer := observe.current.get()) is None:
            self.staged = revised
        else:
            observer.revisions[self] = revised
        return outputs

    def _observed(self, observer: observe.Observer) -> Staged:
        if self not in observer.revisions:
            observer.revisions[self] = Staged(self.staged.program, self.checks, None)
        return observer.revisions[self]

    def trace(self, values: Sequence[Any], keep_known: bool = False) -> list[Any]:
        """Run the steps in the caller's trace. NumPy values count as known at compile time.

        With `keep_known`, outputs that are known then stay NumPy values.
        """
        outer = current_scope()

        def attempt(program: Program) -> list[Any]:
            slots = {
                slot: to_host(value) if slot in program.needed and not is_traced(value) else value
                for slot, value in enumerate(values)
            }
            with entering(Scope(outer.table, outer.checking)) as scope:
                evaluation = Evaluation(program, program.constants | slots, program.needed)
                evaluation.run(program.steps, program.dying)
                outputs = evaluation.results(program.outputs)
            outer.statuses.extend(scope.statuses)
            return outputs if keep_known else to_device(outputs)

        self.traced_program, outputs = with_revisions(self.traced_program, attempt)
        return outputs


class Staged:
    """One revision of a program, with bounded caches of its plans and compiled variants.

    A variant is compiled for JAX's default device, so that is part of the keys.
    """

    def __init__(self, program: Program, checks: bool, history: History | None) -> None:
        self.program = program
        self.checks = checks
        self.history = history
        self.plan = lru_cache(CACHED_VARIANTS)(partial(plan, program))
        self.variant = lru_cache(CACHED_VARIANTS)(self._variant)
        self.runner = lru_cache(CACHED_VARIANTS)(self._runner)

    def stages(self, key: Signature) -> list[Stage]:
        return self.plan(tuple(is_small(abstract(entry)) for entry in key))

    def _variant(
        self, stage: Stage, key: Signature, to_numpy: bool, device: Any, *keyed: Frozen
    ) -> Variant:
        if self.variant.cache_info().misses % (2 * CACHED_VARIANTS) == 0:  # Shapes come and go.
            internals.forget_traces()
        variant = Variant(Traced(stage, keyed, self.checks), key, to_numpy)
        if self.history is not None:
            self.history.note(stage, key, keyed)
        elif (observer := observe.current.get()) is not None:
            observer.compiled(variant)
        return variant

    def _runner(self, key: Signature, to_numpy: bool, device: Any) -> Runner:
        stages = self.stages(key)
        first = stages[0]
        whole = (list(range(len(key))), list(self.program.outputs))
        if len(stages) > 1 or first.eager or (first.inputs, first.outputs) != whole:
            return partial(self._run_stages, stages, to_numpy, device)
        if first.keyed:
            return partial(self._run_jitted, first, key, to_numpy, device)
        return self.variant(first, key, to_numpy, device).run

    def _run_jitted(
        self, stage: Stage, key: Signature, to_numpy: bool, device: Any, values: Sequence[Any]
    ) -> list[Any]:
        keyed = [Frozen(values[i]) for i in stage.keyed]
        return self.variant(stage, key, to_numpy, device, *keyed).run(values)

    def _run_stages(
        self, stages: list[Stage], to_numpy: bool, device: Any, values: Sequence[Any]
    ) -> list[Any]:
        slots = self.program.constants | dict(enumerate(values))
        for stage in stages:
            inputs = [slots[slot] for slot in stage.inputs]
            if stage.eager:
                outputs = run_stage(stage, inputs, Scope(checking=self.checks, eager=True))
            else:
                outputs = self._run_jitted(stage, signature(inputs), False, device, inputs)
            slots.update(zip(stage.outputs, outputs))
        results = [slots[slot] for slot in self.program.outputs]
        if to_numpy:
            return jax.tree.map(_copied, to_host(results))
        with jax.core.eval_context():
            return jax.block_until_ready(to_device(jax.tree.map(_copied, results)))


def _copied(x: Any) -> Any:
    """Return an output in memory that no argument or Python code shares."""
    return x.copy() if isinstance(x, np.ndarray) else x
