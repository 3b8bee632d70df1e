"""Side effects of a forward pass on Python objects, which a compiled call would not repeat.

If a pass changes any, a second pass is traced after it. A cache that is filled once, or a value
that is never read, is harmless. Anything else that one call leaves for the next is refused.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial

import torch

from jaxlinker.errors import warn
from jaxlinker.torch import upstream
from jaxlinker.torch.capture import generators
from jaxlinker.torch.capture.marks import Notes
from jaxlinker.torch.capture.modes import Args, Func, Kwargs, Mode, Tree, map_tensors, tensors_of
from jaxlinker.torch.capture.seeds import is_random
from jaxlinker.torch.capture.snapshot import Snapshot

_BACKEND = 'use torch.compile(module, backend="jaxlinker"), which runs the Python code in each call'
# These read only the shape or dtype: of their first argument, or of all the others.
_LIKE_FIRST = ("new_", "zeros_like", "ones_like", "empty_like", "full_like")
_LIKE_OTHERS = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class HarmlessSideEffects(Exception):
    """Aborts an export that has traced two passes, so that it is repeated with one."""


class _DataFlow(Mode):
    """Records the tensors whose values are read, and those that differ from call to call."""

    def __init__(self, arguments: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.varying = {id(x): x for x in arguments}
        self.read: set[int] = set()

    def call(self, function: Func, args: Args, kwargs: Kwargs) -> object:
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


def run_and_undo(
    module: torch.nn.Module,
    run: Callable[[Tree], object],
    given: Tree,
    notes: Notes,
    not_in_state: Collection[str],
) -> object:
    """Return ``run(given)``, a forward pass of `module`, and undo its side effects in Python."""
    before = Snapshot(module)
    flow = _DataFlow(tensors_of(given))
    buffers = [
        (held, name, x)
        for path, inner in module.named_modules()
        for held in [upstream.parts_of(inner)[2]]
        for name, x in held.items()
        if x is not None and f"{path}.{name}".lstrip(".") not in not_in_state
    ]
    run = partial(_with_buffers_written, buffers, run)
    notes.asks_for_types = before.asks_for_types
    with generators.preserved() as start:
        try:
            with flow:
                results = run(given)
            if not notes.changes_python:
                _refuse_changes(module, run, given, before, flow, start, notes)
        finally:
            with upstream.untraced():
                before.restore()
    return results


def _with_buffers_written(
    before: list[tuple[upstream.Tensors, str, torch.Tensor]], run: Func, given: object
) -> object:
    """Run a pass, and turn each assignment to a buffer into a ``copy_``, if the tensor fits."""
    with upstream.without_buffer_hooks():
        results = run(given)
    assigned = [
        (held, name, old, new.clone())
        for held, name, old in before
        if (new := held.get(name)) is not old and new is not None
        if (new.dtype, new.shape) == (old.dtype, old.shape)
    ]
    if assigned:  # A result may be the old buffer.
        results = map_tensors(torch.clone, results)
    for held, name, old, new in assigned:
        held[name] = old.copy_(new)
    return results


def _refuse_changes(
    module: torch.nn.Module,
    run: Callable[[Tree], object],
    given: Tree,
    before: Snapshot,
    flow: _DataFlow,
    start: dict[str, bytes],
    notes: Notes,
) -> None:
    """Return if the pass changed nothing. Otherwise raise an error, or `HarmlessSideEffects`."""
    with upstream.untraced():
        drawn, is_unchanged = generators.changed(start), before.is_current()
    if is_unchanged and not drawn:
        return
    first, between = Snapshot(module), generators.states()
    generators.advance(drawn)  # They return to `between` only if the pass seeds them.
    with flow:
        # New objects, to tell the arguments from those that the first pass has stored.
        aliases = {id(x): torch.ops.aten.alias(x) for x in tensors_of(given)}
        given = map_tensors(lambda x: aliases[id(x)], given)
        flow.read.clear()
        flow.read.update(map(id, tensors_of(run(given))))
    if names := list(generators.changed(between)):
        raise NotImplementedError(
            f"The module draws from {' and '.join(names)}, and a compiled call would repeat the "
            f"same random draws for ever. Draw with PyTorch, pass the draws in, or {_BACKEND}. "
            "If only its first call draws, make that call before you compile it."
        )
    second = Snapshot(module)
    again = second.changes(first)
    # Tensors that the first pass stored and the second one read.
    carried = [
        path
        for path, found in first.changes(before).items()
        if isinstance(found.value, torch.Tensor) and id(found.value) in flow.read
        if id(found.value) in flow.varying or path in again
    ]
    changing = {path: found for path, found in again.items() if found.is_data}
    logs = {path for path, found in changing.items() if second.is_write_only(found.name)}
    carried += [path for path in changing if path not in logs]
    if carried:
        raise NotImplementedError(
            f"The module changes {_listed(carried)} in each call, but only buffers last from one "
            "compiled call to the next, and Python's random draws would repeat. Register a buffer "
            f"of the final shape and dtype, or {_BACKEND}."
        )
    # Tensors that go into a container, as when a hook collects a layer's output.
    collected = {path for path, x in again.items() if "[" in path and torch.is_tensor(x.value)}
    if logs or collected:
        warn(
            f"The module fills in {_listed(logs | collected)}, but a compiled call runs no Python "
            f"code: return the value, or {_BACKEND}"
        )
    notes.changes_python = True
    notes.reseeds = drawn
    notes.scratch = set(again)
    raise HarmlessSideEffects


def _listed(paths: Iterable[str]) -> str:
    containers = {path.rsplit("[", 1)[0] if path.endswith("]") else path for path in paths}
    return ", ".join(sorted(containers)[:5])
