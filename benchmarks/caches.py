"""Time one write to a well-used disk cache: jaxlinker's own, beside JAX's with the same bound.

python benchmarks/caches.py
"""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from jax._src.lru_cache import LRUCache  # What JAX's persistent cache is, once it has a bound.

from jaxlinker.linker.cache import folder

ENTRIES, WRITES = 5000, 10
PAYLOAD = os.urandom(20_000)


def key(number: int) -> str:
    return hashlib.sha256(str(number).encode()).hexdigest()


def milliseconds(write: Callable[[str], None]) -> float:
    started = time.perf_counter()
    for number in range(ENTRIES, ENTRIES + WRITES):
        write(key(number))
    return 1e3 * (time.perf_counter() - started) / WRITES


def main() -> None:
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        os.environ["JAXLINKER_CACHE_DIR"] = ours
        for name in map(key, range(ENTRIES)):
            folder.write(name, "xla", PAYLOAD)
            Path(theirs, f"{name}-cache").write_bytes(PAYLOAD)
            Path(theirs, f"{name}-atime").write_bytes(bytes(8))
        peer = LRUCache(theirs, max_size=16 * folder.FOLDER_BYTES)
        own = milliseconds(lambda name: folder.write(name, "xla", PAYLOAD))
        other = milliseconds(lambda name: peer.put(name, PAYLOAD))
    print(f"{ENTRIES} entries: jaxlinker {own:.1f} ms, JAX {other:.1f} ms, {other / own:.0f}x")


if __name__ == "__main__":
    main()
