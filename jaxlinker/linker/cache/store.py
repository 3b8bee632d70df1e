"""The cache of a front end: recent entries in memory, and all that can be pickled in `folder`."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Hashable
from typing import Any

import cachetools

from jaxlinker.linker.cache import folder

_pickles: cachetools.LRUCache[str, bytes] = cachetools.LRUCache(
    8 * folder.FOLDER_BYTES, getsizeof=lambda data: len(data) + 4096
)
_objects: cachetools.LRUCache[Hashable, object] = cachetools.LRUCache(16)
_lock = threading.Lock()


def load(key: str) -> Any:
    """Return what this process or an earlier one has saved under a digest, or None."""
    with folder.harmless():
        with _lock:
            data = _pickles.get(key)
        if data is None and (data := folder.read(key, "xla")) is not None:
            with _lock:
                _pickles[key] = data
        return None if data is None else pickle.loads(data)
    return None


def save(key: str, value: object) -> None:
    """Pickle a value under a digest, in memory and on disk."""
    with folder.harmless():
        data = pickle.dumps(value)
        with _lock:
            _pickles[key] = data
        folder.write(key, "xla", data)


def load_object(key: Hashable) -> Any:
    """Return what `save_object` was given for this key, or None."""
    with _lock:
        return _objects.get(key)


def save_object(key: Hashable, value: object) -> None:
    """Cache in memory an object that cannot be pickled. Only the latest few stay."""
    with _lock:
        _objects[key] = value


def clear_memory() -> None:
    """Forget all that a new process would not know."""
    with _lock:
        _pickles.clear()
        _objects.clear()


def clear() -> None:
    """Empty the cache, in memory and on disk."""
    clear_memory()
    folder.clear()
