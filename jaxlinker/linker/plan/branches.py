"""Branches whose results differ in shape, under a caller's ``jax.jit``, where no cut is possible.

``lax.cond`` needs equal shapes. So the steps that depend on such a branch move into both of its
sides, up to the first values whose shapes are declared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxlinker.linker.plan.program import Program, Step
from jaxlinker.linker.plan.revise import Revise
from jaxlinker.lowering.control import Branch, cond, truth
from jaxlinker.lowering.registry import EVERY_INPUT, Linked, pack
from jaxlinker.lowering.scope import NeedsValue, current_scope
from jaxlinker.lowering.values import Value, is_traced

# Each further condition inside a branch may double the work.
_MAX_CONDITIONS = 5


@dataclass(frozen=True, eq=False)
class _Joined(Branch):
    """The branches on one condition, merged with the steps that depend on them.

    `conditions` counts the traced conditions inside, its own included. It is 0 for a branch inside
    a merged step, where its condition is known.
    """

    conditions: int = 1


def joined(link: Callable[[Program], Linked], program: Program, request: Revise) -> Program | None:
    """Return the program with a branch that decides a size and its dependents as one step."""
    branch = None if current_scope().direct else _deciding(program, request)
    if branch is None:
        return None
    region = _region(program, branch.inputs[0])
    depths = {step.inputs[0]: _conditions(step) for step in region if _branches(step)}
    if len(region) == 1 or sum(depths.values()) > _MAX_CONDITIONS:
        return None
    made = {slot for step in region for slot in step.outputs}
    others = [step for step in program.steps if step not in region]
    later = {*program.outputs, *(slot for step in others for slot in step.reads)}
    outputs = tuple(sorted(made & later))
    # Those of the branch itself come first, since errors name them by position.
    own = [slot for slot in branch.inputs[1:] if slot not in made]
    inputs = [*own, *sorted({slot for step in region for slot in step.reads} - made - set(own))]
    inner = link(_as_program(program, branch, region, inputs, outputs))

    def both(condition: Value, *values: Value) -> Value:
        first, second = (partial(inner, np.array(choice), *values) for choice in (True, False))
        return pack(cond(truth(condition), first, second))

    wanted = frozenset(inner.wanted) - {0}
    dtypes = {slot: dtype for step in region for slot, dtype in zip(step.outputs, step.dtypes)}
    whole = replace(
        branch,
        lowering=_Joined(both, peek=EVERY_INPUT, wanted=wanted, conditions=sum(depths.values())),
        inputs=(branch.inputs[0], *inputs),
        outputs=outputs,
        dtypes=tuple(dtypes[slot] for slot in outputs),
        static=frozenset(),
        wanted=wanted,
        has_inner_graph=True,
        reference=None,
    )
    after = _followers(others, set(outputs))
    before = [step for step in others if step not in after]
    return replace(program, steps=(*before, whole, *after))


def _conditions(step: Step) -> int:
    return getattr(step.lowering, "conditions", int(isinstance(step.lowering, Branch)))


def _branches(step: Step, condition: int | None = None) -> bool:
    """Whether a step is a branch that is not yet decided, on the slot `condition` if given."""
    return _conditions(step) > 0 and condition in (None, step.inputs[0])


def _deciding(program: Program, request: Revise) -> Step | None:
    """Return the last branch upstream of the traced values that a step needs to know."""
    step = request.step
    if step is None or not isinstance(request.cause, NeedsValue | None):
        return None
    if _branches(step) and request.cause is None:
        return step
    asked = {*step.static, *(i for i in range(len(step.inputs)) if i in step.lowering.wanted)}
    slots = {step.inputs[i] for i in asked if is_traced(request.inputs[i])}
    for earlier in reversed(program.steps):
        if not slots.isdisjoint(earlier.outputs):
            if _branches(earlier):
                return earlier
            slots.update(earlier.value_inputs)
    return None


def _followers(steps: Sequence[Step], slots: set[int]) -> dict[Step, None]:
    """Return, in order, the steps that depend on `slots`."""
    found, slots = dict[Step, None](), set(slots)
    for step in steps:
        if not slots.isdisjoint(step.reads):
            found[step] = None
            slots.update(step.outputs)
    return found


def _region(program: Program, condition: int) -> dict[Step, None]:
    """Return, in order, the steps whose shapes may follow a condition, and all between them."""
    varying, chosen = set[int](), set[Step]()
    for step in program.steps:
        if _branches(step, condition) or not varying.isdisjoint(step.reads):
            chosen.add(step)
            shapes = [getattr(v.type, "shape", (None,)) for v in step.node.outputs]
            if isinstance(step.lowering, _Joined) or any(None in shape for shape in shapes):
                varying.update(step.outputs)
            varying.update(slot for slot in step.outputs if slot in program.needed)
    followers = _followers(program.steps, {slot for step in chosen for slot in step.outputs})
    read = set[int]()
    for step in reversed(followers):
        if step in chosen or not read.isdisjoint(step.outputs):
            chosen.add(step)
            read.update(step.reads)
    return dict.fromkeys(step for step in program.steps if step in chosen)


def _as_program(
    program: Program,
    branch: Step,
    region: dict[Step, None],
    inputs: list[int],
    outputs: tuple[int, ...],
) -> Program:
    """Return the region as a function of the branch's condition, and of `inputs`."""
    made = [slot for step in region for slot in step.outputs]
    new = {slot: i for i, slot in enumerate([*inputs, *made], start=1)}

    def renumbered(slots: Sequence[int]) -> tuple[int, ...]:
        return tuple(new[slot] for slot in slots)

    def moved(step: Step) -> Step:
        read, written, sizes = map(renumbered, (step.inputs, step.outputs, step.sizes))
        if _branches(step, branch.inputs[0]):
            read = (0, *read[1:])
            step = replace(step, lowering=replace(_Joined(**vars(step.lowering)), conditions=0))
        return replace(step, inputs=read, outputs=written, sizes=sizes)

    ports = {s: v for step in region for s, v in zip(step.inputs, step.node.inputs)}
    condition = branch.node.inputs[0]
    variables = condition, *(ports.get(slot, condition) for slot in inputs)
    steps, n_slots = tuple(map(moved, region)), 1 + len(inputs) + len(made)
    return Program(program.dialect, variables, {}, steps, renumbered(outputs), n_slots)
