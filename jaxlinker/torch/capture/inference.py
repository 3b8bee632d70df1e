"""Tensors that were made under ``torch.inference_mode``, which export cannot trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jaxlinker.torch import upstream
from jaxlinker.torch.capture.modes import Mode, tensors_of, with_tensors


def ordinary(x: torch.Tensor) -> torch.Tensor:
    """Return a tensor that autograd can track, with the memory of `x`."""
    with upstream.untraced(), torch.inference_mode(False):
        blank = torch.empty(0, dtype=x.dtype, device=x.device)
        return blank.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


class InferenceTensorsMode(Mode):
    """Lets an ordinary tensor stand for each of those that the code closes over."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if any(map(_is_untraceable, tensors_of((args, kwargs)))):
            args, kwargs = with_tensors(self._twin, (args, kwargs))
        return function(*args, **kwargs)

    def _twin(self, x: torch.Tensor) -> torch.Tensor:
        if _is_untraceable(x) and id(x) not in self._twins:
            self._twins[id(x)] = x, ordinary(x)
        return self._twins.get(id(x), (x, x))[1]


def _is_untraceable(x: torch.Tensor) -> bool:
    return not upstream.is_fake(x) and x.is_inference()
