"""Compiled code kept on disk, for later processes. Whatever goes wrong here costs only time."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import platform
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

from jaxlinker.linker import internals
from jaxlinker.linker.files import replacing
from jaxlinker.linker.limits import require_memory

# Each of sixteen folders is bounded by itself, so that a write never lists the whole cache.
FOLDER_BYTES = 32 << 20
# Code that compiles faster than this is not worth a file.
MIN_SECONDS = 0.03
_DIGEST_BYTES = 32
_logger = logging.getLogger("jaxlinker")


def directory() -> Path | None:
    """Return where compiled code is kept, or None if the cache is off or JAX's own is on."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return None
    chosen = os.environ.get("JAXLINKER_CACHE_DIR")
    if chosen is not None:
        return Path(chosen).expanduser() if chosen else None
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "jaxlinker"


def compile_lowered(lowered: Any) -> Any:
    """Return ``lowered.compile()``, from the disk if it is there."""
    entry = None
    with _harmless():
        entry = _Entry.of(lowered)
        if entry is not None and entry.path.exists():
            return entry.read()
    started = time.perf_counter()
    compiled = lowered.compile()
    worth_keeping = time.perf_counter() - started >= MIN_SECONDS
    require_memory(compiled)
    if entry is not None and worth_keeping:
        with _harmless():
            entry.write(compiled)
    return compiled


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception:
        _logger.debug("the disk cache was passed over", exc_info=True)


@functools.cache
def _machine() -> str:
    """Describe the processor: a home folder may be shared by several kinds."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return f"{platform.node()} {platform.machine()} {platform.processor()}"


class _Entry:
    """The file for one lowered function: a checksum, then its code."""

    def __init__(self, path: Path, lowered: Any, devices: list[Any]) -> None:
        self.path, self.lowered, self.devices = path, lowered, devices

    @classmethod
    def of(cls, lowered: Any) -> _Entry | None:
        root = directory()
        if root is None or (rest := internals.beyond_text(lowered)) is None:
            return None
        devices, constants, arguments = rest
        # Processes must compile in step, which they do not if only some find a file.
        shared = len({device.process_index for device in devices}) > 1
        if shared or sum(constant.nbytes for constant in constants) > FOLDER_BYTES:
            return None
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
        name = digest.hexdigest()
        return cls(root / name[0] / f"{name}.xla", lowered, devices)

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self.path.name.encode() + payload).digest()

    def read(self) -> Any:
        with open(self.path, "rb") as file:
            # Loading runs the code in the file, so it must be this user's own.
            if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid != os.getuid():
                raise PermissionError(f"{self.path} belongs to another user")
            checksum, payload = file.read(_DIGEST_BYTES), file.read()
        if checksum != self._checksum(payload):
            raise ValueError(f"{self.path} is damaged")
        with suppress(OSError):
            os.utime(self.path)
        trees = self.lowered.in_tree, self.lowered.out_tree
        return serialize_executable.deserialize_and_load(
            zlib.decompress(payload), *trees, self.devices[0].client, self.devices
        )

    def write(self, compiled: Any) -> None:
        payload = zlib.compress(serialize_executable.serialize(compiled)[0], 1)
        size, folder = _DIGEST_BYTES + len(payload), self.path.parent
        if size > FOLDER_BYTES:
            return
        for level in (folder.parent, folder):
            level.mkdir(0o700, parents=True, exist_ok=True)
        _make_room(folder, FOLDER_BYTES - size)
        with replacing(self.path) as file:
            file.write(self._checksum(payload) + payload)


def _make_room(folder: Path, allowed: int) -> None:
    """Delete the entries that were used longest ago, and what killed writers left."""
    found = [(path.stat(), path) for path in folder.glob("*.xla*")]
    for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
        allowed -= status.st_size
        if allowed < 0:
            path.unlink(missing_ok=True)
