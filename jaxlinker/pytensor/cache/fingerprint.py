"""A digest of all that decides how a graph is rewritten, which is the same in every process.

It is taken of a pickle, which leaves nothing out. Two equal graphs may still get two digests.
"""

from __future__ import annotations

import copyreg
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from types import FunctionType, SimpleNamespace, UnionType
from typing import Any, BinaryIO

import jax
import numpy as np
import pytensor
import scipy
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.graph import Constant, Op, Type
from pytensor.graph.rewriting.basic import FromFunctionNodeRewriter, OpToRewriterTracker, Rewriter
from pytensor.graph.utils import Scratchpad
from pytensor.misc.frozendict import frozendict
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.type import TensorType

from jaxlinker.numerics.cpu.device import platform
from jaxlinker.pytensor import lookup

# Their files join the digest. Anyone else's code could change unnoticed, so it gets no digest.
_WATCHED = ("jaxlinker", "pytensor", "pymc", "pymc_extras")
_KNOWN = {*_WATCHED, *"numpy scipy builtins types collections copyreg functools _operator".split()}
# Reading "blas" flags would start a search for BLAS, and the rewriter stands for "mode".
_SKIPPED_FLAGS = ("blas", "mode", "_")
_PLAIN = {str, bool, int, float, type(None)}
# By the id of each part that was met: the part, which keeps that id in use, and its digest.
Digests = dict[int, tuple[object, int]]


def fingerprint(graph: object, rewriter: Rewriter | None) -> str:
    """Return the digest of a flat graph and its rewriter, or raise if it can have none."""
    config = pytensor.config
    flags = {
        name: getattr(config, name) for name in dir(config) if not name.startswith(_SKIPPED_FLAGS)
    }
    facts = (
        [sys.version, np.__version__, scipy.__version__, jax.__version__, _sources()],
        [platform(), sorted(map(_name, lookup.registered_by_others()))],
        [item for item in flags.items() if type(item[1]) in _PLAIN],
        _rewriter_digest(rewriter, {}),
    )
    return digest_of((repr(facts), graph))


def require_known_lowerings() -> None:
    """Raise if a graph's digest does not identify its compiled code.

    That is so if a user has registered a lowering, whose code is in no digest, for a known Op.
    """
    for cls in lookup.registered_by_others():
        lowering = lookup.find(cls)
        if _package(cls) in _KNOWN and _package(lowering) not in _WATCHED:
            raise LookupError(f"the lowering of {_name(cls)} may differ in another process")


def digest_of(value: object) -> str:
    """Return the digest of data or of parts of a graph, or raise if they can have none."""
    return _digest(value, {}).hex()


def _digest(value: object, found: Digests) -> bytes:
    digest = hashlib.sha256()
    _Describer(SimpleNamespace(write=digest.update), value, found).dump(value)
    return digest.digest()


@functools.cache
def _sources() -> str:
    """Describe the watched packages' files: a version number outlives many edits."""
    digest = hashlib.sha256()
    for spec in filter(None, map(find_spec, _WATCHED)):
        for folder, inner, names in os.walk(os.path.dirname(spec.origin or "")):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            for name in sorted(names):
                status = os.stat(f"{folder}/{name}")
                digest.update(f"{name} {status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()


def _name(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}"


def _package(code: object) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _known_name(code: Any) -> str:
    if _package(code) not in _KNOWN:
        raise LookupError(f"{_name(code)} may differ in another process")
    return _name(code)


def _is(value: object, *bases: type) -> bool:
    """``isinstance``, which for an abstract base would first search all its subclasses."""
    return any(map(type(value).__mro__.__contains__, bases))


def _rewriter_digest(part: object, found: Digests) -> int:
    """Return a digest of a rewriter, which cannot be pickled, or of a part of one."""
    if type(part) in _PLAIN:
        return int.from_bytes(repr(part).encode())
    if id(part) not in found:
        found[id(part)] = part, 0  # For a part that leads back to itself.
        if _is(part, Op, Type, Constant, np.ndarray):
            digest = _digest(part, found)
        else:
            members = [_rewriter_digest(member, found) for member in _members(part)]
            members = sorted(members) if isinstance(part, set | frozenset | dict) else members
            name = _known_name(part if _is(part, FunctionType, type) else type(part))
            digest = hashlib.sha256(f"{name}{[*map(hex, members)]}".encode()).digest()
        found[id(part)] = part, int.from_bytes(digest)
    return found[id(part)][1]


def _members(part: Any) -> Iterable[object]:
    # The rest of these two only chooses the nodes to look at.
    if type(part) is FromFunctionNodeRewriter:
        return [part.fn]
    if type(part) is OpToRewriterTracker:
        return [frozenset(part.get_rewriters())]
    if _is(part, Rewriter):
        fields = (x for name, x in vars(part).items() if name not in ("pre_profile", "__doc__"))
        return [*fields, *(part if isinstance(part, list) else ())]
    if isinstance(part, dict):
        return part.items()
    if isinstance(part, list | tuple | set | frozenset):
        return part
    if isinstance(part, FunctionType):
        return [cell.cell_contents for cell in part.__closure__ or ()]
    if _is(part, type, Mode, UnionType):  # A mode's rewrites are here already.
        return ()
    return part.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[:3]


class GraphPickler(pickle.Pickler):
    """Leaves out the private caches of Ops, which they can rebuild, and which hold closures."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        if _is(value, OpFromGraph):
            state = vars(value) | {"_lop_op_cache": {}, "_rop_op_cache": None, "_fn": None}
        elif _is(value, Scan):
            state = vars(value) | {"_fn": None, "t_call": 0, "t_fn": 0}
        elif _is(value, CAReduce):
            state = {name: field for name, field in vars(value).items() if name != "_ufunc"}
        else:
            return NotImplemented
        return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]


class _Describer(GraphPickler):
    """Leaves out what differs between equal graphs, such as the lines that built them."""

    def __init__(self, file: Any, root: object, found: Digests) -> None:
        super().__init__(file)
        self.root, self.found = root, found

    def persistent_id(self, value: Any) -> int | None:
        """Replace a part by a digest of its value. Pickle would also record its identity."""
        kind = type(value)
        if kind is str or (kind is tuple and _PLAIN.issuperset(map(type, value))):
            return int.from_bytes(repr(value).encode())
        if kind is TensorType:
            return int.from_bytes(f"{value.dtype}{value.shape}".encode())
        if value is self.root or not _is(value, Op, Type, Constant):
            return None
        if id(value) not in self.found:
            self.found[id(value)] = value, int.from_bytes(_digest(value, self.found))
        return self.found[id(value)][1]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type):
            _known_name(value)
        elif isinstance(value, Scratchpad):
            return dict, (vars(value) | {"trace": None, "values_eq_approx": None},)
        elif type(value) is frozendict:  # Hashed yet or not.
            return dict, (dict(value),)
        elif isinstance(value, Constant):
            return tuple, ([type(value), value.type, value.data, value.name, value.tag],)
        elif type(value) is np.ndarray and value.dtype.kind in "biufc":  # Writable or not.
            return tuple, ([value.shape, value.dtype.str, value.tobytes()],)
        elif _is(value, Op) and type(value).__reduce__ is not object.__reduce__:
            return tuple, ([type(value), vars(value)],)  # It may pickle a user's code as a name.
        return super().reducer_override(value)
