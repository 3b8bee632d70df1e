"""Running a forward pass under ``torch.export``, with modes that record what export would lose."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Generator
from torch.export import ExportedProgram
from torch.fx.traceback import preserve_node_meta

from jaxlinker.errors import with_context
from jaxlinker.torch import upstream
from jaxlinker.torch.capture import caches, mappings
from jaxlinker.torch.capture.backward import AutogradMode, hooks_of
from jaxlinker.torch.capture.data_attribute import RebindingMode
from jaxlinker.torch.capture.encoder import Caller, skipping_padding
from jaxlinker.torch.capture.layers import LayersMode
from jaxlinker.torch.capture.marks import NOTES, Notes
from jaxlinker.torch.capture.modes import (
    Args,
    Func,
    InferenceTensorsMode,
    Kwargs,
    LayoutsMode,
    LengthsMode,
    SymbolicPoolingMode,
    Tree,
    ValidationMode,
    tensors_of,
)
from jaxlinker.torch.capture.seeds import SeedsMode
from jaxlinker.torch.capture.side_effects import HarmlessSideEffects, run_and_undo
from jaxlinker.torch.upstream import pytree

_BRANCHES = (
    "The module's Python code depends on the values of a tensor, which torch.export cannot follow. "
    'Use torch.compile(module, backend="jaxlinker"), which compiles the parts between such '
    "branches, or write the branch with torch.cond or torch.where."
)
_UNTRACEABLE = (
    "This came up while torch.export traced the module. If the same call runs in eager PyTorch, "
    'use torch.compile(module, backend="jaxlinker"), which leaves to Python what it cannot trace.'
)


def export_with_marks(
    module: torch.nn.Module,
    export: Callable[[], ExportedProgram],
    lengths: Mapping[int, int],
    repeats: Sequence[tuple[int, int]],
    not_in_state: Collection[str],
    caller: Caller,
) -> ExportedProgram:
    """Return ``export()``, a program of `module`, with markers in its graph and with its `Notes`.

    `lengths` is as for `LengthsMode`, and `repeats` comes from `FlatCall.repeats`.
    `not_in_state` names the buffers that ``f.state`` does not hold.
    """

    def attempt(known: Notes, generators: list[Generator]) -> tuple[ExportedProgram, SeedsMode]:
        notes = replace(known, dropped=hooks_of(module), rules=[])
        seeds = SeedsMode(notes, generators)
        modes = LengthsMode(lengths), seeds, AutogradMode(notes)

        def run(forward: Func, given: tuple[Args, Kwargs]) -> object:
            once = partial(_run, module, notes, *modes, forward)
            return run_and_undo(module, once, _with_repeats(given, repeats), notes, not_in_state)

        try:
            with seeds.watching(), skipping_padding(caller, notes):
                with upstream.around_call(module, run), preserve_node_meta():
                    program = export()
        except HarmlessSideEffects:
            return attempt(notes, seeds.generators)
        except upstream.DATA_DEPENDENT as error:
            raise with_context(error, f"\n{_BRANCHES}") from None
        except Exception as error:
            error.add_note(_UNTRACEABLE)
            raise
        program.graph_module.meta[NOTES] = notes
        return program, seeds

    program, seeds = attempt(Notes(), [])
    if seeds.generators:  # See `SeedsMode`.
        program, _ = attempt(program.graph_module.meta[NOTES], seeds.generators)
    return program


def _with_repeats(given: Tree, repeats: Sequence[tuple[int, int]]) -> Tree:
    leaves, spec = pytree.tree_flatten(given)
    for position, first in repeats:
        leaves[position] = leaves[first]
    return spec.unflatten(leaves) if repeats else given


def _is_among(tree: object, part: object) -> bool:
    return any(x is part for x in pytree.tree_leaves(tree, lambda x: x is part))


def _run(
    module: torch.nn.Module,
    notes: Notes,
    lengths: LengthsMode,
    seeds: SeedsMode,
    autograd: AutogradMode,
    forward: Func,
    given: tuple[Args, Kwargs],
) -> object:
    args, kwargs = mappings.unwrap(caches.unwrap(given))
    rebinding, layouts = RebindingMode(), LayoutsMode()
    tensors = tensors_of(given)
    before = set(map(id, tensors))
    containers = [x for x in (*args, *kwargs.values()) if isinstance(x, list | Mapping)]
    with SymbolicPoolingMode(), ValidationMode(), lengths, seeds, autograd.active(rebinding):
        with rebinding, layouts, LayersMode().active(), InferenceTensorsMode():
            outputs = forward(*args, **kwargs)
            results = caches.wrap(outputs)
    notes.reads_layout |= layouts.depends_on_layout()
    after = set(map(id, tensors_of(caches.wrap((args, kwargs)))))
    returned = set(map(id, tensors_of(results)))
    passed = caches.caches_in((args, kwargs))
    if passed and after - before - returned:
        raise caches.not_returned(type(passed[0]).__name__)
    for x in containers:
        held = tensors_of(mappings.wrap(x))
        if not before.issuperset(map(id, held)) and not _is_among(outputs, x):
            raise NotImplementedError(
                f"The module puts a tensor into a {type(x).__name__} that it is given, which a "
                "compiled call leaves as it is. Return that argument too, change a copy of it, or "
                'use torch.compile(module, backend="jaxlinker").'
            )
    return rebinding.finish(results, [*module.parameters(), *module.buffers(), *tensors])
