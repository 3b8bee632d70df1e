"""One stage, compiled for one signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from jaxlinker.dispatch.scope import PASSED, Check, Scope, entering, failure_of
from jaxlinker.dispatch.values import to_device
from jaxlinker.linker.evaluate import Evaluation
from jaxlinker.linker.signature import Frozen, Signature, abstract
from jaxlinker.linker.stages import Stage


def run_stage(stage: Stage, inputs: Sequence[Any], scope: Scope) -> list[Any]:
    """Run or trace the steps of a stage."""
    values = {**stage.program.constants, **dict(zip(stage.inputs, inputs))}
    with entering(scope):
        evaluation = Evaluation(stage.program.dialect, values, stage.needed)
        evaluation.run(stage.steps, stage.dying)
        return evaluation.results(stage.outputs)


class Variant:
    """The executable of a stage, and the table that explains its status."""

    def __init__(
        self, stage: Stage, signature: Signature, keyed: Sequence[Frozen], checks: bool
    ) -> None:
        # A status needs 64 bits, which only a constant folded for ``jax_fn`` can lack.
        self.table: list[Check] = []
        scope = Scope(self.table if jax.config.jax_enable_x64 else None, checks)

        def linked(*inputs: Any) -> list[Any]:
            values = list(inputs)
            for position, frozen in zip(stage.keyed, keyed):
                values[position] = frozen.value
            outputs = to_device(run_stage(stage, values, scope))
            return [*outputs, scope.status()] if scope.statuses else outputs

        self.compiled = jax.jit(linked).lower(*map(abstract, signature)).compile()
        self.has_status = bool(scope.statuses)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        outputs = self.compiled(*values)
        if self.has_status and (status := int(outputs.pop())) != PASSED:
            raise failure_of(status, self.table)
        return outputs
