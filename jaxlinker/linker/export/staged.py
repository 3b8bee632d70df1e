"""A function of several stages as a tree of programs. The sizes computed so far choose the next.

A later stage is traced for each case of those sizes: 0, 1, and a symbol for any larger one, since
broadcasting and emptiness make the first two special. A condition has two cases.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlinker.errors import ExportError, warn
from jaxlinker.linker.compile.placement import placed
from jaxlinker.linker.compile.signature import Frozen, signature
from jaxlinker.linker.compile.stage import CompiledStage, OutputInfo, trace_stage, with_status
from jaxlinker.linker.compile.subnormals import keeping_subnormals
from jaxlinker.linker.export.axes import with_names
from jaxlinker.linker.export.programs import Programs, stored_check, stored_checks
from jaxlinker.linker.pad.buckets import PREFIX
from jaxlinker.linker.plan.describe import describe
from jaxlinker.linker.plan.program import Step, last_uses
from jaxlinker.linker.plan.revise import Revise
from jaxlinker.linker.plan.stages import Stage, is_small
from jaxlinker.linker.run.history import origin
from jaxlinker.linker.trace.evaluate import evaluate
from jaxlinker.linker.trace.formulas import Formulas
from jaxlinker.linker.trace.observe import observing
from jaxlinker.linker.upstream import Dim
from jaxlinker.lowering.checks import FailedCheck
from jaxlinker.lowering.scope import Scope, current_scope, current_step, entering
from jaxlinker.lowering.values import Value, to_device, to_host

# With more computed numbers than this, only one at a time may be 0 or 1.
_ALL_CASES = 3
# A number that a stage needs: its slot, and its place in that slot's vector.
Element = tuple[int, int]
# What a case takes an element to be: this number, or the size of this name.
Pattern = int | str


@dataclass(frozen=True)
class _Path:
    """What is known on one path from the root of the tree to a stage.

    Each slot has `layouts`, and `places` in the list of all flat arrays. `formulas` has None for an
    element that only a run can tell. `sizes` holds the dimension that each symbol stands for.
    """

    layouts: dict[int, Any]
    places: dict[int, list[int]]
    formulas: dict[int, np.ndarray]
    chosen: dict[Hashable, Pattern]
    sizes: dict[str, Dim]

    def with_arrays(self, slots: Sequence[int], layouts: Sequence[object]) -> _Path:
        count = itertools.count(1 + max(itertools.chain([-1], *self.places.values())))
        places = {s: [next(count) for _ in jax.tree.leaves(x)] for s, x in zip(slots, layouts)}
        shapes = self.layouts | dict(zip(slots, layouts))
        return replace(self, layouts=shapes, places=self.places | places)


class StageTree:
    """Runs the stages on the example `values`, and then traces them for other data."""

    # Elements with one key share a symbol. Without this, sizes are those of the example.
    symbol_of: Callable[[Element], Hashable] | None

    def __init__(self, stages: list[Stage], values: list[Value], checks: bool) -> None:
        self.stages = [*stages[:-1], _returning_all(stages[-1])]
        self.checks = checks
        self.program, self.n_arguments = stages[0].program, len(values)
        self.example = dict(enumerate(values))
        for stage in self.stages:
            inputs = [self.example[slot] for slot in stage.inputs]
            computed = [i for i in stage.keyed if stage.inputs[i] >= len(values)]
            data = [stage.needed[stage.inputs[i]] for i in computed if not is_small(inputs[i])]
            if stage.eager or data:
                raise ExportError(
                    "a file can follow computed sizes and conditions, but this node needs other "
                    "data at compile time\n"
                    + describe(self.program.dialect, [*data, *stage.steps][0].node)
                )
            keyed = [Frozen(inputs[i]) for i in stage.keyed]
            trace = partial(trace_stage, stage, keyed, checks)
            outputs = CompiledStage(stage, trace, signature(inputs), False).run(inputs)
            self.example.update(zip(stage.outputs, outputs))
        self.structure = jax.tree.structure(outputs)
        self.needed = {slot for stage in self.stages for slot in stage.keyed_slots}

    def tree(
        self, layouts: Sequence[object], scope: jax.export.SymbolicScope, sizes: dict[str, Dim]
    ) -> tuple[dict[str, object], Programs]:
        """Return the first stage's description, which holds those of the others."""
        self.scope = scope
        start = _Path({}, {}, {}, {}, sizes).with_arrays(range(len(layouts)), layouts)
        # Two selections by one mask fit together only if they have one symbol.
        for symbol_of in (lambda element: element, self._in_example):
            self.programs, self.symbol_of = Programs(), symbol_of
            try:
                return self._stage(0, start), self.programs
            except Exception as error:  # The example has just worked.
                reason = error.cause if isinstance(error, Revise) else error
        self.programs, self.symbol_of = Programs(), None
        tree = self._stage(0, start)
        warn(
            "The file holds only the sizes that the example computes, since the function cannot "
            f"be traced for any: {with_names(str(reason or 'a node needs their values'), sizes)}",
            UserWarning,
        )
        return tree, self.programs

    def _in_example(self, element: Element) -> int:
        return int(np.ravel(self.example[element[0]])[element[1]])

    def _stage(self, number: int, path: _Path) -> dict[str, object]:
        stage = self.stages[number]
        blob, info, layouts, formulas = self._trace(stage, path)
        entry = {
            "program": blob,
            "reads": [place for slot in stage.inputs for place in path.places[slot]],
            "sizes": list(path.sizes),
            "checks": stored_checks(info),
        }
        if number + 1 == len(self.stages):
            if info.structure != self.structure:
                raise ExportError("the structure of the results depends on data")
            return entry
        path = replace(path.with_arrays(stage.outputs, layouts), formulas=path.formulas | formulas)
        later = self.stages[number + 1]
        slots = [slot for slot in later.keyed_slots if slot >= self.n_arguments]
        unknown = [(s, i) for s in slots for i, n in enumerate(path.formulas[s].flat) if n is None]
        entry["decides"] = [(path.places[s][0], i, origin(later, s)) for s, i in unknown]
        entry["cases"] = cases = list[dict[str, object]]()
        for patterns, following in self._cases(unknown, path):
            try:
                cases.append({"when": patterns, "stage": self._stage(number + 1, following)})
            except Exception as error:
                if not cases:
                    raise
                if not isinstance(error, Revise):
                    cases.append({"when": patterns, "error": _stored_error(error)})
        return entry

    def _cases(self, unknown: list[Element], path: _Path) -> Iterator[tuple[list[Pattern], _Path]]:
        """Yield the patterns of each case, the most general first, with the path through it."""
        keys, options = list[Hashable](), dict[Hashable, list[Pattern]]()
        for element in unknown:
            key: Hashable = element
            value = self._in_example(element)
            found: list[Pattern] = [value]
            if path.layouts[element[0]].dtype == bool:
                found.append(1 - value)
            elif self.symbol_of is not None and value >= 0:
                key, found = self.symbol_of(element), ["n{}_{}".format(*element), 0, 1]
            keys.append(key)
            options.setdefault(key, [path.chosen[key]] if key in path.chosen else found)
        for choice in itertools.product(*options.values()):
            chosen = path.chosen | dict(zip(options, choice))
            small = [key for key, n in chosen.items() if n in (0, 1)]
            is_first = all(n == first for n, (first, *_) in zip(choice, options.values()))
            if len(chosen) > _ALL_CASES and len(small) > 1 and not is_first:
                continue
            sizes = dict(path.sizes)
            formulas = {slot: x.copy() for slot, x in path.formulas.items()}
            for (slot, i), key in zip(unknown, keys):
                if isinstance(n := chosen[key], str) and n not in sizes:
                    [sizes[n]] = jax.export.symbolic_shape(
                        f"{PREFIX}{len(sizes)}", scope=self.scope
                    )
                formulas[slot].flat[i] = sizes[n] + 1 if isinstance(n, str) else n
            following = replace(path, formulas=formulas, chosen=chosen, sizes=sizes)
            yield [chosen[key] for key in keys], following

    def _trace(
        self, stage: Stage, path: _Path
    ) -> tuple[int, OutputInfo, list[object], dict[int, np.ndarray]]:
        """Return the number of a stage's program, and its outputs' layouts and formulas."""
        layouts, structure = jax.tree.flatten([path.layouts[slot] for slot in stage.inputs])
        stage = replace(stage, steps=[_with_sizes(step, path.formulas) for step in stage.steps])
        found = []

        def trace(leaves: Sequence[jax.Array]) -> tuple[list[jax.Array], OutputInfo]:
            inputs = jax.tree.unflatten(structure, leaves[: len(layouts)])
            known = Formulas()
            for i, slot in enumerate(stage.inputs):
                if slot in path.formulas:
                    inputs[i] = known.assume(inputs[i], path.formulas[slot])
                elif i in stage.keyed:
                    inputs[i] = to_host(self.example[slot])
            scope = Scope([], self.checks)
            with observing(known):
                outputs = evaluate(stage, inputs, scope, keeping_subnormals)
            formulas = {s: known.of(y) for s, y in zip(stage.outputs, outputs) if s in self.needed}
            outputs = to_device(outputs)
            found.append((jax.tree.map(placed, outputs), formulas))
            return with_status(outputs, scope)

        # An empty array for each symbol, from whose shape JAX reads it.
        markers = [jax.ShapeDtypeStruct((n, 0), bool) for n in path.sizes.values()]
        return *self.programs.add(trace, [*layouts, *markers]), *found[-1]


def _stored_error(error: Exception) -> dict[str, object]:
    return stored_check(FailedCheck(lambda _: error, ""))


def _returning_all(last: Stage) -> Stage:
    """Return the last stage with the program's outputs as its own."""
    outputs = list(last.program.outputs)
    here = {*last.inputs, *last.program.constants, *(s for t in last.steps for s in t.outputs)}
    inputs = [*last.inputs, *sorted(set(outputs) - here)]
    return replace(last, inputs=inputs, outputs=outputs, dying=last_uses(last.steps, outputs))


def _with_sizes(step: Step, formulas: dict[int, np.ndarray]) -> Step:
    """Return a step whose calls of ``read_size`` get formulas for an answer."""
    if not step.sizes:
        return step

    def fn(*inputs: Value) -> Value:
        sizes = [formulas[slot].item() for slot in step.sizes]
        with entering(current_scope(), replace(current_step(), sizes=sizes)):
            return step.lowering.fn(*inputs)

    lowering = replace(step.lowering, fn=fn, masked=None)
    return replace(step, lowering=lowering, sizes=(), reference=None)
