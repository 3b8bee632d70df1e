"""Moving weights that are mapped from a file to where XLA can read them without a copy.

A safetensors file puts its tensors at any offset, and XLA copies what is not aligned in every call.
"""

import os
import warnings
from contextlib import suppress

import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxlinker.linker.compile.transfer import ALIGNMENT
from jaxlinker.torch import upstream

# A smaller weight is copied in no time.
_LARGE_BYTES = 1 << 22
# Each storage that was looked at, and whether it was moved.
_seen = WeakIdKeyDictionary()


def align(weight: torch.nn.Parameter) -> None:
    """Move a weight to aligned memory, if nothing else can read or write the old memory."""
    if not weight.is_cpu or weight.data_ptr() % ALIGNMENT == 0:
        return
    storage = weight.untyped_storage()
    if storage in _seen:
        return
    address, is_alone = storage.data_ptr(), upstream.holders(storage) == 1
    may_move = address % ALIGNMENT and is_alone and _is_private_map_of_closed_file(address)
    _seen[storage] = may_move and upstream.reallocate(storage)
    if not _seen[storage] and weight.nbytes >= _LARGE_BYTES:
        warnings.warn(
            f"Each call copies a weight that is not aligned to {ALIGNMENT} bytes. To avoid that, "
            "set p.data = p.data.clone() for each parameter.",
            stacklevel=1,
        )


def _is_private_map_of_closed_file(address: int) -> bool:
    """Safetensors leaves such maps. Python's maps, as in ``np.memmap``, keep their file open."""
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for span, access, _, _, inode, *_ in map(bytes.split, maps):
            start, end = (int(part, 16) for part in span.split(b"-"))
            if start <= address < end:
                return access.endswith(b"p") and int(inode) not in {0, *_open_inodes()}
    return False


def _open_inodes() -> list[int]:
    inodes = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # The descriptor of the listing itself is closed by now.
            inodes.append(os.fstat(int(descriptor)).st_ino)
    return inodes
