"""Waiting for XLA: a notice if it takes long, and Ctrl-C meanwhile.

XLA cannot be interrupted, and Python handles a signal only when the main thread is back from it. So
another thread compiles. After Ctrl-C that thread runs on, and its result is dropped.
"""

import atexit
import ctypes
import inspect
import linecache
import logging
import platform
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from jaxlinker.errors import is_users
from jaxlinker.linker import upstream
from jaxlinker.linker.compile.process import spare_threads

T = TypeVar("T")
NOTICE_SECONDS = 10.0
# On Windows, and after ``_thread.interrupt_main``, Ctrl-C does not wake a thread that waits.
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0
# Under a cap on the address space, XLA's own threads come first: it aborts if one does not fit.
_MIN_SPARE_THREADS = 16
_THREAD_NAME = "jaxlinker-compile"
_logger = logging.getLogger("jaxlinker")
_was_interrupted = False


def start(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a new thread, with the JAX settings of this one."""
    future: Future[T] = Future()
    adopt_settings = upstream.thread_settings()

    def run() -> None:
        try:
            adopt_settings()
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return future


@contextmanager
def _noting_interrupts() -> Iterator[None]:
    global _was_interrupted
    try:
        yield
    except KeyboardInterrupt:
        _was_interrupted = True
        raise


@_noting_interrupts()
def result(future: Future[T]) -> T:
    """Wait for the work of `start`, or for Ctrl-C."""
    while not future.done():
        wait([future], _POLL_SECONDS)
    return future.result()


@_noting_interrupts()
def interruptibly(work: Callable[[], T]) -> T:
    """Return ``work()``, or raise KeyboardInterrupt at once on Ctrl-C."""
    is_main = threading.current_thread() is threading.main_thread()
    return result(start(work)) if is_main and spare_threads() >= _MIN_SPARE_THREADS else work()


@contextmanager
def announced(subject: Callable[[], str]) -> Iterator[None]:
    """Log a warning that names ``subject()`` and the user's line, if the block takes long."""
    timer = threading.Timer(NOTICE_SECONDS, _announce, [subject, _users_line()])
    timer.daemon = True
    if spare_threads() >= _MIN_SPARE_THREADS:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _users_line() -> tuple[str, int] | None:
    frames = traceback.walk_stack(inspect.currentframe().f_back)  # type: ignore[union-attr]
    lines = ((frame.f_code.co_filename, number) for frame, number in frames)
    return next((line for line in lines if is_users(line[0])), None)


def _announce(subject: Callable[[], str], caller: tuple[str, int] | None) -> None:
    message = f"After {NOTICE_SECONDS:g} s, jaxlinker is still compiling {subject()}"
    if caller is not None:
        path, number = caller
        message += f"\n  called at {path}:{number}\n    {linecache.getline(path, number).strip()}"
    _logger.warning(message.rstrip())


@atexit.register
def _let_compilations_end() -> None:
    """Wait for XLA, which crashes if the process shuts down around it. After Ctrl-C, not long."""
    interrupted = _was_interrupted or getattr(sys, "last_type", None) is KeyboardInterrupt
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(_GRACE_SECONDS)
            if thread.is_alive() and not (interrupted and _skip_destructors()):
                thread.join()


def _skip_destructors() -> bool:
    """Have the process end once Python has shut down, before LLVM's globals are destroyed.

    Only glibc's ``on_exit`` hands the exit status to a function, so elsewhere return False.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    libc = ctypes.CDLL(None)
    return libc.on_exit(libc["_exit"], None) == 0
