"""Other forms of the functions that would fix a symbolic length, though they have no need to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from jaxlinker.torch.capture.modes import Mode

_WITH_INDICES: dict[Any, Callable[..., Any]] = {
    F.max_pool1d: F.max_pool1d_with_indices,
    torch.max_pool1d: torch.max_pool1d_with_indices,
}


class SymbolicPoolingMode(Mode):
    """The CPU's kernel for pooling without indices reads its lengths as numbers."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _WITH_INDICES and args and torch.SymInt in map(type, args[0].shape):
            return _WITH_INDICES[function](*args, **kwargs)[0]
        return function(*args, **kwargs)
