"""What a forward pass leaves for the next one, other than by writing into a buffer.

A program is one pass, repeated. If a pass changes Python's state, a second one is traced after it:
a cache that is filled once, or a note that is never read, does no harm. Anything else is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch

from jaxlinker.errors import warn
from jaxlinker.torch import upstream
from jaxlinker.torch.capture import generators
from jaxlinker.torch.capture.marks import Notes
from jaxlinker.torch.capture.modes import Mode, tensors_of, with_tensors
from jaxlinker.torch.capture.seeds import is_random
from jaxlinker.torch.capture.snapshot import Snapshot

_BACKEND = 'use torch.compile(module, backend="jaxlinker"), which runs the Python code in each call'
# These read only the type of a tensor: of their first argument, or of all but that.
_LIKE_FIRST = ("new_", "zeros_like", "ones_like", "empty_like", "full_like")
_LIKE_OTHERS = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class HarmlessSideEffects(Exception):
    """Ends an export that has traced two passes, and found that one will do."""


class _Flow(Mode):
    """Notes the tensors whose values are read, and those that differ from call to call."""

    def __init__(self, arguments: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.varying = {id(x): x for x in arguments}
        self.read: set[int] = set()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name.startswith(_LIKE_FIRST):
            args = args[1:]
        operands = list(map(id, tensors_of(args[:1] if name in _LIKE_OTHERS else (args, kwargs))))
        made = tensors_of(args[0] if name == "__setitem__" else result)
        if made or name in ("item", "tolist"):
            self.read.update(operands)
        if is_random(name) or not self.varying.keys().isdisjoint(operands):
            self.varying.update((id(x), x) for x in made)
        return result


def one_pass(
    module: torch.nn.Module,
    run: Callable[[Any], Any],
    given: Any,
    notes: Notes,
    unkept: Collection[str],
) -> Any:
    """Return ``run(given)``, a pass of `module` on a tree of tensors, and undo it in Python."""
    before, flow = Snapshot(module), _Flow(tensors_of(given))
    buffers = [
        (held, name, x)
        for path, inner in module.named_modules()
        for held in [upstream.parts_of(inner)[2]]
        for name, x in held.items()
        if x is not None and f"{path}.{name}".lstrip(".") not in unkept
    ]
    run = partial(_with_buffers_written, buffers, run)
    notes.asks_for_types = before.asks_for_types
    with generators.kept() as start:
        try:
            with flow:
                results = run(given)
            if not notes.changes_python:
                _refuse_changes(module, run, given, before, flow, start, notes)
        finally:
            with upstream.untraced():
                before.restore()
    return results


def _aliased(given: Any) -> Any:
    """Return other objects for the arguments, which tell them from those that a pass has kept."""
    aliases = {id(x): torch.ops.aten.alias(x) for x in tensors_of(given)}
    return with_tensors(lambda x: aliases[id(x)], given)


def _with_buffers_written(
    before: list[tuple[dict[str, Any], str, torch.Tensor]], run: Callable[[Any], Any], given: Any
) -> Any:
    """Turn each assignment to a buffer into a write, if the new tensor fits."""
    with upstream.without_buffer_hooks():
        results = run(given)
    assigned = [
        (held, name, old, new.clone())
        for held, name, old in before
        if (new := held.get(name)) is not old and new is not None
        if (new.dtype, new.shape) == (old.dtype, old.shape)
    ]
    if assigned:  # A result may be the old buffer.
        results = with_tensors(torch.clone, results)
    for held, name, old, new in assigned:
        held[name] = old.copy_(new)
    return results


def _refuse_changes(
    module: torch.nn.Module,
    run: Callable[[Any], Any],
    given: Any,
    before: Snapshot,
    flow: _Flow,
    start: dict[str, bytes],
    notes: Notes,
) -> None:
    """Return if the pass has changed nothing. Otherwise raise, `HarmlessSideEffects` at best."""
    with upstream.untraced():
        drawn, is_unchanged = generators.moved(start), before.holds()
    if is_unchanged and not drawn:
        return
    first, between = Snapshot(module), generators.states()
    generators.advance(drawn)  # Only a seed in the pass brings them back.
    with flow:
        given = _aliased(given)
        flow.read.clear()
        flow.read.update(map(id, tensors_of(run(given))))
    if names := list(generators.moved(between)):
        raise NotImplementedError(
            f"The module draws from {' and '.join(names)}, and a compiled call would repeat the "
            f"same random draws for ever. Draw with PyTorch, pass the draws in, or {_BACKEND}. "
            "If only its first call draws, make that call before you compile it."
        )
    second = Snapshot(module)
    again = second.changes(first)
    kept = [
        path
        for path, found in first.changes(before).items()
        if isinstance(found.value, torch.Tensor) and id(found.value) in flow.read
        if id(found.value) in flow.varying or path in again
    ]
    counted = {path: found for path, found in again.items() if found.is_data}
    logs = {path for path, found in counted.items() if second.is_only_added_to(found.name)}
    if kept := kept + [path for path in counted if path not in logs]:
        raise NotImplementedError(
            f"The module changes {_listed(kept)} in each call, but only buffers last from one "
            "compiled call to the next, and Python's random draws would repeat. Register a buffer "
            f"of the final shape and dtype, or {_BACKEND}."
        )
    # As a hook does with a layer's output.
    collected = {path for path, x in again.items() if "[" in path and torch.is_tensor(x.value)}
    if logs or collected:
        warn(
            f"The module fills in {_listed(logs | collected)}, but a compiled call runs no Python "
            f"code: return the value, or {_BACKEND}"
        )
    notes.changes_python, notes.reseeds, notes.scratch = True, drawn, set(again)
    raise HarmlessSideEffects


def _listed(paths: Iterable[str]) -> str:
    return ", ".join(sorted({path.rsplit("[", path.endswith("]"))[0] for path in paths})[:5])
