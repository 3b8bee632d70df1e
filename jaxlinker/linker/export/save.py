"""Writing a function's program, checks and state to a file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
from jax.errors import InconclusiveDimensionOperation
from jax.tree_util import PyTreeDef

from jaxlinker.errors import ExportError
from jaxlinker.linker.compile.signature import Frozen
from jaxlinker.linker.compile.stage import OutputInfo, trace_stage
from jaxlinker.linker.export import container, trees
from jaxlinker.linker.export.axes import Axes, Gap, GivenArguments, Limits, refusal, with_names
from jaxlinker.linker.export.programs import Programs, stored_checks
from jaxlinker.linker.export.staged import StageTree
from jaxlinker.linker.export.trees import Leaf, numbered
from jaxlinker.linker.pad.buckets import PREFIX
from jaxlinker.linker.plan.describe import describe
from jaxlinker.linker.plan.program import Program
from jaxlinker.linker.plan.revise import with_revisions
from jaxlinker.linker.plan.stages import Stage, is_small, plan
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.linker.trace.formulas import Formulas
from jaxlinker.linker.trace.observe import observing
from jaxlinker.lowering.scope import NeedsValue
from jaxlinker.lowering.values import Value


class Variant(NamedTuple):
    """A graph for open lengths within `limits`, and flat `arguments` that have such lengths.

    `results` gives its flat outputs their structure.
    """

    stateful: StatefulGraph
    arguments: list[Value]
    results: Callable[[list[Value]], object]
    limits: Limits


class Opened(NamedTuple):
    """The graphs that between them serve the lengths of a function's open axes, except `gaps`."""

    variants: Sequence[Variant]
    gaps: Sequence[Gap] = ()


class _Traced(NamedTuple):
    """A function's programs, its stages, its outputs' structure, and its entries of the header."""

    programs: Programs
    stages: list[Stage]
    structure: PyTreeDef
    header: dict[str, object]


def save(
    opened: Opened,
    state: Mapping[str, Value],
    given: GivenArguments,
    axes: Axes,
    path: Path,
    platforms: str | Sequence[str] | None,
) -> None:
    """Do the work of `Function.export`. 64 bits must be on."""
    call = {"args": trees.describe(given[0]), "kwargs": trees.describe(given[1]), "names": given[2]}
    writer = _Writer(state, axes, platforms)
    variants = list(map(writer.add, opened.variants))
    header = {"jax": jax.__version__, **call, "variants": variants, "gaps": opened.gaps}
    container.write(path, header, writer.blobs)


class _Writer:
    """Collects the blobs of a file. Its variants share those of the state."""

    def __init__(
        self, state: Mapping[str, Value], axes: Axes, platforms: str | Sequence[str] | None
    ) -> None:
        self.state, self.axes, self.platforms = state, axes, platforms
        self.blobs: list[container.Blob] = []
        self._of_state: dict[str, int] = {}

    def _blob(self, blob: container.Blob) -> int:
        self.blobs.append(blob)
        return len(self.blobs) - 1

    def add(self, variant: Variant) -> dict[str, object]:
        """Return the part of the header that describes a variant."""
        stateful, count = variant.stateful, len(variant.arguments)
        if nodes := stateful.findings.fallbacks:
            places = "\n".join(describe(stateful.options.dialect, node) for node in nodes[:5])
            raise ExportError(
                f"a file cannot hold Python callbacks: register a lowering for the Op\n{places}"
            )
        values = [*variant.arguments, *(self.state[name] for name in stateful.cells)]
        traced = _ExportTracer(stateful, values, self.axes, variant.limits).trace()
        structure = traced.structure
        results = structure.unflatten(map(Leaf, range(structure.num_leaves)))
        return {
            **self._programs(traced, bool(stateful.options.pad)),
            "results": trees.describe(variant.results(results[: stateful.n_outputs])),
            "n_results": structure.num_leaves,
            "updates": _updates(stateful, numbered(values)[count:], results[stateful.n_outputs :]),
            "limits": variant.limits,
            "inputs": self._inputs(stateful, values, traced.stages),
            **traced.header,
        }

    def _programs(self, traced: _Traced, pad: bool) -> dict[str, object]:
        entries, no_gradient = [], None
        for number, exact in enumerate(traced.programs.export(self.platforms)):
            if len(traced.stages) == 1:
                code, no_gradient = _serialized(exact)
            else:
                code = exact.serialize()
            entry: dict[str, object] = {"exact": self._blob(code)}
            if any(jax.export.is_symbolic_dim(n) for x in exact.in_avals for n in x.shape):
                sizes, padded = traced.programs.padded(number, exact, pad)
                entry |= sizes | ({"padded": self._blob(padded)} if padded else {})
            entries.append(entry)
        return {"programs": entries, "no_gradient": no_gradient, "pinned": traced.programs.pinned}

    def _inputs(
        self, stateful: StatefulGraph, values: list[Value], stages: list[Stage]
    ) -> list[dict[str, object]]:
        inputs, count = numbered(values), len(values) - len(stateful.cells)
        names = _state_names(stateful, inputs[count:])
        users = {slot: stage.needed[slot] for stage in stages for slot in stage.keyed_slots}
        entries = []
        for slot, tree in enumerate(inputs):
            for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values[slot])):
                entry = {
                    "name": names.get(leaf.position) or stateful.graph.inputs[slot].name,
                    "dtype": value.dtype.name,
                    "shape": [self.axes.get((slot, axis), n) for axis, n in enumerate(value.shape)],
                    "is_state": slot >= count,
                }
                if slot in users:
                    entry["fixed_for"] = stateful.options.dialect.name(users[slot].node)
                if slot >= count:
                    if (name := names[leaf.position]) not in self._of_state:
                        self._of_state[name] = self._blob(container.to_blob(value))
                    entry["blob"] = self._of_state[name]
                elif slot in users:
                    entry["blob"] = self._blob(container.to_blob(value))
                entries.append(entry)
        return entries


class _ExportTracer:
    """Traces a graph into JAX functions of flat arrays, for arguments like `values`."""

    def __init__(
        self, stateful: StatefulGraph, values: list[Value], axes: Axes, limits: Limits
    ) -> None:
        self.stateful, self.values, self.names = stateful, values, list(limits)
        limits = {name: (low, high) for name, (low, high) in limits.items() if low != high}
        self.opened = {slot for slot, _ in axes}
        self.layouts = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), values)
        symbols = {name: f"{PREFIX}{i}" for i, name in enumerate(limits)}
        bounds = [f"{symbols[name]} >= {low}" for name, (low, _) in limits.items() if low > 1]
        bounds += [f"{symbols[name]} <= {high}" for name, (_, high) in limits.items() if high]
        self.scope = jax.export.SymbolicScope(bounds)
        self.sizes = {
            name: jax.export.symbolic_shape(symbol, scope=self.scope)[0]
            for name, symbol in symbols.items()
        }
        for (slot, axis), name in axes.items():
            if name not in limits:  # This variant is for one length, which `values` have.
                continue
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
        with_revisions(program, _ExportTracer(self.stateful, self.values, {}, {})._attempt)
        try:
            return with_revisions(program, self._attempt)[1]
        except Exception as error:  # The example's own size has just worked.
            reason = "\n".join([str(error), *getattr(error, "__notes__", ())])
            if isinstance(error, NeedsValue):
                reason = f"a size does not follow from it by a formula{reason}"
            raise refusal(self.names, with_names(reason, self.sizes)) from error

    def _attempt(self, program: Program) -> _Traced:
        small = [is_small(x) and i not in self.opened for i, x in enumerate(self.values)]
        stages = plan(program, small)
        for stage in stages:
            for slot in self.opened.intersection(stage.keyed_slots):
                raise ExportError(
                    f"the value of {program.inputs[slot]} is needed at compile time\n"
                    + describe(program.dialect, stage.needed[slot].node)
                )
        checks = self.stateful.options.checks
        if len(stages) == 1 and not stages[0].eager:
            with observing(Formulas() if self.opened else None):
                return self._whole(stages[0], checks)
        staged = StageTree(stages, self.values, checks)
        tree, programs = staged.tree(self.layouts, self.scope, self.sizes)
        return _Traced(programs, stages, staged.structure, {"stages": tree})

    def _whole(self, stage: Stage, checks: bool) -> _Traced:
        layouts, structure = jax.tree.flatten(self.layouts)
        keyed = [Frozen(self.values[slot]) for slot in stage.keyed]

        def trace(leaves: Sequence[jax.Array]) -> tuple[list[jax.Array], OutputInfo]:
            return trace_stage(stage, keyed, checks, jax.tree.unflatten(structure, leaves))

        programs = Programs()
        _, info = programs.add(trace, layouts)
        return _Traced(programs, [stage], info.structure, {"checks": stored_checks(info)})


def _serialized(exported: jax.export.Exported) -> tuple[bytearray, str | None]:
    """Return a program's bytes, and why they hold no gradient if they do not."""
    plain = exported.serialize()  # This says so if flatbuffers is not installed.
    try:
        return exported.serialize(vjp_order=1), None
    except (NotImplementedError, TypeError, ValueError, InconclusiveDimensionOperation) as error:
        return plain, str(error).partition("\n")[0]


def _state_names(stateful: StatefulGraph, state: Sequence[object]) -> dict[int, str]:
    """Name each array of the state. One that is part of a list or a sparse matrix says which."""
    return {
        leaf.position: name + jax.tree_util.keystr(path)
        for name, tree in zip(stateful.cells, state)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _updates(
    stateful: StatefulGraph, state: Sequence[object], results: Sequence[object]
) -> list[tuple[int, int]]:
    """Pair the position of each input that a call replaces with that of its new value."""
    before, pairs = dict(zip(stateful.cells, state)), list[tuple[int, int]]()
    for name, after in zip(stateful.writes, results):
        if len({jax.tree.structure(before[name]), jax.tree.structure(after)}) > 1:
            raise ExportError(f"a call changes the structure of the state's {name!r}")
        leaves = zip(jax.tree.leaves(before[name]), jax.tree.leaves(after))
        pairs.extend((old.position, new.position) for old, new in leaves)
    return pairs
