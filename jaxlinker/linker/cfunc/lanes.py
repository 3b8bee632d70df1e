"""C functions whose callers share one evaluation, on any device.

Each calling thread has a *lane*, which is its row of a matrix of inputs. In each *turn* a Python
thread collects the inputs (lanes.ll), evaluates the whole matrix once, and hands the rows of the
result back. It waits only briefly for a caller, so one that has paused or ended holds up no other.
Who else is in a turn must therefore not affect a row's result.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_int64, c_void_p
from importlib import resources

import numpy as np

from jaxlinker.linker.cfunc import llvm
from jaxlinker.linker.cfunc.function import BROKEN

# From a matrix of inputs to a matrix whose rows hold a vector as long, a scalar and a status.
Evaluate = Callable[[np.ndarray], np.ndarray]

# A late caller is waited for this long, or for this share of a turn if that is longer.
_PATIENCE_SECONDS, _PATIENCE_SHARE = 0.001, 0.5
_IDLE_SECONDS, _LONG_IDLE_SECONDS = 0.0001, 0.02  # With no caller, the pauses double.
_running: weakref.WeakSet[SharedFunction] = weakref.WeakSet()


class _Lane(ctypes.Structure):
    """``%Lane`` of lanes.ll."""

    _fields_ = llvm.words("thread asked answered input vector scalar status present")


class _Group(ctypes.Structure):
    """``%Group`` of lanes.ll."""

    _fields_ = llvm.words("count lanes calls closed")


@functools.cache
def _native_functions() -> Callable[[str], int]:
    return llvm.compile_ir(resources.files(__package__).joinpath("lanes.ll").read_text())


class Lanes:
    """The turns of `groups` C functions with `width` lanes each. They go on while any is open.

    The thread that takes the turns does so in a `context`. An unused lane holds `first`.
    """

    def __init__(
        self,
        evaluate: Evaluate,
        first: np.ndarray,
        width: int,
        groups: int = 1,
        context: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.width = width
        self.lanes = (_Lane * (groups * width))()
        self.error: BaseException | None = None
        self._evaluate, self._context = evaluate, context
        self._inputs = np.tile(first.astype("float64"), (len(self.lanes), 1))
        self._groups = groups
        self._taken: set[int] = set()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._ended.set()
        for lane in self.lanes:
            lane.asked, lane.answered = llvm.held_lock(self), llvm.held_lock(self)

    def reserve(self) -> int:
        """Return the number of a free group."""
        with self._lock:
            group = min(set(range(self._groups)) - self._taken)
            self._taken.add(group)
            if self._ended.is_set():
                self._ended = threading.Event()
                threading.Thread(target=self._run, name="jaxlinker", daemon=True).start()
            return group

    def release(self, group: int) -> None:
        """Free a group. That is safe in a finalizer."""
        self._taken.remove(group)

    def wait_if_unused(self) -> None:
        """Unless a group is reserved, wait for the turns to end."""
        while not self._taken and not self._ended.wait(0.01):
            pass

    def _run(self) -> None:
        while not self._ends():
            self._take_turns()

    def _ends(self) -> bool:
        with self._lock:
            if not self._taken:
                self._ended.set()
            return self._ended.is_set()

    def _take_turns(self) -> None:
        count, size = self._inputs.shape
        shared = ctypes.addressof(self.lanes), count, size
        head = c_void_p, c_int64, c_int64, c_void_p
        collect = CFUNCTYPE(c_int64, *head, c_int64)(_native_functions()("collect"))
        answer = PYFUNCTYPE(None, *head)(_native_functions()("answer"))  # It keeps the GIL.
        inputs, broken = self._inputs.ctypes.data, np.full((count, size + 2), float(BROKEN))
        patience, pause = _PATIENCE_SECONDS, _IDLE_SECONDS
        with self._context():
            while self._taken:
                if not collect(*shared, inputs, int(patience * 1e6)):
                    time.sleep(pause)
                    pause = min(2 * pause, _LONG_IDLE_SECONDS)
                    continue
                pause = _IDLE_SECONDS
                try:
                    started = time.perf_counter()
                    outputs = np.ascontiguousarray(self._evaluate(self._inputs), "float64")
                    seconds = time.perf_counter() - started
                    patience = max(_PATIENCE_SECONDS, _PATIENCE_SHARE * seconds)
                except Exception as error:
                    self.error, outputs = error, broken
                answer(*shared, outputs.ctypes.data)


class SharedFunction:
    """One group of `lanes`, with the interface of a `CFunction`."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.address = _native_functions()("call")
        self.group = lanes.reserve()
        self._own = lanes.lanes[self.group * lanes.width : (self.group + 1) * lanes.width]
        self._fields = _Group(lanes.width, ctypes.addressof(self._own[0]))
        self.context = ctypes.addressof(self._fields)
        self._reservation = weakref.finalize(self, lanes.release, self.group)
        self._reservation.atexit = False
        self.assign([])
        _running.add(self)

    @property
    def error(self) -> BaseException | None:
        """What the evaluation has raised, once a call has returned `BROKEN`."""
        return self._lanes.error

    def assign(self, threads: Sequence[int]) -> None:
        """Give the lanes to these threads in order. Any other may call only while they do not."""
        for i, lane in enumerate(self._own):
            lane.thread = threads[i] if threads else 0

    def close(self) -> None:
        """Wait for the calls under way, and give the lanes back."""
        calls_after_closing = CFUNCTYPE(c_int64, c_void_p)(_native_functions()("close"))
        while calls_after_closing(self.context):
            time.sleep(0.001)
        if self._reservation.detach():
            self._lanes.release(self.group)
            self._lanes.wait_if_unused()


@atexit.register
def _close_all() -> None:
    """Python ends the threads that are left in a way that aborts the process inside XLA."""
    for function in list(_running):
        function.close()


if hasattr(os, "register_at_fork"):  # A child has none of the threads to wait for.
    os.register_at_fork(after_in_child=_running.clear)
