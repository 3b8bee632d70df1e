"""A graph as a flat list of steps on numbered slots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jaxlinker.graph import Node, Port
from jaxlinker.linker.plan.dialect import Dialect, Reference
from jaxlinker.lowering.registry import Lowering
from jaxlinker.lowering.values import Value

# XLA's time to fuse a chain grows faster than its length. Ordinary models are left whole.
_LONG_CHAIN = 256
_FUSED_DEPTH = 64


@dataclass(frozen=True, eq=False)
class Step:
    """One node with its lowering.

    `static`, `wanted` and `eager` start as the lowering declares them, and grow with what tracing
    finds out. `sizes` are the slots that answer its calls of ``read_size``. A step that `measures`
    runs the lowering only as far as the next such call, and outputs that size. One that
    `calls_python` has a lowering that hands its inputs to NumPy or another library.
    """

    node: Node
    lowering: Lowering
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dtypes: tuple[str | None, ...]
    static: frozenset[int]
    wanted: frozenset[int]
    eager: bool
    declared: bool
    has_inner_graph: bool
    reference: Reference | None
    sizes: tuple[int, ...] = ()
    measures: bool = False
    may_mask: bool = True
    calls_python: bool = False

    @property
    def is_python(self) -> bool:
        """Whether Python code runs for this step in each call."""
        return self.lowering.fallback or self.calls_python

    @property
    def reads(self) -> tuple[int, ...]:
        return (*self.inputs, *self.sizes)

    @property
    def value_inputs(self) -> Sequence[int]:
        """The slots whose values, and not only shapes, decide the outputs."""
        skipped = self.lowering.shape_only
        if not skipped:
            return self.reads
        return [slot for i, slot in enumerate(self.inputs) if i not in skipped]

    @property
    def static_inputs(self) -> list[int]:
        return [*(self.inputs[i] for i in self.static), *self.sizes]

    @property
    def wanted_inputs(self) -> Sequence[int]:
        return self.inputs if self.eager else [self.inputs[i] for i in self.wanted]


def needed_slots(steps: Sequence[Step], wanted: Callable[[int], bool]) -> dict[int, Step]:
    """Return the slots that must be known at compile time, each with the step that needs it.

    `wanted` says which of the slots that steps merely prefer to know are to count.
    """
    needed: dict[int, Step] = {}
    for step in reversed(steps):
        cause = next((needed[slot] for slot in step.outputs if slot in needed), None)
        if cause is not None:
            needed.update(dict.fromkeys(step.value_inputs, cause))
        needed.update(dict.fromkeys(step.static_inputs, step))
        needed.update(dict.fromkeys(filter(wanted, step.wanted_inputs), step))
    return needed


def last_uses(steps: Sequence[Step], kept: Iterable[int]) -> list[list[int]]:
    """Return, for each step, the slots that no later step reads."""
    seen, result = set(kept), []
    for step in reversed(steps):
        dying = [slot for slot in dict.fromkeys(step.reads) if slot not in seen]
        seen.update(dying)
        result.append(dying)
    return result[::-1]


@dataclass(frozen=True, eq=False)
class Program:
    """Steps in order. The inputs are the first slots."""

    dialect: Dialect
    inputs: tuple[Port, ...]
    constants: dict[int, Value]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    n_slots: int

    @cached_property
    def needed(self) -> dict[int, Step]:
        """The slots that must be known at compile time if the program is not cut into stages."""
        return needed_slots(self.steps, lambda slot: True)

    @cached_property
    def dying(self) -> list[list[int]]:
        return last_uses(self.steps, self.outputs)

    @cached_property
    def barriers(self) -> frozenset[int]:
        """The slots that get an optimization barrier, so that XLA fuses a long chain in parts."""
        total: dict[int, int] = {}
        since: dict[int, int] = {}
        cuts: list[int] = []
        for step in self.steps:
            depth = 1 + max((total.get(slot, 0) for slot in step.value_inputs), default=0)
            run = 1 + max((since.get(slot, 0) for slot in step.value_inputs), default=0)
            total.update(dict.fromkeys(step.outputs, depth))
            since.update(dict.fromkeys(step.outputs, run % _FUSED_DEPTH))
            if run == _FUSED_DEPTH:
                cuts.extend(step.outputs)
        return frozenset(cuts if max(total.values(), default=0) > _LONG_CHAIN else ())

    def with_steps(self, changes: dict[Step, Step]) -> Program:
        """Return the program with some steps replaced."""
        return replace(self, steps=tuple(changes.get(step, step) for step in self.steps))

    def with_size(self, step: Step) -> Program:
        """Return the program with a step that measures one more size for `step`."""
        slot, at = self.n_slots, self.steps.index(step)
        measure = replace(step, outputs=(slot,), dtypes=(None,), measures=True, reference=None)
        sized = replace(step, sizes=(*step.sizes, slot))
        steps = (*self.steps[:at], measure, sized, *self.steps[at + 1 :])
        return replace(self, steps=steps, n_slots=slot + 1)
