"""Writing a function's program, checks and state to a file."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxlinker.dispatch.scope import Check, NeedsValue
from jaxlinker.errors import ExportError
from jaxlinker.linker.export import container, trees
from jaxlinker.linker.export.symbolic import Formulas
from jaxlinker.linker.export.trees import Leaf
from jaxlinker.linker.observe import observing
from jaxlinker.linker.program import Program
from jaxlinker.linker.report import describe, layout
from jaxlinker.linker.revise import is_small, with_revisions
from jaxlinker.linker.routine import Routine
from jaxlinker.linker.signature import Frozen
from jaxlinker.linker.stages import Stage, plan
from jaxlinker.linker.variant import Traced

if TYPE_CHECKING:
    from jaxlinker.linker.function import Function

_PLATFORMS = ("cpu", "cuda")


def save(
    function: Function, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Any
) -> None:
    """Do the work of `Function.export`. 64 bits must be on."""
    routine, arguments, _ = function._bind(args, kwargs)
    _refuse_fallbacks(routine)
    call = function._arguments_as_given(args, kwargs, _numbered(arguments))
    batched, limits = _batched(routine, arguments, call, batch), (1, None)
    if batched:
        routine, limits = function._for_any_batch(args, kwargs, batched)
    state = function.state
    values = [*arguments, *(state[name] for name in routine.cells)]
    flat = _Flat(routine, values, batched)
    exported, traced = flat.export()
    results = traced.structure.unflatten(map(Leaf, range(traced.structure.num_leaves)))
    inputs = _numbered(values)
    names = _state_names(routine, inputs[len(arguments) :])
    header = {
        "jax": jax.__version__,
        "args": trees.describe(call[0]),
        "kwargs": trees.describe(call[1]),
        "names": call[2],
        "results": trees.describe(
            function._results_as_given(args, kwargs, results[: routine.n_outputs])
        ),
        "n_results": traced.structure.num_leaves,
        "updates": _updates(routine, inputs[len(arguments) :], results[routine.n_outputs :]),
        "batch": limits,
        "checks": list(map(_stored_check, traced.table)) if traced.has_status else [],
    }
    program, header["no_gradient"] = _serialized(exported)
    blobs: list[Any] = [program]
    header["inputs"] = []
    for slot, tree in enumerate(inputs):
        for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values[slot])):
            entry = {
                "name": names.get(leaf.position) or routine.graph.inputs[slot].name,
                "dtype": value.dtype.name,
                "shape": [None, *value.shape[1:]] if slot in batched else list(value.shape),
                "is_state": slot >= len(arguments),
            }
            if slot in traced.stage.keyed:
                user = traced.stage.needed[slot].node
                entry["fixed_for"] = routine.lowerer.dialect.name(user)
            if entry["is_state"] or "fixed_for" in entry:
                entry["blob"] = len(blobs)
                blobs.append(container.to_blob(value))
            header["inputs"].append(entry)
    container.write(path, header, blobs)


def _numbered(values: Sequence[Any]) -> list[Any]:
    positions = itertools.count()
    return jax.tree.map(lambda x: Leaf(next(positions), x.dtype.name), list(values))


def _refuse_fallbacks(routine: Routine) -> None:
    if nodes := routine.lowerer.fallbacks:
        places = "\n".join(describe(routine.lowerer.dialect, node) for node in nodes[:5])
        raise ExportError(
            f"a file cannot hold Python callbacks: register a lowering for the Op\n{places}"
        )


def _batched(routine: Routine, arguments: list[Any], call: Any, batch: Any) -> list[int]:
    """Return the positions, among the routine's arguments, of those that have the batch axis."""
    if not batch:
        return []
    args, kwargs, names = call
    slots = {x.position: i for i, x in enumerate(_numbered(arguments)) if isinstance(x, Leaf)}
    if batch is True:
        static = routine.executable.wanted
        found = [i for i in slots.values() if not (i in static and is_small(arguments[i]))]
    else:
        given = {**dict(enumerate(args)), **dict(zip(names, args)), **kwargs}
        chosen = [batch] if isinstance(batch, int | str) else batch
        if unknown := [key for key in chosen if key not in given]:
            raise ExportError(f"symbolic_batch names {unknown}, but the call has {list(given)}")
        leaves = jax.tree.leaves([given[key] for key in chosen])
        found = [slots[x.position] for x in leaves if isinstance(x, Leaf) and x.position in slots]
    found = sorted({i for i in found if arguments[i].ndim})
    if len({len(arguments[i]) for i in found}) != 1:
        shapes = ", ".join(f"{routine.graph.inputs[i]}: {layout(arguments[i])}" for i in found)
        raise ExportError(
            "the arguments with a batch axis must have first axes of one length, got "
            f"{shapes or None}: name them, as in symbolic_batch=[0]"
        )
    return found


class _Flat:
    """A routine as one JAX function of flat arrays, for arguments like `values`."""

    def __init__(self, routine: Routine, values: list[Any], batched: list[int]) -> None:
        self.routine, self.values, self.batched = routine, values, batched
        self.layouts = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), values)
        (size,) = jax.export.symbolic_shape("batch")
        for slot in batched:
            variable, example = routine.graph.inputs[slot], values[slot]
            if (declared := variable.type.shape[0]) is not None:
                raise ExportError(
                    f"the batch size cannot be symbolic: the first axis of {variable} is declared "
                    f"to have length {declared}"
                )
            self.layouts[slot] = jax.ShapeDtypeStruct((size, *example.shape[1:]), example.dtype)

    def export(self) -> tuple[Any, Traced]:
        """Return JAX's export of the function, and what tracing it has found."""
        program = self.routine.executable.staged.program
        if not self.batched:
            return with_revisions(program, self._attempt)[1]
        with_revisions(program, _Flat(self.routine, self.values, [])._trace_only)
        try:
            with observing(Formulas()):
                return with_revisions(program, self._attempt)[1]
        except Exception as error:  # The example's own size has just worked.
            reason = "\n".join([str(error), *getattr(error, "__notes__", ())])
            reason = (
                "a size does not follow from it by a formula" * isinstance(error, NeedsValue)
                + reason
            )
            raise ExportError(f"the batch size cannot be symbolic: {reason}") from error

    def _stage(self, program: Program) -> Stage:
        small = [is_small(x) and i not in self.batched for i, x in enumerate(self.values)]
        stages = plan(program, small)
        if len(stages) > 1 or stages[0].eager:
            later = stages[not stages[0].eager]
            needing = [later.needed[later.inputs[i]] for i in later.keyed]
            raise ExportError(
                "a file holds one compiled stage, but here a shape depends on computed data\n"
                + describe(program.dialect, [*needing, *later.steps][0].node)
            )
        for slot in set(stages[0].keyed) & set(self.batched):
            raise ExportError(
                f"the value of {program.inputs[slot]} is needed at compile time\n"
                + describe(program.dialect, stages[0].needed[slot].node)
            )
        return stages[0]

    def _function(self, program: Program) -> tuple[Any, Traced]:
        stage = self._stage(program)
        keyed = [Frozen(self.values[slot]) for slot in stage.keyed]
        traced = Traced(stage, keyed, self.routine.lowerer.checks)
        structure = jax.tree.structure(self.values)

        def linked(*leaves: jax.Array) -> list[jax.Array]:
            results = traced.linked(*jax.tree.unflatten(structure, leaves))
            if traced.has_status:  # As two words, for callers that have 64 bits off.
                results[-1] = jax.lax.bitcast_convert_type(results[-1], np.uint32)
            return results

        return jax.jit(linked), traced

    def _trace_only(self, program: Program) -> None:
        self._function(program)[0].trace(*jax.tree.leaves(self.layouts))

    def _attempt(self, program: Program) -> tuple[Any, Traced]:
        function, traced = self._function(program)
        platforms = list(dict.fromkeys([*_PLATFORMS, jax.export.default_export_platform()]))
        layouts = jax.tree.leaves(self.layouts)
        function.trace(*layouts)
        try:
            return jax.export.export(function, platforms=platforms)(*layouts), traced
        except (NotImplementedError, ValueError) as error:
            raise ExportError(f"JAX cannot store this program: {error}") from error


def _serialized(exported: Any) -> tuple[bytes, str | None]:
    """Return a program's bytes, and why they hold no gradient if they do not."""
    plain = exported.serialize()  # This says so if flatbuffers is not installed.
    try:
        return exported.serialize(vjp_order=1), None
    except (NotImplementedError, TypeError, ValueError) as error:
        return plain, str(error).partition("\n")[0]


def _state_names(routine: Routine, state: list[Any]) -> dict[int, str]:
    """Name each array of the state. One that is part of a list or a sparse matrix says which."""
    return {
        leaf.position: name + jax.tree_util.keystr(path)
        for name, tree in zip(routine.cells, state)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _updates(routine: Routine, state: list[Any], results: list[Any]) -> list[tuple[int, int]]:
    """Pair the position of each input that a call replaces with that of its new value."""
    before, pairs = dict(zip(routine.cells, state)), list[tuple[int, int]]()
    for name, after in zip(routine.writes, results):
        if len({jax.tree.structure(before[name]), jax.tree.structure(after)}) > 1:
            raise ExportError(f"a call changes the structure of the state's {name!r}")
        leaves = zip(jax.tree.leaves(before[name]), jax.tree.leaves(after))
        pairs.extend((old.position, new.position) for old, new in leaves)
    return pairs


def _stored_check(check: Check) -> dict[str, Any]:
    """Return a check whose error is of the nearest builtin class."""
    sample = check.error(check.message)
    kind = next(c for c in type(sample).__mro__ if getattr(builtins, c.__name__, None) is c)
    text = sample.args[0] if len(sample.args) == 1 else sample
    return {
        "error": kind.__name__,
        "message": str(text) if kind is type(sample) else f"{type(sample).__name__}: {text}",
        "shows_value": check.shows_value,
        "where": check.where,
    }
