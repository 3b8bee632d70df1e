"""The file: magic bytes, the format's number, a JSON header, raw blobs, and a SHA-256 of it all."""

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxlinker.errors import ExportError
from jaxlinker.linker.cache.files import overwriting

FORMAT = 3
_MAGIC = b"JAXLINKR"
_PREFIX = struct.Struct("<8sIQQ")  # Magic, format, the file's length, the header's length.
_DIGEST_BYTES = 32
Blob = bytes | bytearray | memoryview


def to_blob(array: ArrayLike) -> memoryview:
    """Return the bytes of an array, in C order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_blob(blob: memoryview, dtype: str, shape: Sequence[int]) -> np.ndarray:
    """Return the array that `to_blob` was given."""
    return np.frombuffer(blob, jnp.dtype(dtype)).reshape(shape)


def write(path: Path, header: Mapping[str, object], blobs: Sequence[Blob]) -> None:
    """Replace the file at `path` atomically."""
    text = json.dumps({**header, "blobs": [len(blob) for blob in blobs]}).encode()
    total = _PREFIX.size + len(text) + sum(map(len, blobs)) + _DIGEST_BYTES
    digest = hashlib.sha256()
    with overwriting(path) as file:
        for piece in (_PREFIX.pack(_MAGIC, FORMAT, total, len(text)), text, *blobs):
            digest.update(piece)
            file.write(piece)
        file.write(digest.digest())


def read(path: Path) -> tuple[dict[str, Any], list[memoryview]]:
    """Return the header and the blobs of a file that is whole and that this release can read."""
    data = memoryview(path.read_bytes())
    if not _MAGIC.startswith(bytes(data[: len(_MAGIC)])):
        raise ExportError(f"{path} is not a file that Function.export wrote")
    if len(data) < _PREFIX.size:
        raise ExportError(f"{path} is truncated: it has only {len(data)} bytes")
    _, version, total, length = _PREFIX.unpack_from(data)
    if version > FORMAT:
        raise ExportError(
            f"{path} has format {version}, and this jaxlinker reads formats up to {FORMAT}: "
            "it was written by a newer release"
        )
    if len(data) < total:
        raise ExportError(f"{path} is truncated: it has {len(data)} of {total} bytes")
    if hashlib.sha256(data[:-_DIGEST_BYTES]).digest() != data[-_DIGEST_BYTES:]:
        raise ExportError(f"{path} was altered or damaged: its checksum does not match")
    start = _PREFIX.size + length
    header = json.loads(bytes(data[_PREFIX.size : start]))
    blobs = []
    for size in header["blobs"]:
        blobs.append(data[start : start + size])
        start += size
    return header, blobs
