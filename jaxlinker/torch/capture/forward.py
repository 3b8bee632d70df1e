"""A forward pass under export, watched for all that export would lose."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx.traceback import preserve_node_meta

from jaxlinker.errors import with_context
from jaxlinker.torch import upstream
from jaxlinker.torch.capture import caches
from jaxlinker.torch.capture.backward import Autograd, hooks_of
from jaxlinker.torch.capture.data import Rebinding
from jaxlinker.torch.capture.lengths import Lengths
from jaxlinker.torch.capture.marks import NOTES, Notes
from jaxlinker.torch.capture.modes import tensors_of
from jaxlinker.torch.capture.seeds import Seeds
from jaxlinker.torch.capture.symbolic import KeepSymbols
from jaxlinker.torch.capture.validation import Validation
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
    module: torch.nn.Module, export: Callable[[], Any], lengths: Mapping[int, int]
) -> torch.export.ExportedProgram:
    """Return ``export()``, a program of `module`, with marks in its graph and with its `Notes`."""

    def attempt(generators: list[torch.Generator]) -> tuple[Any, list[torch.Generator]]:
        notes = Notes(hooks_of(module))
        seeds = Seeds(notes, generators)
        run = partial(_run, module, Lengths(lengths), seeds, Autograd(notes))
        try:
            with seeds.watching(), upstream.around_call(module, run), preserve_node_meta():
                program = export()
        except upstream.DATA_DEPENDENT as error:
            raise with_context(error, f"\n{_BRANCHES}") from None
        except Exception as error:
            error.add_note(_UNTRACEABLE)
            raise
        program.graph_module.meta[NOTES] = notes
        return program, seeds.met

    program, generators = attempt([])
    return attempt(generators)[0] if generators else program


def _run(
    module: torch.nn.Module,
    lengths: Lengths,
    seeds: Seeds,
    autograd: Autograd,
    forward: Callable[..., Any],
    given: Any,
) -> Any:
    args, kwargs = caches.release(given)
    rebinding = Rebinding()
    with KeepSymbols(), Validation(), lengths, seeds, autograd.active(rebinding), rebinding:
        results = caches.hold(forward(*args, **kwargs))
    before, after, returned = (
        set(map(id, tensors_of(x))) for x in (given, caches.hold((args, kwargs)), results)
    )
    passed = filter(caches.is_cache, pytree.tree_leaves((args, kwargs), caches.is_cache))
    if after - before - returned and (cache := next(passed, None)) is not None:
        message = f"The module changes the {type(cache).__name__} that it is given, but a call "
        warnings.warn(f"{message}never does: return the cache to get it", stacklevel=2)
    return rebinding.finish(results, [*module.parameters(), *module.buffers(), *tensors_of(given)])
