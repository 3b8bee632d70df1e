"""A program as a function of arrays: run in compiled stages, or traced as it is."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from weakref import WeakValueDictionary

import jax
import numpy as np

from jaxlinker.errors import UnsupportedOpError
from jaxlinker.graph import Graph
from jaxlinker.linker import upstream
from jaxlinker.linker.compile import process
from jaxlinker.linker.compile.labels import has_own_lowerings, label_of, narrowed
from jaxlinker.linker.compile.placement import runs_on_cpu
from jaxlinker.linker.compile.signature import Frozen, Signature, abstract, is_numpy, signature
from jaxlinker.linker.compile.stage import CompiledStage, trace_stage
from jaxlinker.linker.compile.subnormals import keeping_subnormals
from jaxlinker.linker.pad.stage import StageCall
from jaxlinker.linker.plan.branches import joined
from jaxlinker.linker.plan.describe import describe
from jaxlinker.linker.plan.lower import Findings, Options, lower
from jaxlinker.linker.plan.program import Program
from jaxlinker.linker.plan.revise import Revise, with_revisions
from jaxlinker.linker.plan.stages import Stage, is_small, plan, uncut
from jaxlinker.linker.run.history import History
from jaxlinker.linker.run.sizes import Runner, SizeDispatcher
from jaxlinker.linker.trace import nans, observe
from jaxlinker.linker.trace.evaluate import evaluate
from jaxlinker.linker.trace.formulas import Formulas
from jaxlinker.lowering.scope import Scope, current_scope
from jaxlinker.lowering.values import Value, is_traced, to_device, to_host

CACHED_STAGES = 128


@dataclass(frozen=True)
class LinkContext:
    """What a graph shares with those inside it."""

    options: Options
    findings: Findings = field(default_factory=Findings)
    history: History = field(default_factory=History)

    def linked(self, program: Program) -> LinkedGraph:
        return LinkedGraph(program, self)

    def lowered(self, graph: Graph) -> LinkedGraph:
        return self.linked(lower(graph, self.options, self.findings, self.linked))


def link(graph: Graph, options: Options) -> LinkedGraph:
    """Lower a graph and those inside it, and report what cannot be compiled."""
    context = LinkContext(options)
    linked = context.lowered(graph)
    context.findings.report(options)
    return linked


class LinkedGraph:
    """A graph as a function from arrays to a list of them. A lowering's keyword `link` makes one.

    It keeps one revision of its program for direct calls, which can be cut into stages, and one
    for calls in a caller's trace, which cannot.
    """

    def __init__(self, program: Program, context: LinkContext) -> None:
        self.context = context
        self.traced_program = program
        self._revision = _Revision(program, _StageCache(context.options, context.history))

    @property
    def program(self) -> Program:
        """The program as direct calls have revised it."""
        return self._current().program

    @property
    def wanted(self) -> list[int]:
        return uncut(self.traced_program).keyed

    @property
    def eager(self) -> bool:
        return any(step.eager for step in self.traced_program.steps)

    def label_as(self, label: str) -> None:
        """Let the disk cache find the code of direct calls by a label, as in compile/labels.py."""
        self._revision.cache.label = label if has_own_lowerings() else None

    def stages(self, key: Signature) -> list[Stage]:
        """Return the stages of a direct call with this signature."""
        return self._current().stages(key)

    def only_stage(self, key: Signature) -> Stage | None:
        """Return the compiled stage that is the whole of such a call, if there is one."""
        return self._current().only_stage(key)

    def __call__(self, *values: Value) -> list[Value]:
        return self.run(values) if current_scope().concrete else self.trace(values)

    def run(
        self, values: Sequence[Value], to_numpy: bool = False, key: Signature | None = None
    ) -> list[Value]:
        """Compute the outputs from concrete values, compiling what is new."""
        if process.forked:
            raise process.fork_error()
        if nans.wanted.get():
            run = partial(self.run, to_numpy=to_numpy)
            return nans.checked_run(self.traced_program, run, values)
        revision = self._revision if observe.current.get() is None else self._current()
        key = key or signature(values)
        device = jax.default_device.value
        try:
            return revision.runner(key, to_numpy, device)(values)
        except Revise as caught:
            pending = [caught]

        def attempt(program: Program) -> tuple[_Revision, list[Value]]:
            if pending:
                raise pending.pop()
            revised = _Revision(program, revision.cache)
            return revised, revised.runner(key, to_numpy, device)(values)

        revised, outputs = with_revisions(revision.program, attempt)[1]
        self._report_python(revised.program)
        if (observer := observe.current.get()) is None:
            self._revision = revised
        else:
            observer.revisions[self] = revised
        return outputs

    def _current(self) -> _Revision:
        """Return the revision to run. Each observer has its own, so that it sees every trace."""
        if (observer := observe.current.get()) is None:
            return self._revision
        if self not in observer.revisions:
            cache = _StageCache(self.context.options, self.context.history)
            observer.revisions[self] = _Revision(self._revision.program, cache)
        return observer.revisions[self]

    def _report_python(self, program: Program) -> None:
        options = self.context.options
        nodes = [step.node for step in program.steps if step.calls_python]
        problem = "A lowering hands traced values to NumPy or to other code that is not JAX's"
        if nodes and not options.fallback:
            where = describe(options.dialect, nodes[0])
            raise UnsupportedOpError(f"{problem}, and fallback=False refuses that\n{where}")
        self.context.findings.warn_of(nodes, options, f"{problem}, so Python code runs for")

    def trace(self, values: Sequence[Value], keep_known: bool = False) -> list[Value]:
        """Run the steps in the caller's trace. NumPy values count as known at compile time.

        With `keep_known`, outputs that are known then stay NumPy values.
        """
        outer = current_scope()

        def attempt(program: Program) -> list[Value]:
            inputs = [
                to_host(value) if slot in program.needed and not is_traced(value) else value
                for slot, value in enumerate(values)
            ]
            scope = replace(outer, concrete=False, statuses=[])
            outputs = evaluate(uncut(program), inputs, scope, keeping_subnormals)
            outer.statuses.extend(scope.statuses)
            return outputs if keep_known else to_device(outputs)

        last_resort = partial(joined, self.context.linked)
        program, outputs = with_revisions(self.traced_program, attempt, last_resort)
        if not isinstance(observe.current.get(), Formulas):  # Exact sizes may need no revision.
            self.traced_program = program
        return outputs


class _StageCache:
    """One cache for all revisions of a program, so that a stage which they share is compiled once.

    A stage is compiled for JAX's default device, so that is part of the keys.
    """

    def __init__(self, options: Options, history: History) -> None:
        self.options, self.history = options, history
        self.runner = lru_cache(CACHED_STAGES)(self._runner)
        self._dispatcher = lru_cache(CACHED_STAGES)(self._new_dispatcher)
        self._stages: WeakValueDictionary[Hashable, Stage] = WeakValueDictionary()
        self._compilations = 0
        self.label: str | None = None

    def plan(self, program: Program, small: Sequence[bool]) -> list[Stage]:
        """Cut a program into stages. Equal stages of different plans are the same object."""

        def interned(stage: Stage) -> Stage:
            slots = map(tuple, (stage.inputs, stage.outputs, list(stage.needed)))
            return self._stages.setdefault((stage.eager, tuple(stage.steps), *slots), stage)

        return list(map(interned, plan(program, small)))

    def _runner(
        self, stage: Stage, key: Signature, to_numpy: bool, device: Hashable, *keyed: Frozen
    ) -> Runner:
        exact = partial(self._exact, stage, key, to_numpy, keyed)
        if not (self.options.pad and jax.enable_x64.value) or observe.current.get():
            return exact(True)
        call = StageCall(key, dict(zip(stage.keyed, keyed)))
        shared, numbers = call.split()
        return self._dispatcher(stage, to_numpy, device, shared).runner(call, numbers, exact)

    def _new_dispatcher(self, stage: Stage, to_numpy: bool, *_: Hashable) -> SizeDispatcher:
        label = label_of(self.label, stage)
        return SizeDispatcher(stage, self.options, to_numpy, self.history, label)

    def _exact(
        self, stage: Stage, key: Signature, to_numpy: bool, keyed: Sequence[Frozen], is_new: bool
    ) -> Runner:
        self._compilations += 1
        if self._compilations % (2 * CACHED_STAGES) == 0:  # JAX keeps traces of evicted shapes.
            upstream.forget_traces()
        trace = partial(trace_stage, stage, keyed, self.options.checks)
        label = narrowed(label_of(self.label, stage), keyed)
        result = CompiledStage(stage, trace, key, to_numpy, label)
        if (observer := observe.current.get()) is not None:
            observer.compiled(stage, result.compiled)
        elif is_new:
            self.history.note(stage, key, keyed)
        else:
            self.history.count += 1
        return result.run


class _Revision:
    """One revision of a program, with bounded caches of its plans and of what runs them."""

    def __init__(self, program: Program, cache: _StageCache) -> None:
        self.program, self.cache = program, cache
        self.plan = lru_cache(CACHED_STAGES)(partial(cache.plan, program))
        self.runner = lru_cache(CACHED_STAGES)(self._runner)

    def stages(self, key: Signature) -> list[Stage]:
        return self.plan(tuple(is_small(abstract(entry)) for entry in key))

    def only_stage(self, key: Signature) -> Stage | None:
        first, *others = self.stages(key)
        whole = (list(range(len(key))), list(self.program.outputs))
        return None if others or first.eager or (first.inputs, first.outputs) != whole else first

    def _runner(self, key: Signature, to_numpy: bool, device: Hashable) -> Runner:
        if (stage := self.only_stage(key)) is None:
            stages = self.stages(key)
            eager = [step for stage in stages if stage.eager for step in stage.steps]
            # Python code wants NumPy's arrays, and a stage that returns those wakes no thread.
            on_host = bool(eager) and all(step.is_python for step in eager)
            on_host = on_host and to_numpy and all(map(is_numpy, key)) and runs_on_cpu(())
            return partial(self._run_stages, stages, to_numpy, on_host, device)
        if stage.keyed:
            return partial(self._run_jitted, stage, key, to_numpy, device)
        return self.cache.runner(stage, key, to_numpy, device)

    def _run_jitted(
        self,
        stage: Stage,
        key: Signature,
        to_numpy: bool,
        device: Hashable,
        values: Sequence[Value],
    ) -> list[Value]:
        keyed = [Frozen(values[i]) for i in stage.keyed]
        return self.cache.runner(stage, key, to_numpy, device, *keyed)(values)

    def _run_stages(
        self,
        stages: list[Stage],
        to_numpy: bool,
        on_host: bool,
        device: Hashable,
        values: Sequence[Value],
    ) -> list[Value]:
        slots = self.program.constants | dict(enumerate(values))
        for stage in stages:
            inputs = [slots[slot] for slot in stage.inputs]
            if stage.eager:
                scope = Scope(checking=self.cache.options.checks, concrete=True)
                outputs = evaluate(stage, inputs, scope, keeping_subnormals)
            else:
                outputs = self._run_jitted(stage, signature(inputs), on_host, device, inputs)
            slots.update(zip(stage.outputs, outputs))
        ends, objects = self.program.outputs, self.objects
        results = [None if slot in objects else slots[slot] for slot in ends]
        if to_numpy:
            results = jax.tree.map(_copied, to_host(results))
        else:
            with jax.core.eval_context():
                results = jax.block_until_ready(to_device(jax.tree.map(_copied, results)))
        return [slots[slot] if slot in objects else y for slot, y in zip(ends, results)]

    @cached_property
    def objects(self) -> set[int]:
        """The slots that Python code fills with objects that are not arrays."""
        return {
            slot
            for step in self.program.steps
            if step.lowering.fallback
            for slot, dtype, variable in zip(step.outputs, step.dtypes, step.node.outputs)
            if dtype is None and variable.type is not None
        }


def _copied(x: Value) -> Value:
    """Return an output in memory that no argument or Python code shares."""
    return x.copy() if isinstance(x, np.ndarray) else x
