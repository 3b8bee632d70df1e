"""Starting and stopping the workers of a C function."""

from __future__ import annotations

import atexit
import ctypes
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, c_bool, c_int64, c_void_p

import jax
import numpy as np

from jaxlinker.linker.cfunc import llvm, loop
from jaxlinker.linker.compile.process import spare_threads

# status = function(context, input, room in the vector, vector, scalar)
SIGNATURE = CFUNCTYPE(c_int64, c_void_p, c_void_p, c_int64, c_void_p, c_void_p)
# The statuses of a call after `close`, and after an error in XLA. Others are the program's own.
CLOSED, BROKEN = -1, -2

_supervisors: weakref.WeakSet[_Supervisor] = weakref.WeakSet()


class _Worker(ctypes.Structure):
    """``%Worker`` of pool.ll."""

    _fields_ = [
        *llvm.words("busy launcher switching loop_stack caller_stack side_stack"),
        *llvm.words("asked answered input vector scalar status"),
        ("private_and_padding", c_int64 * 20),
    ]


class _Pool(ctypes.Structure):
    """``%Pool`` of pool.ll."""

    _fields_ = llvm.words("count workers callers closed")


class CFunction:
    """A compiled loop, running in `workers` copies behind the C function at `address`.

    That has the type `SIGNATURE`, and takes `context` first. There are fewer workers if the address
    space is short. Each evaluates `first` as it starts, and drops the result.
    """

    def __init__(
        self,
        code: loop.Loop,
        first: np.ndarray,
        arguments: Sequence[np.ndarray],
        workers: int,
        switch_stacks: bool = True,
    ) -> None:
        affordable = spare_threads() / (2 * loop.threads_of_a_worker(code.threads))  # Leave half.
        workers = int(np.clip(affordable, 1, workers))
        switch_stacks = switch_stacks and llvm.CAN_SWITCH_STACKS
        self._supervisor = _Supervisor(code, first, arguments, workers, switch_stacks)
        self.address = llvm.pool_functions()("call")
        self.context = ctypes.addressof(self._supervisor.pool)
        weakref.finalize(self, self._supervisor.stop)
        self._supervisor.start()

    @property
    def error(self) -> BaseException | None:
        """What XLA has raised, once a call has returned `BROKEN`."""
        return self._supervisor.error

    def close(self) -> None:
        """Wait for the calls under way, and stop the workers."""
        self._supervisor.close()


class _Supervisor:
    """Starts and stops workers on a thread of its own, where Ctrl-C cannot leave one half done."""

    def __init__(
        self,
        code: loop.Loop,
        first: np.ndarray,
        arguments: Sequence[np.ndarray],
        count: int,
        switch_stacks: bool,
    ) -> None:
        self._code = code
        self._first = first
        self._arguments = arguments
        self._switch_stacks = switch_stacks
        self._callers = np.zeros(count, "int64")
        self.workers = (_Worker * count)()
        self.pool = _Pool(count, ctypes.addressof(self.workers), self._callers.ctypes.data)
        self.error: BaseException | None = None
        self._started: Future[None] = Future()
        self._finished: Future[None] = Future()
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe in a finalizer.
        _supervisors.add(self)

    def start(self) -> None:
        try:
            threading.Thread(target=self._run, name="jaxlinker-supervisor", daemon=True).start()
            self._started.result()
        except BaseException:
            self.close()
            raise

    def stop(self) -> None:
        self.pool.closed = True
        self._stops.put(None)

    def close(self) -> None:
        self.stop()
        if not self._finished.cancel():  # It succeeds if the thread has not begun, and may never.
            self._finished.result()

    def _run(self) -> None:
        if not self._finished.set_running_or_notify_cancel():
            return
        try:
            with ExitStack() as stack:
                for worker in self.workers:
                    stack.enter_context(self._running(worker))
                self._started.set_result(None)
                self._stops.get()
        except BaseException as error:
            self._started.set_exception(error)
        finally:
            self._finished.set_result(None)

    @contextmanager
    def _running(self, worker: _Worker) -> Iterator[None]:
        try_to_claim = CFUNCTYPE(c_bool, c_void_p)(llvm.pool_functions()("try_to_claim"))
        with loop.idle_device(self._code.threads) as sharding:
            compiled = self._code.on(sharding)
            worker.asked, worker.answered = llvm.held_lock(self), llvm.held_lock(self)
            launcher = threading.Thread(
                target=self._launch, args=(worker, compiled), name="jaxlinker", daemon=True
            )
            launcher.start()
            llvm.acquire(worker.answered, 1)
            try:
                yield
            finally:
                while not try_to_claim(ctypes.addressof(worker)):
                    time.sleep(0.001)
                worker.input = 0  # This ends the loop.
                llvm.release(worker.asked)
                launcher.join()

    def _launch(self, worker: _Worker, compiled: jax.stages.Compiled) -> None:
        side_stack = llvm.new_side_stack()
        worker.side_stack = side_stack.ctypes.data
        worker.launcher = threading.get_ident() if self._switch_stacks else 0
        worker.input = self._first.ctypes.data
        address = np.uint64(ctypes.addressof(worker))
        try:
            with jax.enable_x64(True), jax.transfer_guard("allow"), jax.disable_jit(False):
                compiled(address, self._first, *self._arguments).block_until_ready()
        except Exception as error:
            self.error = self.error or error
            while worker.input:  # Answer in the loop's place until the worker is stopped.
                while worker.switching:  # XLA's thread is still on the side stack.
                    time.sleep(0.001)
                worker.status = BROKEN
                llvm.release(worker.answered)
                llvm.acquire(worker.asked, 1)


@atexit.register
def _close_all() -> None:
    """Python ends the threads that are left in a way that aborts the process inside XLA."""
    for supervisor in list(_supervisors):
        supervisor.close()


if hasattr(os, "register_at_fork"):  # A child has none of the threads to wait for.
    os.register_at_fork(after_in_child=_supervisors.clear)
