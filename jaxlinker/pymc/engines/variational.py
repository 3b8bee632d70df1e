"""The steps of `pm.fit`, many to a call of XLA.

PyMC's own loop keeps the history, the progress bar, the callbacks and the errors. The function that
it calls for a step runs ahead, as far as nothing can tell, and hands out the losses one by one.
"""

from __future__ import annotations

import inspect
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
from pymc.variational.callbacks import CheckParametersConvergence
from pymc.variational.inference import State
from pytensor.compile.executor import Function

from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.lowering.values import Value
from jaxlinker.pytensor.mode import ours
from jaxlinker.pytensor.repeat import MOST_CALLS, Repeater

# A call of XLA grows until it takes this long. The progress bar and Ctrl-C wait for it, but work
# that depends only on the data is done once in each call.
_SECONDS = 0.5
# Data that keep changing the loop's program go through the function, which has many, and pads.
_MOST_COMPILATIONS = 2
_repeaters: WeakKeyDictionary[object, Repeater | None] = WeakKeyDictionary()
_logger = logging.getLogger("jaxlinker")


def compile_step(original: Callable[..., object], *args: object, **options: object) -> object:
    """Compile the function of a step, with Python's collector paused if the mode is ours."""
    compiling = options.get("compile_kwargs")
    if not ours(compiling.get("mode") if isinstance(compiling, dict) else None):
        return original(*args, **options)
    with collector_paused():
        return original(*args, **options)


def iterate(original: Callable[..., State], *args: object, **options: object) -> State:
    """Call PyMC's loop over steps that have a loss."""
    call = inspect.signature(original).bind(*args, **options)
    given = call.arguments
    function = given["step_func"]
    if given["n"] < 1 or (repeater := _repeater_of(function)) is None:
        return original(*args, **options)
    steps = _Steps(function, repeater, given["s"], given["n"], given["callbacks"])
    given["step_func"] = steps
    try:
        return original(*call.args, **call.kwargs)._replace(step=function)
    finally:
        steps.take_back_unused()


def _repeater_of(function: Function) -> Repeater | None:
    if not Repeater.suits(function):
        return None
    if function.vm not in _repeaters:
        repeater = Repeater(function)
        try:
            repeater.compile(repeater.read())
            _repeaters[function.vm] = repeater
        except Exception:  # If that is an error of the graph, its own first call raises it.
            _logger.info("Python calls each step of this fit.", exc_info=True)
            _repeaters[function.vm] = None
    return _repeaters[function.vm]


class _Steps:
    """Stands in for the function of a step, for `count` steps after the first `done`."""

    def __init__(
        self,
        function: Function,
        repeater: Repeater,
        done: int,
        count: int,
        callbacks: Sequence[object],
    ) -> None:
        self._function, self._repeater, self._callbacks = function, repeater, callbacks
        self._done, self._end = done, done + count
        self._stride = 1
        self._losses: deque[np.floating] = deque()
        # The values from which the latest call of XLA began, and the steps before it.
        self._latest: tuple[list[Value], int] | None = None

    def __call__(self) -> np.floating:
        if not self._losses and self._repeater.compilations > _MOST_COMPILATIONS:
            self._done += 1
            return self._function()
        if not self._losses:
            count = min(self._stride, self._end - self._done, *map(self._unseen, self._callbacks))
            self._latest = self._repeater.read(), self._done
            started = time.perf_counter()
            try:
                self._losses.extend(self._repeater.run(self._latest[0], count))
            except Exception:  # It has stored nothing.
                self._latest = None
                raise
            pace = (time.perf_counter() - started) / len(self._losses)
            self._stride = min(math.ceil(_SECONDS / pace), 4 * self._stride, MOST_CALLS)
        self._done += 1
        if len(self._losses) == 1:
            self._latest = None
        return self._losses.popleft()

    def _unseen(self, callback: object) -> int:
        """Return how many steps may run before a callback looks at the state or changes it."""
        check = cast(CheckParametersConvergence, callback)
        if type(check) is not CheckParametersConvergence or check.prev is None:
            return 1
        return check.every - self._done % check.every

    def take_back_unused(self) -> None:
        """After Ctrl-C, leave the state at the last step that PyMC has seen."""
        if self._latest is not None:
            values, before = self._latest
            self._repeater.run(values, self._done - before)
