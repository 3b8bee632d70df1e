"""Compiled code on disk: ours, and through JAX's own cache what callers compile around ours."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxlinker.linker import disk, internals
from jaxlinker.linker.limits import require_memory

_JAX_SETTINGS = {
    "jax_compilation_cache_max_size": 512 << 20,
    # JAX lists its whole folder at each write, so the programs of single operations stay out.
    "jax_persistent_cache_min_compile_time_secs": 0.08,
}


def compile_lowered(lowered: Any) -> Any:
    """Return ``lowered.compile()``, from the disk if it is there."""
    entry = None
    with disk.harmless():
        entry, devices = _entry_of(lowered)
        if entry is not None and entry.path.exists():
            return serialize_executable.deserialize_and_load(
                entry.read(), lowered.in_tree, lowered.out_tree, devices[0].client, devices
            )
    started = time.perf_counter()
    compiled = lowered.compile()
    worth_keeping = time.perf_counter() - started >= disk.MIN_SECONDS
    require_memory(compiled)
    if entry is not None and worth_keeping:
        with disk.harmless():
            entry.write(serialize_executable.serialize(compiled)[0])
    return compiled


@functools.cache
def _machine() -> str:
    """Describe the processor: a home folder may be shared by several kinds."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return f"{platform.node()} {platform.machine()} {platform.processor()}"


def _entry_of(lowered: Any) -> tuple[disk.Entry | None, list[Any]]:
    """Return the file for a lowered function, unless it can have none, and its devices."""
    root = None if jax.config.jax_compilation_cache_dir else disk.directory()
    if root is None or (rest := internals.beyond_text(lowered)) is None:
        return None, []
    devices, constants, arguments = rest
    # Processes must compile in step, which they do not if only some find a file.
    shared = len({device.process_index for device in devices}) > 1
    if shared or sum(constant.nbytes for constant in constants) > disk.FOLDER_BYTES:
        return None, []
    facts = (
        [sys.version, jax.__version__, jaxlib.__version__, _machine(), os.cpu_count()],
        [(d.id, d.device_kind, d.client.platform_version) for d in devices],
        [os.environ.get("XLA_FLAGS"), jax.config.jax_enable_x64],
        [item for item in sorted(jax.config.values.items()) if "optimiz" in item[0]],
        [lowered.args_info, lowered.out_info, arguments],
    )
    digest = hashlib.sha256(f"{facts}{lowered.as_text()}".encode())
    for constant in constants:
        digest.update(np.asarray(constant).tobytes())
    return disk.Entry(root, digest.hexdigest(), "xla"), devices


def start_jax_cache() -> None:
    """Give JAX's cache a folder in ours, unless it has one or ours is off."""
    root = disk.directory()
    if root is None or jax.config.jax_compilation_cache_dir or jax.distributed.is_initialized():
        return
    with disk.harmless():
        folder = root / f"jax-{hashlib.sha256(_machine().encode()).hexdigest()[:16]}"
        disk.make_folder(folder)
        disk.require_own(folder.stat())
        if os.access(folder, os.W_OK):  # JAX would warn at each compilation.
            _configure({**_JAX_SETTINGS, "jax_compilation_cache_dir": str(folder)})


@contextmanager
def restoring_jax_cache() -> Iterator[None]:
    """Undo any `start_jax_cache` in the block."""
    before = {
        name: jax.config.values[name] for name in (*_JAX_SETTINGS, "jax_compilation_cache_dir")
    }
    try:
        yield
    finally:
        _configure(before)


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads them once.
