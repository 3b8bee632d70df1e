"""Recording what `explain` shows of one call: its arguments, stages, nodes and checks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import jax

from jaxlinker.graph import Node
from jaxlinker.linker.compile.signature import signature
from jaxlinker.linker.plan.describe import layout, title
from jaxlinker.linker.plan.dialect import Dialect
from jaxlinker.linker.plan.program import Program, Step
from jaxlinker.linker.plan.stages import Stage
from jaxlinker.linker.run.history import History, describe_entry, origin, shown
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.linker.trace.observe import Observer, observing
from jaxlinker.lowering.checks import FailedCheck
from jaxlinker.lowering.scope import current_scope
from jaxlinker.lowering.values import Value, is_known, to_host


@dataclass(eq=False)
class NodeInfo:
    """One node. `inputs` and `outputs` hold dtypes and shapes, and `inner` its inner graphs' nodes.

    `runs` is "compiled", "at compile time", "between stages" or "as Python code".
    """

    op: str
    name: str
    source: str
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    runs: str = "not reached"
    checks: list[str] = field(default_factory=list)
    inner: list[NodeInfo] = field(default_factory=list)
    reads: list[NodeInfo | ArgumentInfo] = field(default_factory=list, repr=False)
    number: int = -1
    is_result: bool = False


@dataclass(eq=False)
class ArgumentInfo:
    """An argument or a piece of state. If it has a `value`, the node `needed_by` compiles it in."""

    name: str
    layout: str
    is_state: bool
    value: str | None = None
    needed_by: NodeInfo | None = None


@dataclass(eq=False)
class StageInfo:
    """A stage. `cuts` says why nodes could not run earlier, and the numbers are XLA's estimates."""

    nodes: list[NodeInfo]
    is_compiled: bool
    cuts: dict[NodeInfo, str]
    flops: float | None = None
    bytes_accessed: float | None = None
    memory: dict[str, int] = field(default_factory=dict)


@dataclass
class Survey:
    """All that is known of a call. `failure` is what it raises, if anything."""

    arguments: list[ArgumentInfo]
    stages: list[StageInfo]
    compilations: int
    recompiles: list[str]
    failure: Exception | None
    padded: int = 0
    unpadded: str | None = None


def _short_source(source: str | None) -> str:
    lines = (source or "").splitlines() or [""]
    is_place = lines[0].rpartition(":")[2].isdigit()
    return os.path.basename(lines[0]) if is_place else lines[-1].strip()


def _short_name(op: str) -> str:
    """Return the name of an Op without a dataclass's fields, which the shapes mostly tell."""
    found = re.fullmatch(r"\w+\(name='(\w+)'.*\)|(\w+)\((?:\w+=.*)?\)", op)
    return op if found is None else found[1] or found[2]


class _Recorder(Observer):
    """Keeps a NodeInfo for each node that is traced. A later trace overwrites an earlier one."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self.dialect = dialect
        self.nodes: dict[Node, NodeInfo] = {}
        self.programs: dict[Stage, jax.stages.Compiled] = {}
        self._open: list[dict[NodeInfo, None]] = []
        self._claimed: dict[int, FailedCheck] = {}

    def node(self, step: Step) -> NodeInfo:
        if step.node not in self.nodes:
            dialect, node = self.dialect, step.node
            source = _short_source(dialect.source(node))
            op = _short_name(dialect.name(node))
            self.nodes[node] = NodeInfo(op, title(dialect, node, op), source)
        return self.nodes[step.node]

    @contextmanager
    def inside(self, step: Step) -> Iterator[None]:
        node, table = self.node(step), current_scope().table
        start = len(table or ())
        if self._open:
            self._open[-1][node] = None
        self._open.append(dict.fromkeys(node.inner))
        try:
            yield
        finally:
            node.inner = list(self._open.pop())
        own = [check for check in (table or [])[start:] if id(check) not in self._claimed]
        self._claimed.update((id(check), check) for check in own)
        if not step.lowering.fallback:
            errors = [check.failure("...") for check in own]
            found = [f"{type(e).__name__}: {str(e).partition(chr(10))[0]}" for e in errors]
            node.checks = list(dict.fromkeys([*node.checks, *found]))

    def saw(
        self, program: Program, step: Step, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        if step.measures:
            return
        node = self.node(step)
        node.inputs, node.outputs = list(map(layout, inputs)), list(map(layout, outputs))
        if step.is_python:
            node.runs = "as Python code"
        elif current_scope().concrete:
            node.runs = "between stages"
        else:
            node.runs = "at compile time" if is_known(outputs) else "compiled"

    def compiled(self, stage: Stage, compiled: jax.stages.Compiled) -> None:
        self.programs[stage] = compiled


def survey(
    stateful: StatefulGraph, values: Sequence[Value], n_arguments: int, history: History
) -> Survey:
    """Compile and run a graph under an observer. Its state and its caches do not change."""
    dialect = stateful.options.dialect
    recorder, failure = _Recorder(dialect), None
    with jax.enable_x64(True):
        key = signature(values)
        try:
            with observing(recorder):
                stateful.run(values)
        except Exception as error:
            failure = error
        with observing(recorder):
            program, stages = stateful.linked.program, stateful.linked.stages(key)
        layouts = list(map(describe_entry, key))

    arguments = [
        ArgumentInfo(dialect.label(variable) or f"argument {i}", layouts[i], i >= n_arguments)
        for i, variable in enumerate(stateful.graph.inputs)
    ]
    makers: dict[int, NodeInfo | ArgumentInfo] = dict(enumerate(arguments))
    steps = [step for stage in stages for step in stage.steps if not step.measures]
    for number, step in enumerate(steps):
        node = recorder.node(step)
        node.number = number
        node.reads = list(dict.fromkeys(makers[slot] for slot in step.inputs if slot in makers))
        makers.update(dict.fromkeys(step.outputs, node))
    for maker in map(makers.get, program.outputs):
        if isinstance(maker, NodeInfo):
            maker.is_result = True
    for stage in stages:
        for slot in stage.keyed_slots:
            if slot < len(arguments):
                arguments[slot].value = shown(to_host(values[slot]))
                arguments[slot].needed_by = recorder.node(stage.needed[slot])
    infos = [_stage_info(stage, recorder) for stage in stages]
    reasons = list(history.reasons)
    return Survey(
        arguments, infos, history.count, reasons, failure, history.padded, history.unpadded
    )


def _stage_info(stage: Stage, recorder: _Recorder) -> StageInfo:
    nodes = [recorder.node(step) for step in stage.steps if not step.measures]
    cuts = {
        recorder.node(stage.needed[slot]): "has a shape that depends on data"
        if slot in stage.needed[slot].sizes
        else f"needs {origin(stage, slot)} at compile time"
        for slot in stage.keyed_slots
        if slot >= len(stage.program.inputs)
    }
    if stage.eager:
        cuts = dict.fromkeys(nodes, "has outputs whose shapes cannot be foreseen")
    info = StageInfo(nodes, not stage.eager, cuts)
    if stage in recorder.programs:
        compiled = recorder.programs[stage]
        cost, memory = compiled.cost_analysis() or {}, compiled.memory_analysis()
        info.flops = max(cost.get("flops", 0), 0)
        info.bytes_accessed = cost.get("bytes accessed")
        if memory is not None:
            info.memory = {
                "arguments": memory.argument_size_in_bytes,
                "outputs": memory.output_size_in_bytes,
                "temporary": memory.temp_size_in_bytes,
            }
    return info
