"""A folder for JAX's own compilation cache, which serves what callers compile around our code."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxlinker.linker.cache import folder
from jaxlinker.linker.cache.machine import processor

JAX_FOLDER_BYTES = 512 << 20
_FOLDER, _THRESHOLD = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
# The whole folder is listed at each write, so the programs of single operations stay out.
_JAX_SECONDS, _OUR_SECONDS = 1.0, 0.08


def start_jax_cache() -> None:
    """Give JAX's cache a folder in ours, unless it has one or ours is off."""
    root = folder.directory()
    if root is None or jax.config.values[_FOLDER] or jax.distributed.is_initialized():
        return
    with folder.harmless():
        own = root / f"jax-{hashlib.sha256(processor().encode()).hexdigest()[:16]}"
        folder.make_folder(own)
        folder.require_own(own.stat())
        if os.access(own, os.W_OK):  # JAX would warn at each compilation.
            seconds = jax.config.values[_THRESHOLD]
            seconds = _OUR_SECONDS if seconds == _JAX_SECONDS else seconds
            _configure({_FOLDER: str(own), _THRESHOLD: seconds})
            _bound_at_each_write(root)
            _bound(root)


@functools.cache
def _bound_at_each_write(root: Path) -> None:
    """JAX's own bound is a setting of the process, and would empty a folder that the user names."""

    def listen(event: str, **details: str | int) -> None:
        writes = event == "/jax/compilation_cache/cache_misses"
        if writes and Path(jax.config.values[_FOLDER] or "").parent == root:
            with folder.harmless():
                _bound(root)

    jax.monitoring.register_event_listener(listen)


def _bound(root: Path) -> None:
    """Apply one bound to all of JAX's folders in ours, whichever machine or JAX wrote them."""
    ours = root.glob(f"jax-{'[0-9a-f]' * 16}/*-*")
    folder.keep_latest(ours, JAX_FOLDER_BYTES)


@contextmanager
def restoring_jax_cache() -> Iterator[None]:
    """Undo any `start_jax_cache` in the block."""
    before = {name: jax.config.values[name] for name in (_FOLDER, _THRESHOLD)}
    try:
        yield
    finally:
        _configure(before)


def _configure(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads them once.
