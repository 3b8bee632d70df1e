"""A program as a function of arrays: run in compiled stages, or traced as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxlinker.dispatch.scope import Scope, current_scope, entering
from jaxlinker.dispatch.values import is_traced, to_device, to_host
from jaxlinker.linker.evaluate import Evaluation
from jaxlinker.linker.program import Program
from jaxlinker.linker.revise import Stuck, Unmask, is_small, with_revisions
from jaxlinker.linker.signature import Frozen, Signature, abstract, signature
from jaxlinker.linker.stages import Stage, plan
from jaxlinker.linker.variant import Variant, run_stage

CACHED_VARIANTS = 128
Runner = Callable[[Sequence[Any]], list[Any]]


class Executable:
    """A linked graph. Lowerings get one from `link` and call it with arrays, for a list.

    It keeps two revisions of its program, since what a direct call can do by cutting stages, a
    traced one must do otherwise.
    """

    def __init__(self, program: Program, checks: bool) -> None:
        self.checks = checks
        self.traced_program = program
        self.staged = _Staged(program, checks)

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

    def run(self, values: Sequence[Any]) -> list[Any]:
        """Compute the outputs from concrete values, compiling what is new."""
        staged = self.staged
        try:
            return staged.runner(signature(values))(values)
        except (Stuck, Unmask) as caught:
            pending = [caught]

        def attempt(program: Program) -> tuple[_Staged, list[Any]]:
            if pending:
                raise pending.pop()
            revised = _Staged(program, self.checks)
            return revised, revised.runner(signature(values))(values)

        self.staged, outputs = with_revisions(staged.program, attempt)[1]
        return outputs

    def trace(self, values: Sequence[Any]) -> list[Any]:
        """Run the steps in the caller's trace. NumPy values count as known at compile time."""
        outer = current_scope()

        def attempt(program: Program) -> list[Any]:
            slots = {
                slot: to_host(value) if slot in program.needed and not is_traced(value) else value
                for slot, value in enumerate(values)
            }
            with entering(Scope(outer.table, outer.checking)) as scope:
                evaluation = Evaluation(program.dialect, program.constants | slots, program.needed)
                evaluation.run(program.steps, program.dying)
                outputs = evaluation.results(program.outputs)
            outer.statuses.extend(scope.statuses)
            return to_device(outputs)

        self.traced_program, outputs = with_revisions(self.traced_program, attempt)
        return outputs


class _Staged:
    """One revision of a program, with bounded caches of its plans and compiled variants."""

    def __init__(self, program: Program, checks: bool) -> None:
        self.program = program
        self.checks = checks
        self.plan = lru_cache(CACHED_VARIANTS)(partial(plan, program))
        self.variant = lru_cache(CACHED_VARIANTS)(partial(Variant, checks=checks))
        self.runner = lru_cache(CACHED_VARIANTS)(self._runner)

    def stages(self, key: Signature) -> list[Stage]:
        return self.plan(tuple(is_small(abstract(entry)) for entry in key))

    def _runner(self, key: Signature) -> Runner:
        stages = self.stages(key)
        first = stages[0]
        whole = (list(range(len(key))), list(self.program.outputs))
        if len(stages) > 1 or first.eager or (first.inputs, first.outputs) != whole:
            return partial(self._run_stages, stages)
        if first.keyed:
            return partial(self._run_jitted, first, key)
        return self.variant(first, key, ())

    def _run_jitted(self, stage: Stage, key: Signature, values: Sequence[Any]) -> list[Any]:
        return self.variant(stage, key, tuple([Frozen(values[i]) for i in stage.keyed]))(values)

    def _run_stages(self, stages: list[Stage], values: Sequence[Any]) -> list[Any]:
        slots = self.program.constants | dict(enumerate(values))
        for stage in stages:
            inputs = [slots[slot] for slot in stage.inputs]
            if stage.eager:
                outputs = run_stage(stage, inputs, Scope(checking=self.checks, eager=True))
            else:
                outputs = self._run_jitted(stage, signature(inputs), inputs)
            slots.update(zip(stage.outputs, outputs))
        return [_owned(slots[slot]) for slot in self.program.outputs]


def _owned(value: Any) -> Any:
    """Return an output on the device, in memory that no argument or Python code shares."""
    with jax.core.eval_context():
        return to_device(
            jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, value)
        )
