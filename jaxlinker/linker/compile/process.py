"""The process around a compilation: forks, its memory, and Python's cycle collector."""

from __future__ import annotations

import functools
import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from jaxlinker.linker import upstream
from jaxlinker.linker.plan.describe import layout, size_in_bytes

forked = False


def _note_fork() -> None:
    global forked
    forked = upstream.has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def fork_error() -> RuntimeError:
    """Return the error for a call in a process where `forked` is set."""
    return RuntimeError(
        "This process was forked after JAX had started, and JAX's threads do not survive a fork. "
        'Start it with multiprocessing.get_context("spawn") or "forkserver"; in PyMC, pass '
        'mp_ctx="spawn" or cores=1 to pm.sample.'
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
    """Refuse a CPU program that the system would let start, and then kill."""
    executable: Any = compiled.runtime_executable()
    if executable.client.platform != "cpu":
        return
    memory: Any = compiled.memory_analysis()
    needed = memory.output_size_in_bytes + memory.temp_size_in_bytes
    if needed > host_memory():
        outputs = ", ".join(map(layout, jax.tree.leaves(compiled.out_info)))
        raise MemoryError(
            f"this call needs {size_in_bytes(needed)} for its outputs ({outputs}) and temporary "
            f"values, but the machine has {size_in_bytes(host_memory())}"
        )


@contextmanager
def collector_paused() -> Iterator[None]:
    """Hold the cycle collector off while a graph is rewritten or traced.

    Both make many objects that live on, and each full pass over PyMC's heap takes 0.1 s.
    """
    if was_enabled := gc.isenabled():  # Otherwise another thread may be about to turn it on.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
