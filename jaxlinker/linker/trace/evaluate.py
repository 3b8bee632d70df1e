"""The linker's loop: run steps in order, on the host where their inputs are known."""

from collections.abc import Sequence

from jaxlinker.linker.plan.stages import Stage
from jaxlinker.linker.trace.step import FoldRunner, fold, folds, running, trace
from jaxlinker.linker.trace.values import Values
from jaxlinker.lowering.scope import Scope, entering
from jaxlinker.lowering.values import Value


def evaluate(
    stage: Stage, inputs: Sequence[Value], scope: Scope, run_folded: FoldRunner
) -> list[Value]:
    """Return the outputs of a stage: traced, or computed at once if the scope is concrete.

    `run_folded` calls the lowerings of the steps that are constant-folded during a trace.
    """
    values = Values(stage, inputs)
    with entering(scope):
        for step, dead in zip(stage.steps, stage.dying):
            with running(step, values):
                if folds(step, values, scope):
                    values.write(step.outputs, fold(step, values, scope, run_folded))
                else:
                    values.write(step.outputs, trace(step, values, scope))
            values.drop(dead)
    return values.results()
