"""A digest of a module's code and of the values that it can read, equal in every process."""

import hashlib
import os
import pickle
import re
from types import CodeType, GetSetDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch

from jaxlinker.linker.cache.folder import FOLDER_BYTES
from jaxlinker.torch.capture.export import ModuleCopy
from jaxlinker.torch.run.tensors import to_numpy

# What such code finds may move the size at which it branches, which no rehearsal would show.
_OUTSIDE = re.compile(
    r"environb?|getenvb?|argv|stdin|open|load(txt|_.*)?|read(lines?|_.*)?|(gen)?from(txt|_?file)"
    r"|memmap|is_?(file|dir)|stat|(list|scan|iter)dir|r?glob|time|now|today"
)


def fingerprint(module: ModuleCopy) -> str:
    """Return the digest, which leaves out the weights' values. Raise if there can be none."""
    weights = module.user_weights()
    snapshot = module.snapshot(weights.values(), ())
    if snapshot is None:
        raise LookupError("the function has lost its module")
    names = (name for code in snapshot.users_code() for name in code.co_names)
    if outside := next(filter(_OUTSIDE.fullmatch, names), None):
        raise LookupError(f"the module's code may read from outside of Python, by {outside!r}")
    constants = [x for x in snapshot.opaque.values() if isinstance(x, torch.Tensor)]
    if sum(x.nbytes for x in constants) > FOLDER_BYTES:
        raise LookupError("the module's constants are too large to store")
    addresses: dict[int, str] = {}
    layouts = [
        (name, x.stride(), x.device, x.requires_grad, addresses.setdefault(x.data_ptr(), name))
        for name, x in weights.items()
    ]
    values = sorted((snapshot.fingerprints() | snapshot.opaque).items())
    return digest_of(
        (values, layouts, sorted(x for x in os.environ.items() if snapshot.names(x[0])))
    )


def digest_of(value: object) -> str:
    """Return the digest of data, tensors, code and classes. Raise for what cannot be pickled."""
    digest = hashlib.sha256()
    _Describer(SimpleNamespace(write=digest.update)).dump(value)
    return digest.hexdigest()


class _Describer(pickle.Pickler):
    """Writes equal bytes for equal values. They are never read."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.fast = True  # Otherwise the bytes would tell equal objects from identical ones.

    def persistent_id(self, x: object) -> object:
        if isinstance(x, type):
            return f"class {x.__module__}.{x.__qualname__}"
        if isinstance(x, ModuleType | GetSetDescriptorType):
            return f"{type(x).__name__} {x.__name__}"
        if isinstance(x, set | frozenset):
            return sorted(map(digest_of, x))
        if isinstance(x, torch.Tensor):
            return [x.dtype, x.shape, x.stride(), x.device, x.requires_grad, to_numpy(x).tobytes()]
        if isinstance(x, CodeType):
            names = x.co_names, x.co_varnames, x.co_freevars, x.co_cellvars
            counts = x.co_argcount, x.co_posonlyargcount, x.co_kwonlyargcount, x.co_flags
            lines = x.co_filename, x.co_firstlineno, x.co_linetable  # Errors quote them.
            return [x.co_code, x.co_exceptiontable, x.co_consts, names, counts, lines]
        return None
