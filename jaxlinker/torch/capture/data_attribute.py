"""``.data`` and ``.requires_grad``, through which a tensor changes without export noticing."""

from collections.abc import Iterable
from inspect import getattr_static
from typing import Any

import torch

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.modes import Func, Kwargs, Mode, Tree, map_tensors

# The descriptors, whose ``__get__`` and ``__set__`` reach a mode as functions.
_DATA = getattr_static(torch.Tensor, "data")
_REQUIRES_GRAD = getattr_static(torch.Tensor, "requires_grad")


class _Shared:
    """Two tensors that share memory in eager mode, after ``a.data = b``, but not in the export."""

    def __init__(self, *pair: torch.Tensor) -> None:
        self._pair = pair
        self._versions = list(map(upstream.writes_to, pair))

    def synchronize(self) -> None:
        """Repeat on one tensor what has been written to the other."""
        for source, target, version in zip(self._pair, reversed(self._pair), self._versions):
            if upstream.writes_to(source) != version:
                target.detach().copy_(source.detach())
                self._versions = list(map(upstream.writes_to, self._pair))
                return


class RebindingMode(Mode):
    """Emulates such a change: a new tensor replaces the old one in all later calls."""

    def __init__(self) -> None:
        super().__init__()
        # The old and the new tensor, by the id of the old one, which must therefore stay alive.
        self._current: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._assigned: set[int] = set()
        self._shared: list[_Shared] = []
        self._seen_without_grad: dict[int, torch.Tensor] = {}

    def rebind(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Replace `old` by `new` in all later calls."""
        self._current[id(old)] = old, new

    def _latest(self, x: torch.Tensor) -> torch.Tensor:
        while id(x) in self._current:
            x = self._current[id(x)][1]
        return x

    def call(self, function: Func, args: tuple[Any, ...], kwargs: Kwargs) -> object:
        first = args[0] if args else None
        if self._current:
            args, kwargs = map_tensors(self._latest, (args, kwargs))
        if function == _DATA.__get__:
            return args[0].detach()
        if function == _DATA.__set__:
            self._assigned.add(id(first))
            self.rebind(args[0], _after_assignment(*args))
            self._shared.append(_Shared(self._latest(args[0]), args[1]))
            return None
        if function is torch.Tensor.detach and id(args[0]) in self._seen_without_grad:
            # The code might not have detached it if ``requires_grad`` had been True.
            return marks.undecided(args[0]).detach()
        is_switch = function in (torch.Tensor.requires_grad_, _REQUIRES_GRAD.__set__)
        if is_switch and not (args[0].requires_grad or upstream.is_transformed()):
            # Autograd knows nothing of what was computed from the tensor until now.
            self.rebind(args[0], torch.ops.aten.alias(args[0]))
            args = self._latest(args[0]), *args[1:]
        result = function(*args, **kwargs)
        if result is False and function == _REQUIRES_GRAD.__get__ and args[0].is_floating_point():
            self._seen_without_grad[id(args[0])] = args[0]
        for shared in self._shared:
            shared.synchronize()
        return result

    def finish(self, results: Tree, persistent: Iterable[torch.Tensor]) -> Tree:
        """Return the latest tensors for the results, and copy new data into the persistent ones."""
        if not self._current:
            return results
        results = map_tensors(lambda x: self._latest(x).clone(), results)
        ids = set(map(id, persistent))
        changed = [
            (old, self._latest(old))
            for key, (old, _) in self._current.items()
            if key in self._assigned and (key in ids or not upstream.is_fake(old))
        ]
        for old, new in changed:
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise NotImplementedError(
                    "an assignment to .data changes the shape or dtype of a weight or an argument, "
                    'which are fixed: use torch.compile(module, backend="jaxlinker")'
                )
            old.detach().copy_(new.detach())
        return results


def _after_assignment(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if not (old.is_floating_point() or old.is_complex()) or old.shape != new.shape:
        return new.detach().clone()
    with torch.enable_grad():  # The tensor keeps its gradient, also through a no_grad region.
        return marks.rewritten(new.detach(), old)
