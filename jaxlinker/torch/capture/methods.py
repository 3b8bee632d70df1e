"""Functions and methods as modules, since ``torch.export`` takes nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from types import MethodType
from typing import Any, cast

import torch

from jaxlinker.pickles import Portable
from jaxlinker.torch import upstream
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


class _Method(Portable, torch.nn.Module):
    """A module, with one of its methods for a forward pass.

    It shares the module's children, parameters and buffers, so they keep their names. Among its
    `named_modules` the module itself is the root, so that is what is copied and tracked.
    """

    pickled_as = "module of a method"

    def __init__(self, method: MethodType) -> None:
        super().__init__()
        self._method = method
        upstream.share_parts(self, self._owner)

    @property
    def _owner(self) -> torch.nn.Module:
        return cast(torch.nn.Module, self._method.__self__)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._method,)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        return self._owner.named_modules(*args, **kwargs)

    def forward(self, *args: object, **kwargs: object) -> object:
        return self._method(*args, **kwargs)


def as_module(function: Func) -> torch.nn.Module:
    """Return a module whose forward pass is `function`."""
    if isinstance(function, MethodType) and isinstance(function.__self__, torch.nn.Module):
        return _Method(function)
    return function if isinstance(function, torch.nn.Module) else _Wrapper(function)
