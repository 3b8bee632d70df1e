"""One stage, compiled for one signature."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from jaxlinker.dispatch.scope import PASSED, Check, Scope, entering, failure_of
from jaxlinker.dispatch.values import to_device
from jaxlinker.linker import internals
from jaxlinker.linker.compiled import compile_lowered
from jaxlinker.linker.evaluate import Evaluation
from jaxlinker.linker.pause import collector_paused
from jaxlinker.linker.placement import Spread, placed, runs_on_cpu
from jaxlinker.linker.signature import Frozen, Signature, abstract, is_numpy
from jaxlinker.linker.stages import Stage
from jaxlinker.linker.transfer import Box, Packing, is_cheap_to_copy, make_boxes


def run_stage(stage: Stage, inputs: Sequence[Any], scope: Scope) -> list[Any]:
    """Run or trace the steps of a stage."""
    values = {**stage.program.constants, **dict(zip(stage.inputs, inputs))}
    with entering(scope):
        evaluation = Evaluation(stage.program, values, stage.needed)
        evaluation.run(stage.steps, stage.dying)
        return evaluation.results(stage.outputs)


class Traced:
    """A stage as a function for JAX to trace. It returns flat arrays, and last any status.

    Tracing fills in the `structure` of the outputs, and the `table` that explains the status.
    """

    structure: Any

    def __init__(self, stage: Stage, keyed: Sequence[Frozen], checks: bool) -> None:
        self.stage, self.keyed, self.checks = stage, keyed, checks

    def linked(self, *inputs: Any) -> list[jax.Array]:
        self.table: list[Check] = []
        # A status needs 64 bits, which only a constant folded for ``jax_fn`` can lack.
        scope = Scope(self.table if jax.config.jax_enable_x64 else None, self.checks)
        values = list(inputs)
        for position, frozen in zip(self.stage.keyed, self.keyed):
            values[position] = frozen.value
        results, self.structure = jax.tree.flatten(to_device(run_stage(self.stage, values, scope)))
        self.has_status = bool(scope.statuses)
        return [*results, scope.status()] if self.has_status else results


class Variant:
    """The executable of a stage. `run` returns finished JAX arrays, or NumPy's if `to_numpy`."""

    def __init__(self, traced: Traced, signature: Signature, to_numpy: bool = False) -> None:
        self.stage = traced.stage
        layouts = list(map(abstract, signature))
        self.spread = Spread.of(layouts)
        self.packing = Packing() if to_numpy else None
        on_cpu = self.spread is None and runs_on_cpu(layouts)
        dense = {
            i: x
            for i, x in enumerate(layouts)
            if isinstance(x, jax.ShapeDtypeStruct) and not x.weak_type
        }
        inline = on_cpu and to_numpy and len(dense) == len(layouts)
        self.sharding = internals.inline_cpu() if inline else None
        copied = [i for i in dense if inline or (on_cpu and is_numpy(signature[i]))]
        self.boxed = {i: dense[i] for i in copied if is_cheap_to_copy(dense[i])}
        self.viewed = [i for i in copied if i not in self.boxed and not is_numpy(signature[i])]
        self.spare_boxes: list[list[Box]] = []

        self.compiled = self._compile(traced, layouts, on_cpu)
        self.launch = internals.launcher(self.compiled)
        self.table, self.has_status = traced.table, traced.has_status
        flat = traced.structure == jax.tree.structure([0] * len(traced.stage.outputs))
        self.structure = None if flat else traced.structure

    def _compile(self, traced: Traced, layouts: list[Any], on_cpu: bool) -> Any:
        spread, packing = self.spread, self.packing

        def linked(*inputs: Any) -> list[jax.Array]:
            results = traced.linked(*inputs)
            if spread is not None and traced.has_status:  # Every process must see a failure.
                results[-1] = jax.lax.with_sharding_constraint(results[-1], spread.replicated)
            return results if packing is None else packing.pack(results)

        tuned = (
            internals.cpu_options(self.sharding is not None)
            | traced.stage.program.dialect.cpu_options
        )
        options: dict[str, Any] = {"compiler_options": tuned} if on_cpu else {}
        if spread is not None:
            layouts = jax.tree.map(spread.layout, layouts)
            options |= {} if packing is None else {"out_shardings": spread.replicated}
        elif self.sharding is not None:
            layouts = [placed(x, self.sharding) for x in layouts]
            options |= {"out_shardings": self.sharding}
        jitted = jax.jit(linked, **options)
        mesh = nullcontext() if spread is None else jax.set_mesh(None)
        with jax.core.eval_context(), jax.disable_jit(False), mesh:
            with collector_paused():
                lowered = jitted.lower(*layouts)
            return compile_lowered(lowered)

    def run(self, values: Sequence[Any]) -> list[Any]:
        """Compute the stage's outputs."""
        try:
            boxes = self.spare_boxes.pop()
        except IndexError:
            boxes = make_boxes(self.boxed, self.sharding)
        arguments = [*values] if self.spread is None else self.spread.inward([*values])
        if self.viewed:
            for position in self.viewed:
                arguments[position] = np.asarray(arguments[position])
        for position, host, device in boxes:
            host[...] = arguments[position]
            arguments[position] = device
        try:
            outputs = self.launch(*arguments)
        except ValueError:  # Asking first would slow every call.
            if not jax.config.jax_disable_jit:
                raise
            with jax.disable_jit(False):
                outputs = self.launch(*arguments)
        if self.packing is not None:
            outputs = self.packing.unpack(outputs)
        elif outputs:  # Until they are ready, JAX reads the arguments' memory and may yet fail.
            outputs[-1].block_until_ready()
        self.spare_boxes.append(boxes)
        if self.has_status and (status := np.asarray(outputs.pop()).item()) != PASSED:
            raise failure_of(status, self.table)
        if self.spread is not None:
            outputs = self.spread.outward(outputs)
        return outputs if self.structure is None else self.structure.unflatten(outputs)
