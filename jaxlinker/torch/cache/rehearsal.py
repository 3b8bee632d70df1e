"""The calls of PyTorch that a module makes in an eager run.

They show what its code takes from where no snapshot looks, such as a file or a patched library.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import resolve_name
from torch.utils.weak import WeakIdKeyDictionary

from jaxlinker.torch import upstream
from jaxlinker.torch.audit.eager import EagerRun, ModuleReference
from jaxlinker.torch.cache.fingerprint import digest_of
from jaxlinker.torch.capture.export import SizeIndex
from jaxlinker.torch.capture.modes import Args, Kwargs, tensors_of
from jaxlinker.torch.run.arguments import FlatCall
from jaxlinker.torch.run.state import Slot
from jaxlinker.torch.run.tensors import to_numpy
from jaxlinker.torch.upstream import pytree

# The operators whose code is PyTorch's.
_OWN = ("aten.", "prims.", "profiler.")


def rehearse(reference: ModuleReference, call: FlatCall, sizes: dict[SizeIndex, int]) -> str:
    """Return a digest of what the module does in a call, repeated or cut to these sizes."""
    leaves = list(call.leaves)
    for position, (x, dtype) in enumerate(zip(call.leaves, call.dtypes)):
        if dtype is None:
            leaves[position] = sizes.get((position, None), x)
        else:
            shape = [sizes.get((position, axis), n) for axis, n in enumerate(x.shape)]
            leaves[position] = np.resize(to_numpy(x) if isinstance(x, torch.Tensor) else x, shape)
    for position, first in call.repeats():
        leaves[position] = leaves[first]
    run = _Recording()
    with torch.inference_mode(False), torch.enable_grad():  # As in an export.
        reference.outcomes(call._replace(leaves=leaves), run)
    if run.foreign:
        raise LookupError(f"the code of {run.foreign} may differ in another process")
    return run.digest.hexdigest()


class _Recording(EagerRun):
    """Hashes each call. A tensor stands for where it comes from, and a constant for its values."""

    def __init__(self) -> None:
        super().__init__(borrows=True)
        self.digest = hashlib.sha256()
        self.foreign: object = None
        self._origins = WeakIdKeyDictionary()
        self._count = 0

    def weight(self, slot: Slot, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        weight = super().weight(slot, like, device)
        self._origins[weight.untyped_storage()] = slot.stored.name
        return weight

    def arguments(self, call: FlatCall, device: torch.device) -> list[object]:
        leaves = super().arguments(call, device)
        self._number(leaves)
        return leaves

    def call(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
        if not (upstream.path_of(function) or _OWN[0]).startswith(_OWN):
            self.foreign = function
        given = pytree.tree_map(self._described, (args, kwargs))
        self.digest.update(repr((resolve_name(function) or function.__name__, given)).encode())
        result = super().call(function, args, kwargs)
        self._number(result)
        return result

    def _number(self, tree: object) -> None:
        for x in tensors_of(tree):
            self._origins[x] = self._count
            self._count += 1

    def _described(self, x: object) -> object:
        if isinstance(x, torch.Tensor):
            x = self.copies.get(id(x), x)
            if x not in self._origins:
                self._origins[x] = self._origins.get(x.untyped_storage()) or digest_of(x)
            return "tensor", self._origins[x]
        if isinstance(x, slice):
            return "slice", *map(self._described, (x.start, x.stop, x.step))
        return x if x is None or type(x) in (bool, int, float, str) else digest_of(x)
