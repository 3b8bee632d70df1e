"""One stage, compiled for one signature."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlinker.linker import upstream
from jaxlinker.linker.compile import flushing
from jaxlinker.linker.compile.labels import narrowed
from jaxlinker.linker.compile.placement import (
    AutoMesh,
    ResultPlacement,
    on_platform_of,
    placed,
    runs_on_cpu,
)
from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.linker.compile.signature import Frozen, Signature, abstract, is_numpy
from jaxlinker.linker.compile.stored import compile_lowered, find_labelled
from jaxlinker.linker.compile.subnormals import keeping_subnormals, to_own_device
from jaxlinker.linker.compile.transfer import InputBuffer, Packing, input_buffers, is_cheap_to_copy
from jaxlinker.linker.compile.waiting import announced
from jaxlinker.linker.plan.describe import summary
from jaxlinker.linker.plan.stages import Stage
from jaxlinker.linker.trace.evaluate import evaluate
from jaxlinker.lowering.checks import PASSED, FailedCheck, failure_of
from jaxlinker.lowering.scope import Scope
from jaxlinker.lowering.values import Value, to_device


class OutputInfo(NamedTuple):
    """The `structure` of a stage's flat outputs. If a status follows them, `table` explains it."""

    structure: PyTreeDef
    table: list[FailedCheck]
    has_status: bool


Trace = Callable[[Sequence[Value]], tuple[list[jax.Array], OutputInfo]]


def trace_stage(
    stage: Stage, keyed: Sequence[Frozen], checks: bool, inputs: Sequence[Value]
) -> tuple[list[jax.Array], OutputInfo]:
    """Return a stage's outputs as flat traced arrays, with the values `keyed` compiled in."""
    values = list(inputs)
    for position, frozen in zip(stage.keyed, keyed):
        values[position] = frozen.value
    # A status needs 64 bits, which only a constant folded for ``jax_fn`` can lack.
    scope = Scope([] if jax.enable_x64.value else None, checks)
    return with_status(evaluate(stage, values, scope, keeping_subnormals), scope)


def with_status(outputs: list[Value], scope: Scope) -> tuple[list[jax.Array], OutputInfo]:
    """Flatten traced outputs, and append the status of the scope's checks if it has any."""
    results, structure = jax.tree.flatten(to_device(outputs))
    info = OutputInfo(structure, scope.table or [], bool(scope.statuses))
    return [*results, scope.status()] if info.has_status else results, info


class CompiledStage:
    """The executable of a stage. `run` returns ready JAX arrays, or NumPy's if `to_numpy`.

    Where it can, it runs on the device of `upstream.inline_cpu`. Arguments get there in one of
    three ways: small ones are `buffered`, large ones `viewed` as NumPy's, and the others `moved`.
    A `label` identifies `trace`, which is then not called if the disk has its code.
    """

    def __init__(
        self,
        stage: Stage,
        trace: Trace,
        signature: Signature,
        to_numpy: bool,
        label: str | None = None,
    ) -> None:
        layouts = list(map(abstract, signature))
        self.mesh = AutoMesh.of(layouts)
        self.packing = Packing() if to_numpy else None
        self.on_cpu = on_cpu = self.mesh is None and runs_on_cpu(layouts)
        dense = {
            i: x
            for i, x in enumerate(layouts)
            if isinstance(x, jax.ShapeDtypeStruct)
            and not x.weak_type
            and upstream.has_numpy_form(x)
        }
        awaited = to_numpy and len(dense) == len(layouts)
        inline = on_cpu and (awaited or flushing.IS_FORCED)
        self.sharding = upstream.inline_cpu() if inline else None
        if self.sharding is not None:
            flushing.stop_on(self.sharding)
        self.moved = [i for i in range(len(layouts)) if inline and i not in dense]
        self.placement = ResultPlacement.of(layouts) if inline and not to_numpy else None
        copied = [i for i in dense if inline or (on_cpu and is_numpy(signature[i]))]
        self.buffered = {i: dense[i] for i in copied if is_cheap_to_copy(dense[i])}
        self.viewed = [i for i in copied if i not in self.buffered and not is_numpy(signature[i])]
        self.spare_buffers: list[list[InputBuffer]] = []

        options = None
        if on_cpu:
            options = upstream.cpu_options(awaited) | stage.program.dialect.cpu_options
        elif self.mesh is not None and self.mesh.auto.devices.flat[0].platform == "cpu":
            options = upstream.KEEP_SUBNORMALS
        if self.mesh is not None or to_numpy:
            label = None
        self._label = label = narrowed(label, signature, inline, options)
        device = self.sharding and min(self.sharding.device_set)
        with on_platform_of(layouts), announced(partial(summary, stage, layouts)):
            found = find_labelled(label, device)
            self.compiled, info = found or self._compile(trace, layouts, options)
        self.launch = upstream.launcher(self.compiled)
        self.table, self.has_status = info.table, info.has_status
        flat = info.structure == jax.tree.structure([0] * len(stage.outputs))
        self.structure = None if flat else info.structure

    def _compile(
        self, trace: Trace, layouts: list[Any], xla_options: upstream.XlaOptions | None
    ) -> tuple[jax.stages.Compiled, OutputInfo]:
        mesh, packing, infos = self.mesh, self.packing, []

        def linked(*inputs: Value) -> list[jax.Array]:
            results, info = trace(inputs if self.sharding is None else flushing.stopped(inputs))
            infos.append(info)
            if mesh is not None and info.has_status:  # Every process must see a failure.
                results[-1] = jax.lax.with_sharding_constraint(results[-1], mesh.replicated)
            return results if packing is None else packing.pack(results)

        jit = partial(jax.jit, compiler_options=xla_options)
        if mesh is not None:
            layouts = jax.tree.map(mesh.layout, layouts)
            jit = jit if packing is None else partial(jit, out_shardings=mesh.replicated)
        elif self.sharding is not None:
            layouts = jax.tree.map(partial(placed, sharding=self.sharding), layouts)
            jit = partial(jit, out_shardings=self.sharding)
        no_mesh = nullcontext() if mesh is None else jax.set_mesh(None)
        with jax.core.eval_context(), jax.disable_jit(False), no_mesh:
            with collector_paused():
                lowered = jit(linked).lower(*layouts)
            sound = None if xla_options is None else upstream.sound_options(lowered, xla_options)
            if sound == xla_options:
                return compile_lowered(lowered, self._label, infos[-1]), infos[-1]
        return self._compile(trace, layouts, sound)

    def _finished(self, arguments: list[Value]) -> list[Value]:
        """Run the executable, and wait for its results."""
        for position in self.moved:
            arguments[position] = to_own_device(arguments[position])
        try:
            outputs = self.launch(*arguments)
        except ValueError:
            if not jax.config.values["jax_disable_jit"]:  # Asking first would slow every call.
                raise
            with jax.disable_jit(False):
                outputs = self.launch(*arguments)
        if self.packing is not None:
            return self.packing.unpack(outputs)
        if outputs:  # Until they are ready, JAX reads the arguments' memory and may yet fail.
            outputs[-1].block_until_ready()
        return (
            outputs
            if self.placement is None
            else [upstream.moved(y, *self.placement) for y in outputs]
        )

    def run(self, values: Sequence[Value]) -> list[Value]:
        """Compute the stage's outputs."""
        try:
            buffers = self.spare_buffers.pop()
        except IndexError:
            buffers = input_buffers(self.buffered, self.sharding)
        arguments = [*values] if self.mesh is None else self.mesh.inward([*values])
        if self.viewed:
            for position in self.viewed:
                arguments[position] = np.asarray(arguments[position])
        for position, host, device in buffers:
            host[...] = arguments[position]
            arguments[position] = device
        outputs = self._finished(arguments)
        self.spare_buffers.append(buffers)
        if self.has_status and (status := np.asarray(outputs.pop()).item()) != PASSED:
            raise failure_of(status, self.table)
        if self.mesh is not None:
            outputs = self.mesh.outward(outputs)
        return outputs if self.structure is None else self.structure.unflatten(outputs)
