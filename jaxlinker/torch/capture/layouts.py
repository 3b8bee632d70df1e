"""Whether a forward pass could go otherwise for arguments that lie otherwise in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jaxlinker.torch import upstream
from jaxlinker.torch.capture.modes import Mode, base_name

_ASKING = ("stride", "is_contiguous", "storage_offset", "dim_order", "data_ptr", "is_set_to")
_ADDRESSING = ("as_strided", "resize")
# The layout decides whether these give a view or a copy.
_VIEW_OR_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")


class LayoutsMode(Mode):
    """A layout shows if the code asks for it, or writes to what may or may not be a view."""

    def __init__(self) -> None:
        super().__init__()
        self._is_read = False
        self._writes: list[tuple[torch.Tensor, int]] = []

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        name = base_name(function)
        self._is_read |= name in _ASKING or name.startswith(_ADDRESSING)
        if name in _VIEW_OR_COPY or (name == "to" and "memory_format" in kwargs):
            pair = [x for x in (*args[:1], result) if isinstance(x, torch.Tensor)]
            self._writes += [(x, upstream.writes_to(x)) for x in pair if not x.is_inference()]
        return result

    def matter(self) -> bool:
        """Whether a layout has shown so far."""
        return self._is_read or any(upstream.writes_to(x) != n for x, n in self._writes)
