"""Errors for what would otherwise hang or kill the process."""

from __future__ import annotations

import functools
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from jaxlinker.linker import internals
from jaxlinker.linker.report import layout, size_in_bytes

# XLA need not store a value in the middle of a graph, but would never finish one of this size.
_ABSURD_BYTES = 1 << 42

forked = False


def _note_fork() -> None:
    global forked
    forked = internals.has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def fork_error() -> RuntimeError:
    """Return the error for a call in a process where `forked` is set."""
    return RuntimeError(
        "This process was forked after JAX had started, and JAX's threads do not survive a fork. "
        'Start it with multiprocessing.get_context("spawn") or "forkserver"; in PyMC, pass '
        'mp_ctx="spawn" or cores=1 to pm.sample.'
    )


def require_sane(value: Any) -> None:
    """Refuse an array that no device could hold."""
    if isinstance(value, jax.core.Tracer) and type(count := math.prod(value.shape)) is int:
        size = count * value.dtype.itemsize
        if size > _ABSURD_BYTES and size > _ABSURD_BYTES * jax.device_count():
            raise MemoryError(f"an array of {layout(value)} would take {size_in_bytes(size)}")


@functools.cache
def host_memory() -> float:
    """Return the bytes that this process can have at most."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):  # Not on Windows.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):  # Only in a container with a limit.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require_memory(compiled: Any) -> None:
    """Refuse a CPU program that the system would let start, and then kill."""
    executable = compiled.runtime_executable()
    if executable.client.platform != "cpu":
        return
    memory = compiled.memory_analysis()
    needed = memory.output_size_in_bytes + memory.temp_size_in_bytes
    if needed > host_memory():
        outputs = ", ".join(map(layout, jax.tree.leaves(compiled.out_info)))
        raise MemoryError(
            f"this call needs {size_in_bytes(needed)} for its outputs ({outputs}) and temporary "
            f"values, but the machine has {size_in_bytes(host_memory())}"
        )
