"""The cache of one fit, or of all the fits of one `sample_many`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from jaxlinker.linker.cache import folder, store

# A key of strings alone means the same in every process. A graph with an Op of the user's own has
# no digest, and stands in a key as the object that it is.
Key = tuple[Hashable, ...]
T = TypeVar("T")


class FitCache:
    """Passes entries on to the `store` if their keys allow it, and holds the others itself.

    What is found in it saves time, and never changes a result.
    """

    def __init__(self) -> None:
        self._values: dict[Key, Any] = {}

    def once(self, key: Key, make: Callable[[], T]) -> T:
        """Return ``make()``, or what that returned before. The value need not be picklable."""
        if key not in self._values:
            self._values[key] = make()
        return self._values[key]

    def load(self, key: Key) -> Any:
        """Return what was saved under `key`, or None."""
        return store.load(folder.digest_of(*key)) if _is_portable(key) else self._values.get(key)

    def save(self, key: Key, value: object) -> None:
        if _is_portable(key):
            store.save(folder.digest_of(*key), value)
        else:
            self._values[key] = value

    def clear(self) -> None:
        """Empty this cache and the store, on disk too."""
        self._values.clear()
        store.clear()


def _is_portable(key: Key) -> bool:
    return all(isinstance(part, str) for part in key)
