"""A forward pass under export, watched for all that export would lose."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx.traceback import preserve_node_meta

from jaxlinker.errors import with_context
from jaxlinker.torch import upstream
from jaxlinker.torch.capture import caches
from jaxlinker.torch.capture.backward import AutogradMode, hooks_of
from jaxlinker.torch.capture.data_attribute import RebindingMode
from jaxlinker.torch.capture.inference import InferenceTensorsMode
from jaxlinker.torch.capture.layouts import LayoutsMode
from jaxlinker.torch.capture.lengths import LengthsMode
from jaxlinker.torch.capture.marks import NOTES, Notes
from jaxlinker.torch.capture.modes import tensors_of
from jaxlinker.torch.capture.seeds import SeedsMode
from jaxlinker.torch.capture.side_effects import HarmlessSideEffects, one_pass
from jaxlinker.torch.capture.symbolic import SymbolicPoolingMode
from jaxlinker.torch.capture.validation import ValidationMode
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


def watched_export(
    module: torch.nn.Module,
    export: Callable[[], Any],
    lengths: Mapping[int, int],
    repeats: Sequence[tuple[int, int]] = (),
    unkept: Collection[str] = (),
) -> torch.export.ExportedProgram:
    """Return ``export()``, a program of `module`, with marks in its graph and with its `Notes`.

    Of each pair of positions in `repeats`, the first leaf of the arguments is the second.
    The buffers that `unkept` names are no part of the state.
    """

    def attempt(
        known: Notes, generators: list[torch.Generator]
    ) -> tuple[Any, Notes, list[torch.Generator]]:
        notes = replace(known, dropped=hooks_of(module), rules=[])
        seeds = SeedsMode(notes, generators)
        watchers = LengthsMode(lengths), seeds, AutogradMode(notes)

        def run(forward: Callable[..., Any], given: Any) -> Any:
            given = _with_repeats(given, repeats)
            once = partial(_run, module, notes, *watchers, forward)
            return one_pass(module, once, given, notes, unkept)

        try:
            with seeds.watching(), upstream.around_call(module, run), preserve_node_meta():
                program = export()
        except HarmlessSideEffects:
            return attempt(notes, seeds.met)
        except upstream.DATA_DEPENDENT as error:
            raise with_context(error, f"\n{_BRANCHES}") from None
        except Exception as error:
            error.add_note(_UNTRACEABLE)
            raise
        program.graph_module.meta[NOTES] = notes
        return program, notes, seeds.met

    program, notes, generators = attempt(Notes(), [])
    return attempt(notes, generators)[0] if generators else program


def _with_repeats(given: Any, repeats: Sequence[tuple[int, int]]) -> Any:
    leaves, spec = pytree.tree_flatten(given)
    for position, first in repeats:
        leaves[position] = leaves[first]
    return spec.unflatten(leaves) if repeats else given


def _is_among(tree: Any, part: Any) -> bool:
    return any(x is part for x in pytree.tree_leaves(tree, lambda x: x is part))


def _run(
    module: torch.nn.Module,
    notes: Notes,
    lengths: LengthsMode,
    seeds: SeedsMode,
    autograd: AutogradMode,
    forward: Callable[..., Any],
    given: Any,
) -> Any:
    args, kwargs = caches.release(given)
    rebinding, layouts = RebindingMode(), LayoutsMode()
    tensors = tensors_of(given)
    before = set(map(id, tensors))
    containers = [x for x in (*args, *kwargs.values()) if isinstance(x, list | dict)]
    with (
        SymbolicPoolingMode(),
        ValidationMode(),
        lengths,
        seeds,
        autograd.active(rebinding),
        rebinding,
    ):
        with layouts, InferenceTensorsMode():
            results = caches.hold(outputs := forward(*args, **kwargs))
    notes.reads_layout |= layouts.matter()
    after, returned = (set(map(id, tensors_of(x))) for x in (caches.hold((args, kwargs)), results))
    passed = filter(caches.is_cache, pytree.tree_leaves((args, kwargs), caches.is_cache))
    if after - before - returned and (cache := next(passed, None)) is not None:
        raise caches.not_returned(type(cache).__name__)
    for x in containers:
        if not before.issuperset(map(id, tensors_of(x))) and not _is_among(outputs, x):
            raise NotImplementedError(
                f"The module puts a tensor into a {type(x).__name__} that it is given, which a "
                "compiled call leaves as it is. Return that argument too, change a copy of it, or "
                'use torch.compile(module, backend="jaxlinker").'
            )
    return rebinding.finish(results, [*module.parameters(), *module.buffers(), *tensors])
