"""Moving weights that are mapped from a file to where XLA can read them without a copy.

A safetensors file puts its tensors at any offset, and XLA copies what is not aligned in every call.
"""

from __future__ import annotations

from contextlib import suppress

import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxlinker.linker.compile.transfer import ALIGNMENT
from jaxlinker.torch import upstream

# Each storage that was looked at, with the memory that it left, which a NumPy view may still read.
_seen = WeakIdKeyDictionary()


def align(weight: torch.nn.Parameter) -> None:
    """Move a weight's storage, with all its views, unless others may write to that memory."""
    if not weight.is_cpu or weight.data_ptr() % ALIGNMENT == 0:
        return
    storage = weight.untyped_storage()
    if storage not in _seen:
        address = storage.data_ptr()
        may_move = address % ALIGNMENT and _is_private_map_of_file(address)
        _seen[storage] = upstream.reallocate(storage) if may_move else None


def _is_private_map_of_file(address: int) -> bool:
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for span, access, _, _, inode, *_ in map(bytes.split, maps):
            start, end = (int(part, 16) for part in span.split(b"-"))
            if start <= address < end:
                return access.endswith(b"p") and inode != b"0"
    return False
