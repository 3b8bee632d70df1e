"""Writing a function's program, checks and state to a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxlinker.errors import ExportError
from jaxlinker.linker.compile.signature import Frozen
from jaxlinker.linker.compile.stage import trace_stage
from jaxlinker.linker.export import container, trees
from jaxlinker.linker.export.axes import Axes, Limits, refusal
from jaxlinker.linker.export.programs import Programs, stored_check, with_split_status
from jaxlinker.linker.export.staged import Staged
from jaxlinker.linker.export.trees import Leaf, numbered
from jaxlinker.linker.plan.describe import describe
from jaxlinker.linker.plan.program import Program
from jaxlinker.linker.plan.revise import with_revisions
from jaxlinker.linker.plan.stages import Stage, is_small, plan
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.linker.trace.formulas import Formulas
from jaxlinker.linker.trace.observe import observing
from jaxlinker.lowering.scope import NeedsValue
from jaxlinker.lowering.values import Value


class Call(NamedTuple):
    """The example call of an export.

    `given` holds its positional and keyword arguments around stand-ins, and the positions' names.
    `results` gives flat outputs their structure. The `axes` of the flat `arguments` may have any
    length within `limits`.
    """

    arguments: list[Value]
    given: tuple[Any, Any, list[Any]]
    results: Callable[[list[Any]], Any]
    axes: Axes
    limits: Limits


class _Traced(NamedTuple):
    """A function's programs, its stages, its outputs' structure, and its entries of the header."""

    programs: Programs
    stages: list[Stage]
    structure: Any
    header: dict[str, Any]


def save(
    stateful: StatefulGraph,
    state: Mapping[str, Value],
    call: Call,
    path: Path,
    platforms: str | Sequence[str] | None,
) -> None:
    """Do the work of `Function.export`. 64 bits must be on."""
    _refuse_fallbacks(stateful)
    arguments = call.arguments
    values = [*arguments, *(state[name] for name in stateful.cells)]
    traced = _Flat(stateful, values, call.axes, call.limits).trace()
    exported, structure = traced.programs.export(platforms), traced.structure
    results = structure.unflatten(map(Leaf, range(structure.num_leaves)))
    inputs = numbered(values)
    names = _state_names(stateful, inputs[len(arguments) :])
    header = {
        "jax": jax.__version__,
        "args": trees.describe(call.given[0]),
        "kwargs": trees.describe(call.given[1]),
        "names": call.given[2],
        "results": trees.describe(call.results(results[: stateful.n_outputs])),
        "n_results": structure.num_leaves,
        "updates": _updates(stateful, inputs[len(arguments) :], results[stateful.n_outputs :]),
        "limits": call.limits,
        "pinned": traced.programs.pinned,
        **traced.header,
    }
    if len(traced.stages) == 1:
        program, header["no_gradient"] = _serialized(exported[0])
        blobs: list[Any] = [program]
    else:
        blobs, header["n_programs"] = [program.serialize() for program in exported], len(exported)
    users = {s.inputs[i]: s.needed[s.inputs[i]] for s in traced.stages for i in s.keyed}
    header["inputs"] = []
    for slot, tree in enumerate(inputs):
        for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values[slot])):
            entry = {
                "name": names.get(leaf.position) or stateful.graph.inputs[slot].name,
                "dtype": value.dtype.name,
                "shape": [call.axes.get((slot, axis), n) for axis, n in enumerate(value.shape)],
                "is_state": slot >= len(arguments),
            }
            if slot in users:
                entry["fixed_for"] = stateful.options.dialect.name(users[slot].node)
            if entry["is_state"] or "fixed_for" in entry:
                entry["blob"] = len(blobs)
                blobs.append(container.to_blob(value))
            header["inputs"].append(entry)
    container.write(path, header, blobs)


def _refuse_fallbacks(stateful: StatefulGraph) -> None:
    if nodes := stateful.findings.fallbacks:
        places = "\n".join(describe(stateful.options.dialect, node) for node in nodes[:5])
        raise ExportError(
            f"a file cannot hold Python callbacks: register a lowering for the Op\n{places}"
        )


class _Flat:
    """A graph as JAX functions of flat arrays, for arguments like `values`."""

    def __init__(
        self, stateful: StatefulGraph, values: list[Value], axes: Axes, limits: Limits
    ) -> None:
        self.stateful, self.values, self.opened = stateful, values, {slot for slot, _ in axes}
        self.layouts = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), values)
        bounds = [f"{name} >= {low}" for name, (low, _) in limits.items() if low > 1]
        bounds += [f"{name} <= {high}" for name, (_, high) in limits.items() if high]
        self.scope = jax.export.SymbolicScope(bounds)
        self.sizes = {name: jax.export.symbolic_shape(name, scope=self.scope)[0] for name in limits}
        for (slot, axis), name in axes.items():
            variable, layout = stateful.graph.inputs[slot], self.layouts[slot]
            if (declared := variable.type.shape[axis]) is not None:
                reason = f"axis {axis} of {variable} is declared to have length {declared}"
                raise refusal([name], reason)
            shape = *layout.shape[:axis], self.sizes[name], *layout.shape[axis + 1 :]
            self.layouts[slot] = layout.update(shape=shape)

    def trace(self) -> _Traced:
        program = self.stateful.linked.program
        if not self.opened:
            return with_revisions(program, self._attempt)[1]
        with_revisions(program, _Flat(self.stateful, self.values, {}, {})._attempt)
        try:
            return with_revisions(program, self._attempt)[1]
        except Exception as error:  # The example's own size has just worked.
            reason = "\n".join([str(error), *getattr(error, "__notes__", ())])
            cause = "a size does not follow from it by a formula" * isinstance(error, NeedsValue)
            raise refusal(list(self.sizes), cause + reason) from error

    def _attempt(self, program: Program) -> _Traced:
        small = [is_small(x) and i not in self.opened for i, x in enumerate(self.values)]
        stages, checks = plan(program, small), self.stateful.options.checks
        for stage in stages:
            for slot in {stage.inputs[i] for i in stage.keyed} & self.opened:
                raise ExportError(
                    f"the value of {program.inputs[slot]} is needed at compile time\n"
                    + describe(program.dialect, stage.needed[slot].node)
                )
        if len(stages) == 1 and not stages[0].eager:
            with observing(Formulas() if self.opened else None):
                return self._whole(stages[0], checks)
        staged = Staged(stages, self.values, checks)
        tree, programs = staged.tree(self.layouts, self.scope, self.sizes)
        return _Traced(programs, stages, staged.structure, {"stages": tree})

    def _whole(self, stage: Stage, checks: bool) -> _Traced:
        structure, found = jax.tree.structure(self.values), []
        keyed = [Frozen(self.values[slot]) for slot in stage.keyed]

        @jax.jit
        def linked(*leaves: jax.Array) -> list[jax.Array]:
            results, info = trace_stage(stage, keyed, checks, jax.tree.unflatten(structure, leaves))
            found.append(info)
            return with_split_status(results) if info.has_status else results

        programs = Programs()
        programs.add(linked, jax.tree.leaves(self.layouts))
        info = found[-1]
        table = list(map(stored_check, info.table)) if info.has_status else []
        return _Traced(programs, [stage], info.structure, {"checks": table})


def _serialized(exported: Any) -> tuple[bytes, str | None]:
    """Return a program's bytes, and why they hold no gradient if they do not."""
    plain = exported.serialize()  # This says so if flatbuffers is not installed.
    try:
        return exported.serialize(vjp_order=1), None
    except (NotImplementedError, TypeError, ValueError) as error:
        return plain, str(error).partition("\n")[0]


def _state_names(stateful: StatefulGraph, state: list[Any]) -> dict[int, str]:
    """Name each array of the state. One that is part of a list or a sparse matrix says which."""
    return {
        leaf.position: name + jax.tree_util.keystr(path)
        for name, tree in zip(stateful.cells, state)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _updates(
    stateful: StatefulGraph, state: list[Any], results: list[Any]
) -> list[tuple[int, int]]:
    """Pair the position of each input that a call replaces with that of its new value."""
    before, pairs = dict(zip(stateful.cells, state)), list[tuple[int, int]]()
    for name, after in zip(stateful.writes, results):
        if len({jax.tree.structure(before[name]), jax.tree.structure(after)}) > 1:
            raise ExportError(f"a call changes the structure of the state's {name!r}")
        leaves = zip(jax.tree.leaves(before[name]), jax.tree.leaves(after))
        pairs.extend((old.position, new.position) for old, new in leaves)
    return pairs
