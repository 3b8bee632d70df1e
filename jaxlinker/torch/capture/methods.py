"""Functions and methods as modules, since ``torch.export`` takes nothing else."""

from __future__ import annotations

import torch

from jaxlinker.pickles import Portable
from jaxlinker.torch.capture.modes import Func


class _Wrapper(Portable, torch.nn.Module):
    pickled_as = "module of a function"

    def __init__(self, function: Func) -> None:
        super().__init__()
        self.function = function

    def __deepcopy__(self, memo: object) -> _Wrapper:
        return _Wrapper(self.function)  # A bound method must stay bound to the user's object.

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)


def as_module(function: Func) -> torch.nn.Module:
    """Return a module whose forward pass is `function`."""
    return function if isinstance(function, torch.nn.Module) else _Wrapper(function)
