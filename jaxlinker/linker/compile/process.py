"""The process around a compilation: forks, its memory, and Python's cycle collector."""

import functools
import gc
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax

from jaxlinker.linker import upstream
from jaxlinker.linker.plan.describe import layout, size_in_bytes

forked = False
# The address space that a thread may take: its stack, and an arena of glibc's allocator.
_THREAD_BYTES = (8 + 64) << 20


def _note_fork() -> None:
    global forked
    forked = upstream.has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def fork_error() -> RuntimeError:
    """Return the error for a call in a process where `forked` is set."""
    return RuntimeError(
        "This process was forked after JAX had started, and JAX's threads do not survive a fork. "
        'Start it with multiprocessing.get_context("spawn") or "forkserver".'
    )


@functools.cache
def host_memory() -> float:
    """Return the bytes that this process can have at most."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):  # Not on Windows.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):  # Only in a container with a limit.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require_memory(compiled: jax.stages.Compiled) -> None:
    """Refuse a CPU program that needs more memory than there is, lest the process be killed."""
    executable, memory = compiled.runtime_executable(), compiled.memory_analysis()
    if executable is None or memory is None or executable.client.platform != "cpu":
        return
    needed = memory.output_size_in_bytes + memory.temp_size_in_bytes
    if needed > host_memory():
        outputs = ", ".join(map(layout, jax.tree.leaves(compiled.out_info)))
        raise MemoryError(
            f"this call needs {size_in_bytes(needed)} for its outputs ({outputs}) and temporary "
            f"values, but the machine has {size_in_bytes(host_memory())}"
        )


def spare_threads() -> float:
    """Return how many more threads are sure to fit under a cap on the address space, on Linux."""
    if sys.platform != "linux":
        return math.inf
    import resource

    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    if cap == resource.RLIM_INFINITY:
        return math.inf
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return max(cap - pages * resource.getpagesize(), 0) / _THREAD_BYTES


def require_threads(count: int) -> None:
    """Refuse to go on unless `count` more threads fit: XLA aborts the process if one does not."""
    if (spare := spare_threads()) < count:
        needed, left = (size_in_bytes(int(n * _THREAD_BYTES)) for n in (count, spare))
        raise MemoryError(
            f"XLA's threads may need {needed} of address space, and this process's cap (ulimit -v) "
            f"leaves {left}. Raise the cap, or start Python with MALLOC_ARENA_MAX=2 and "
            "ARROW_DEFAULT_MEMORY_POOL=system, so that less of it is reserved and never used."
        )


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause Python's garbage collector while a graph is rewritten or traced.

    Both make many objects that live on, and each full pass over PyMC's heap takes 0.1 s.
    """
    if was_enabled := gc.isenabled():  # Otherwise another thread may be about to turn it on.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
