"""The cache on disk, for later processes. Whatever goes wrong here costs only time.

JAX's own cache does not serve: it is a setting of the whole process, and it lists its folder at
each write, which benchmarks/caches.py times.
"""

from __future__ import annotations

import hashlib
import logging
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax

from jaxlinker.linker.cache.files import replacing

# Part of each entry's name and checksum. Raise it when what earlier code wrote cannot be trusted.
# Entries of the first format, whose names have no number, may hold arrays that a user later edited.
FORMAT = 2
# Each of sixteen folders is bounded by itself, so that a write never lists the whole cache.
FOLDER_BYTES = 32 << 20
# What is made faster than this is not worth a file.
MIN_SECONDS = 0.03
_DIGEST_BYTES = 32
_logger = logging.getLogger("jaxlinker")


def directory() -> Path | None:
    """Return the cache's folder, or None if it is off."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    chosen = os.environ.get("JAXLINKER_CACHE_DIR")
    if chosen is not None:
        return Path(chosen).expanduser() if chosen else None
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "jaxlinker"


@contextmanager
def harmless() -> Iterator[None]:
    """Log an error of the cache in place of raising it."""
    try:
        yield
    except Exception:
        _logger.debug("the disk cache was passed over", exc_info=True)


def make_folder(folder: Path) -> None:
    """Make a folder of the cache, which only its owner can read."""
    for level in (folder.parent, folder):
        level.mkdir(0o700, parents=True, exist_ok=True)


def require_own(status: os.stat_result) -> None:
    """Refuse what belongs to another user, since loading an entry runs the code in it."""
    if hasattr(os, "getuid") and status.st_uid != os.getuid():
        raise PermissionError("the cache belongs to another user")


def digest_of(*parts: object) -> str:
    """Hash the parts of a cache key, each of which must have a ``repr`` that identifies it."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _path(root: Path, digest: str, kind: str) -> Path:
    return root / digest[0] / f"{digest}.v{FORMAT}.{kind}"


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def read(digest: str, kind: str) -> bytes | None:
    """Return the contents of an entry, or None if there is none. Raise if it cannot be trusted."""
    root = directory()
    if root is None or not (path := _path(root, digest, kind)).exists():
        return None
    with open(path, "rb") as file:
        require_own(os.fstat(file.fileno()))
        checksum, payload = file.read(_DIGEST_BYTES), file.read()
    if checksum != _checksum(path, payload):
        raise ValueError(f"{path} is damaged")
    with suppress(OSError):
        os.utime(path)
    return zlib.decompress(payload)


def write(digest: str, kind: str, contents: bytes) -> None:
    """Write an entry: a file named by a digest of all that decides it, with a checksum in front."""
    if (root := directory()) is None:
        return
    path, payload = _path(root, digest, kind), zlib.compress(contents, 1)
    room = FOLDER_BYTES - _DIGEST_BYTES - len(payload)
    if room < 0:
        return
    make_folder(path.parent)
    # The patterns also find what killed writers left.
    keep_latest([*path.parent.glob("*.xla*"), *path.parent.glob("*.graph*")], room)
    with replacing(path) as file:
        file.write(_checksum(path, payload) + payload)


def clear() -> None:
    """Delete all entries, those of JAX's cache in our folder included."""
    if (root := directory()) is not None:
        ours = [root.glob(f"[0-9a-f]/{'[0-9a-f]' * 64}.*"), root.glob(f"jax-{'[0-9a-f]' * 16}/*-*")]
        with harmless():
            keep_latest([path for paths in ours for path in paths], -1)


def keep_latest(paths: Iterable[Path], allowed: int) -> None:
    """Delete the files that were used longest ago, until `allowed` bytes are left."""
    found = []
    for path in paths:
        with suppress(FileNotFoundError):  # Another process may be doing the same.
            found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda pair: -max(pair[0].st_atime, pair[0].st_mtime)):
        allowed -= status.st_size
        if allowed < 0:
            path.unlink(missing_ok=True)
