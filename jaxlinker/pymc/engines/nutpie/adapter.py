"""nutpie's two C functions (adapter.ll), around one of linker/cfunc or a Python callback.

They reject a position at which the log density or its gradient is not finite, and record the first
fatal one. nutpie panics if its functions report an error, or reject a position that they have
accepted before. So a run that has ended gets a standard normal density, and NaN to store, until it
has been aborted.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from importlib import resources

import numpy as np

from jaxlinker.linker.cfunc import CFunction, SharedFunction, compile_ir
from jaxlinker.pymc.engines.nutpie.callback import PythonCallback

_LOGP = CFUNCTYPE(c_int, c_size_t, c_void_p, c_void_p, c_void_p, c_void_p)
_RUNNING, _STOPPED = range(2)

Function = CFunction | SharedFunction | PythonCallback


@functools.cache
def _native_functions() -> Callable[[str], int]:
    return compile_ir(resources.files(__package__).joinpath("adapter.ll").read_text())


class RunState:
    """What the threads of one run share: whether it goes on, and any fatal position."""

    def __init__(self, size: int) -> None:
        self.word = np.array([_RUNNING], "int64")
        self.fatal_position = np.zeros(size)

    @property
    def is_running(self) -> bool:
        return bool(self.word[0] == _RUNNING)

    @property
    def has_failed(self) -> bool:
        return self.word[0] not in (_RUNNING, _STOPPED)

    def stop(self) -> None:
        if self.is_running:
            self.word[0] = _STOPPED


class StoreNothing:
    """Stands in for the adapter "expand", in a run that stores no variable."""

    user_data = 0

    def __init__(self) -> None:
        self.address = _native_functions()("store_nothing")


class Adapter:
    """The function `name` of adapter.ll, "logp" or "expand", around `function`."""

    def __init__(self, name: str, function: Function, state: RunState) -> None:
        self.name = name
        self.function = function
        self._state = state
        shared = state.word.ctypes.data, state.fatal_position.ctypes.data
        self._fields = np.array([function.address, function.context, *shared], "uint64")
        self.address = _native_functions()(name)
        self.user_data = self._fields.ctypes.data

    @property
    def has_failed(self) -> bool:
        """Whether this function has ended the run."""
        return bool(self._state.word[0] == self.user_data)

    def logp(self, position: np.ndarray) -> tuple[bool, float, np.ndarray]:
        """Call "logp" as nutpie does. Return whether it accepts, the value, and the gradient."""
        position = np.ascontiguousarray(position, "float64")
        value, gradient = np.zeros(1), np.zeros_like(position)
        addresses = (array.ctypes.data for array in (position, gradient, value))
        code = _LOGP(self.address)(position.size, *addresses, self.user_data)
        return code == 0, value[0], gradient
