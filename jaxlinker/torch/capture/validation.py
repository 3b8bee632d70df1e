"""The checks of ``torch.distributions``, which branch on data only in order to raise."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.modes import Mode


class ValidationMode(Mode):
    """Takes each such condition for true, and leaves a mark that checks it in a call."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function is torch.Tensor.__bool__ and (message := complaint()) is not None:
            marks.valid(args[0], message)
            return True
        return function(*args, **kwargs)


def complaint() -> str | None:
    """Return what the distribution that is asking would say, if one is."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals["__name__"].startswith(("jaxlinker.", "torch.")):
        if frame.f_globals["__name__"] == torch.distributions.Distribution.__module__:
            what = f"parameter {name}" if (name := frame.f_locals.get("param")) else "value"
            owner = type(frame.f_locals["self"]).__name__
            return f"Expected the {what} of distribution {owner} to satisfy its constraint"
        frame = frame.f_back
    return None
