"""Lengths that depend on data, which export takes for 2 or more.

A length of 1 broadcasts and is squeezed, so a call that meets one needs a program of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.modes import Mode, with_tensors


class LengthsMode(Mode):
    """Marks each such length where it first appears. `known` fixes some, by their numbers."""

    def __init__(self, known: Mapping[int, int]) -> None:
        super().__init__()
        self._known = known
        self._numbers: dict[Any, int] = {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return self._seen(result)
        if isinstance(result, tuple | list) and result and isinstance(result[0], torch.Tensor):
            return with_tensors(self._seen, result)
        return result

    def _seen(self, x: torch.Tensor) -> torch.Tensor:
        for dim, length in enumerate(() if x.is_nested else x.shape):
            if isinstance(length, torch.SymInt) and has_free_unbacked_symbols(length):
                if (expression := length.node.expr) not in self._numbers:
                    self._numbers[expression] = len(self._numbers)
                    marks.measured(x, dim)
                if (known := self._known.get(self._numbers[expression])) is not None:
                    x = x.narrow(dim, 0, known)
        return x
