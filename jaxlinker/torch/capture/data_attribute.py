"""``.data`` and ``.requires_grad``, which change a tensor where export does not look."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.modes import Mode, with_tensors

_DATA: Any = torch.Tensor.data
_REQUIRES_GRAD: Any = torch.Tensor.requires_grad


class _Shared:
    """Two tensors that have one memory in eager PyTorch, and one each in the export."""

    def __init__(self, *pair: torch.Tensor) -> None:
        self._pair = pair
        self._seen = list(map(upstream.writes_to, pair))

    def catch_up(self) -> None:
        """Repeat on one tensor what has been written to the other."""
        for source, target, seen in zip(self._pair, reversed(self._pair), self._seen):
            if upstream.writes_to(source) != seen:
                target.detach().copy_(source.detach())
                self._seen = list(map(upstream.writes_to, self._pair))
                return


class RebindingMode(Mode):
    """Lets a new tensor stand for one that is changed, from then on."""

    def __init__(self) -> None:
        super().__init__()
        # By identity, each with the tensor itself, whose id must not be used again.
        self._current: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._assigned: set[int] = set()
        self._shared: list[_Shared] = []
        self._told_no_grad: dict[int, torch.Tensor] = {}

    def rebind(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Give `new` to whatever is called with `old`."""
        self._current[id(old)] = old, new

    def _now(self, x: torch.Tensor) -> torch.Tensor:
        while id(x) in self._current:
            x = self._current[id(x)][1]
        return x

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if self._current:
            args, kwargs = with_tensors(self._now, (args, kwargs))
        if function == _DATA.__get__:
            return args[0].detach()
        if function == _DATA.__set__:
            self._assigned.add(id(first))
            self.rebind(args[0], _in_place_of(*args))
            self._shared.append(_Shared(self._now(args[0]), args[1]))
            return None
        if function is torch.Tensor.detach and id(args[0]) in self._told_no_grad:
            # The code may have kept the gradient, had it been told that one is wanted.
            return marks.undecided(args[0]).detach()
        is_switch = function in (torch.Tensor.requires_grad_, _REQUIRES_GRAD.__set__)
        if is_switch and not (args[0].requires_grad or upstream.is_transformed()):
            # Autograd knows nothing of what was computed from the tensor until now.
            self.rebind(args[0], torch.ops.aten.alias(args[0]))
            args = self._now(args[0]), *args[1:]
        result = function(*args, **kwargs)
        if result is False and function == _REQUIRES_GRAD.__get__ and args[0].is_floating_point():
            self._told_no_grad[id(args[0])] = args[0]
        for shared in self._shared:
            shared.catch_up()
        return result

    def finish(self, results: Any, lasting: Iterable[torch.Tensor]) -> Any:
        """Return the results as they are now, and write back to the tensors that last."""
        if not self._current:
            return results
        results = with_tensors(lambda x: self._now(x).clone(), results)
        lasting = set(map(id, lasting))
        changed = [
            (old, self._now(old))
            for key, (old, _) in self._current.items()
            if key in self._assigned and (key in lasting or not upstream.is_fake(old))
        ]
        for old, new in changed:
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise NotImplementedError(
                    "an assignment to .data changes the shape or dtype of a weight or an argument, "
                    'which are fixed: use torch.compile(module, backend="jaxlinker")'
                )
            old.detach().copy_(new.detach())
        return results


def _in_place_of(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if not (old.is_floating_point() or old.is_complex()) or old.shape != new.shape:
        return new.detach().clone()
    with torch.enable_grad():  # The tensor keeps its gradient, also through a no_grad region.
        return marks.rewritten(new.detach(), old)
