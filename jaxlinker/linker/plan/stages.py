"""Binding times: when each value is known, and where a program must be cut to read one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import jax
import numpy as np

from jaxlinker.linker.plan.program import Program, Step, last_uses, needed_slots

_SMALL_SIZE = 8


class Binding(IntEnum):
    """What a value depends on."""

    FIXED = 0  # Constants and shapes.
    SMALL = 1  # Also the values of small arguments, which can join the cache key.
    DATA = 2


@dataclass(frozen=True, eq=False)
class Stage:
    """Steps that are compiled as one function, or that run as they are if `eager`.

    `keyed` holds the positions of the inputs whose values are compiled in, and so are part of the
    cache key. `needed` is as in `needed_slots`, and `dying` as in `last_uses`.
    """

    program: Program
    steps: list[Step]
    inputs: list[int]
    outputs: list[int]
    eager: bool
    keyed: list[int]
    needed: dict[int, Step]
    dying: list[list[int]]

    @property
    def keyed_slots(self) -> list[int]:
        return [self.inputs[i] for i in self.keyed]


def _schedule(
    program: Program, small: Sequence[bool]
) -> tuple[dict[int, list[Step]], dict[int, Binding]]:
    """Put each step in the earliest stage possible. Odd stages are the eager ones."""
    binding = dict.fromkeys(program.constants, Binding.FIXED)
    binding.update((i, Binding.SMALL if flag else Binding.DATA) for i, flag in enumerate(small))
    made: dict[int, int] = {}
    groups = defaultdict(list)
    for step in program.steps:
        time = max((binding[slot] for slot in step.value_inputs), default=Binding.FIXED)
        eager = step.eager and (time > Binding.FIXED or step.lowering.fallback)
        if eager or step.lowering.fallback or (step.measures and time > Binding.FIXED):
            time = Binding.DATA
        stage = max((made.get(slot, 0) for slot in step.reads), default=0)
        for slot in step.static_inputs:
            if binding[slot] is Binding.DATA and slot in made and not eager:
                stage = max(stage, made[slot] + 1)
        if stage % 2 != eager:
            stage += 1
        groups[stage].append(step)
        made.update(dict.fromkeys(step.outputs, stage))
        binding.update(dict.fromkeys(step.outputs, time))
    return groups, binding


def plan(program: Program, small: Sequence[bool]) -> list[Stage]:
    """Cut a program into stages, given which of its inputs are small."""
    groups, binding = _schedule(program, small)

    def stage(number: int, inputs: list[int], outputs: list[int]) -> Stage:
        steps, eager = groups[number], number % 2 == 1
        needed = {} if eager else needed_slots(steps, lambda slot: binding[slot] < Binding.DATA)
        keyed = [i for i, slot in enumerate(inputs) if slot in needed]
        dying = last_uses(steps, outputs)
        return Stage(program, steps, inputs, outputs, eager, keyed, needed, dying)

    if set(groups) <= {0}:
        return [stage(0, list(range(len(small))), list(program.outputs))]
    stages, read_later = [], set(program.outputs)
    for number in sorted(groups, reverse=True):
        steps = groups[number]
        made = {slot for step in steps for slot in step.outputs}
        read = {slot for step in steps for slot in step.reads} - made - set(program.constants)
        stages.append(stage(number, sorted(read), sorted(made & read_later)))
        read_later |= read
    return stages[::-1]


def uncut(program: Program) -> Stage:
    """Return a program as one stage, as it must be in a caller's trace."""
    steps, inputs, outputs = [*program.steps], [*range(len(program.inputs))], [*program.outputs]
    keyed = [slot for slot in inputs if slot in program.needed]
    return Stage(program, steps, inputs, outputs, False, keyed, program.needed, program.dying)


def is_small(value: object) -> bool:
    """Whether a value could be a size, a shape or a flag, and so is worth recompiling for."""
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
        return False
    if not isinstance(value.dtype, np.dtype):  # It holds random keys.
        return False
    if value.ndim == 0:
        return value.dtype.kind in "biu"
    return value.ndim == 1 and value.dtype.kind in "iu" and value.size <= _SMALL_SIZE
