"""The Python values that a module's code can read, which an export bakes in.

They are found from the module by the names in its code: through attributes, containers, closures
and globals. What only C code holds, such as the position of an iterator, is out of sight.
"""

from __future__ import annotations

import argparse
import dis
import enum
import hashlib
import random
import sys
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from operator import call, getitem, is_
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributions import Distribution, Transform

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import generators
from jaxlinker.torch.run.tensors import span_of, to_numpy

_NUMBERS = (bool, int, float, complex, np.generic)
_PLAIN = (*_NUMBERS, str, bytes, type(None), enum.Enum, range, slice, PurePath)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_FRAMEWORKS = {"torch", "numpy", "jax", "jaxlib", "jaxlinker", "sympy", *sys.stdlib_module_names}
# What Python and PyTorch look up without a name in the code.
_IMPLIED = (
    "forward", "backward", "setup_context", "training", "_forward_hooks", "_forward_pre_hooks",
    "_backward_hooks", "_backward_pre_hooks", "__call__", "__getattr__", "__getattribute__",
    "__getitem__", "__iter__", "__enter__",
)  # fmt: skip
# Classes of frameworks that hold a user's values, and whose own code is not searched for names.
_HOLDERS = (Distribution, Transform, UserDict, UserList, ChainMap)
_MEMOISED = type(lru_cache(len))
# A constructor has run already, and a recurrent layer lists its own weights once more.
_PASSED_OVER = ("__init__", "_flat_weights", "_flat_weight_refs")
# With one of these, code may read an attribute that it does not name.
_BY_TEXT = {"getattr", "vars", "__dict__", "asdict"}
# A write through `.data` leaves no trace, so the values of a tensor are compared too: all,
# up to the first number, and beyond it the second number of evenly spaced ones.
_COMPARED = 16384
_SAMPLED = 256


class Found(NamedTuple):
    """A value, the name that the code has for it or its container, and what tells it from others.

    `is_data` says that the `mark` comes from its content, and not from its identity.
    """

    value: Any
    name: str
    mark: object
    is_data: bool


class _Attributes:
    """An object's attributes as items, for one without a ``__dict__`` to write to."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        if isinstance(self._owner, type):
            return vars(self._owner)[name]
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


class Snapshot:
    """What the code of `root` can read now, by path.

    The tensors with an id in `own` are weights, whose values a program takes from its state.
    `stand_ins` has modules to read in the place of others, by id. Paths in `ignored` are left out.
    """

    def __init__(
        self,
        root: torch.nn.Module,
        own: Collection[int] = (),
        stand_ins: Mapping[int, torch.nn.Module] | None = None,
        ignored: Collection[str] = (),
    ) -> None:
        self.found: dict[str, Found] = {}
        self._own, self._stand_ins, self._ignored = own, stand_ins or {}, ignored
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        self._probes: list[Callable[[], Any]] = []
        self._undo: list[Callable[[], Any]] = []
        self._codes: dict[CodeType, bool] = {}
        self._seen: dict[int, tuple[str, Any]] = {}
        self._names = set(_IMPLIED)
        self._reads_any = False
        self._waiting: dict[str, list[tuple[Any, str, bool]]] = defaultdict(list)
        self._pending: deque[tuple[Any, str, str]] = deque([(root, "", "")])
        self._pending.append((upstream.global_hooks(), "the global hooks", ""))
        with upstream.untraced():
            while self._pending:
                self._visit(*self._pending.popleft())
            self._readings = list(map(call, self._probes))
        self._lengths = list(map(len, self._containers))
        # None of these may keep the root alive.
        del self._seen, self._waiting, self._stand_ins, self.found[""]

    def holds(self) -> bool:
        """Whether nothing has been changed or replaced since. This is quick."""
        try:
            return (
                list(map(len, self._containers)) == self._lengths  # Before a defaultdict is asked.
                and all(map(is_, map(getitem, self._holders, self._keys), self._values))
                and list(map(call, self._probes)) == self._readings
            )
        except (LookupError, AttributeError, ValueError):  # It was deleted.
            return False

    def marks(self) -> dict[str, object]:
        """Return what two snapshots share if the code cannot tell them apart."""
        return {path: found.mark for path, found in self.found.items()}

    def changes(self, earlier: Snapshot) -> dict[str, Found]:
        """Return what is new or different since an `earlier` snapshot."""
        marks = earlier.marks()
        return {path: x for path, x in self.found.items() if marks.get(path) != x.mark}

    def restore(self) -> None:
        """Undo the changes since, but for writes into tensors."""
        for container, content in zip(self._containers, self._contents):
            _refill(container, content)
        for holder, key, value in zip(self._holders, self._keys, self._values):
            with suppress(LookupError, AttributeError, ValueError):
                if holder[key] is value:
                    continue
            holder[key] = value
        for undo in self._undo:
            undo()

    def reaches(self, ids: Container[int]) -> bool:
        """Whether the code can read a list, a dict or a set with one of these ids."""
        return any(id(container) in ids for container in self._containers)

    def is_only_added_to(self, name: str) -> bool:
        """Whether the code does nothing with a name but assign to it, ``+=`` or ``append``."""
        uses = [use for code in self._codes for use in _uses(code, name)]
        return bool(uses) and all(uses)

    @cached_property
    def asks_for_types(self) -> bool:
        """Whether code that is not an installed library's calls `type`."""
        return any(
            step.opname == "LOAD_GLOBAL" and step.argval == "type"
            for code, is_installed in self._codes.items()
            if not is_installed and "type" in code.co_names
            for step in dis.get_instructions(code)
        )

    def _visit(self, value: Any, path: str, name: str) -> None:
        value = self._stand_ins.get(id(value), value)
        mark: object
        if isinstance(value, (*_PLAIN, *_OF_TORCH)):
            if isinstance(value, str) and value.isidentifier():
                self._name(value)
            self.found[path] = Found(value, name, repr(value), True)
            return
        if id(value) in self._seen:
            first = self._seen[id(value)][0]
            if isinstance(value, torch.Tensor):
                self.found[path] = Found(value, name, (first, self.found[first].mark), False)
            else:
                self.found[path] = Found(None, name, first, False)
            return
        self._seen[id(value)] = path, value
        if isinstance(value, torch.Tensor):
            self.found[path] = Found(value, name, self._tensor(value), False)
        elif (mark := self._data(value, path, name)) is not None:
            self.found[path] = Found(None, name, (type(value), mark), True)
        else:
            self.found[path] = Found(None, name, self._object(value, path, name), False)

    def _tensor(self, x: torch.Tensor) -> object:
        if upstream.is_fake(x) or x.layout is not torch.strided or x.is_nested or x.is_quantized:
            return id(x)
        if id(x) in self._own:
            return x.dtype, x.shape
        if x.is_meta or torch.nn.parameter.is_lazy(x):
            return id(x)
        is_whole = x.is_cpu and x.numel() <= _COMPARED  # Then an equal one may take its place.
        self._probes.append(probe := Reading(x, _COMPARED if is_whole else _SAMPLED))
        *trace, content = probe()
        return x.dtype, x.shape, _digest(content), None if is_whole else tuple(trace)

    def _data(self, value: Any, path: str, name: str) -> object:
        """Return the mark of a container, an array or a generator, and None for anything else."""
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._probes.append(value.tobytes)
            self._undo.append(partial(_rewrite, value, value.copy()))
            return value.dtype, value.shape, _digest(value.tobytes())
        if isinstance(value, generators.KINDS) and not isinstance(value, random.SystemRandom):
            self._probes.append(partial(generators.text_of, value))
            self._undo.append(partial(generators.set_state, value, generators.state_of(value)))
            return _digest(generators.text_of(value))
        if isinstance(value, set | frozenset):
            if isinstance(value, set):
                self._keep(value)
                self._probes.append(value.copy)
            return frozenset(value)
        if isinstance(value, dict | list | deque | tuple):
            if not isinstance(value, tuple):
                self._keep(value)
            keys = list(value if isinstance(value, dict) else range(len(value)))
            for key in keys:
                self._item(value, key, f"{path}[{key!r}]", name)
            if hasattr(value, "__dict__") and _package(type(value)) not in _FRAMEWORKS:
                self._instance(value, path)
            return tuple(keys) if isinstance(value, dict) else len(keys)
        return None

    def _object(self, value: Any, path: str, name: str) -> object:
        def parts(*names: str) -> object:
            self._pending.extend((getattr(value, n), f"{path}.{n}", name) for n in names)
            return type(value)

        if isinstance(value, FunctionType):
            return self._function(value, path)
        if isinstance(value, MethodType):
            return parts("__func__", "__self__")
        if isinstance(value, partial):
            return parts("func", "args", "keywords")
        if isinstance(value, staticmethod | classmethod):
            return parts("__func__")
        if isinstance(value, _MEMOISED):
            self._undo.append(partial(_forget, value, value.cache_info().misses))
            return parts("__wrapped__")
        if isinstance(value, property):
            return parts("fget")
        if isinstance(value, BuiltinFunctionType):
            if isinstance(value.__self__, torch.Tensor | np.ndarray | dict | list):
                parts("__self__")
            return value.__qualname__
        if isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in _FRAMEWORKS:
                self._attributes(vars(value), vars(value), f"{value.__name__}.")
            return value
        if isinstance(value, type):
            self._class(value)
            return value
        if isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
            return type(value)
        if isinstance(value, _HOLDERS):
            self._keep(attributes := vars(value))
            for key in attributes:
                self._item(attributes, key, f"{path}.{key}", key)
        is_open = isinstance(value, torch.nn.Module | SimpleNamespace | argparse.Namespace)
        if is_open or _package(type(value)) not in _FRAMEWORKS or _is_hook(value):
            return self._instance(value, path)
        self._undo.append(lambda: value)  # Its id must not be used again.
        return type(value), id(value)

    def _instance(self, value: Any, path: str) -> object:
        prefix, cls = f"{path}." if path else "", type(value)
        self._class(cls)
        for base in cls.__mro__ if hasattr(cls, "__slots__") else ():
            slots = [n for n, x in vars(base).items() if isinstance(x, MemberDescriptorType)]
            slots = [n for n in slots if hasattr(value, n)]
            self._attributes(_Attributes(value), slots, prefix, True)
        if not isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._undo.append(lambda: value)
            return cls, id(value)
        self._keep(attributes)
        if not isinstance(value, torch.nn.Module):
            self._attributes(attributes, attributes, prefix, True)
            return cls
        parts = upstream.parts_of(value)
        names = [name for name, x in attributes.items() if not any(x is part for part in parts)]
        self._attributes(attributes, names, prefix, True)
        for part in parts:
            self._keep(part)
            for name in part:
                self._item(part, name, prefix + name, name)
        return cls, tuple(parts[0])

    def _class(self, cls: type) -> None:
        for base in cls.__mro__:
            is_layer = issubclass(base, torch.nn.Module) and base is not torch.nn.Module
            if _package(base) in _FRAMEWORKS and not is_layer:
                continue
            if (key := -id(base)) not in self._seen:
                self._seen[key] = "", base
                prefix = f"{base.__module__}.{base.__qualname__}."
                self._attributes(_Attributes(base), vars(base), prefix)

    def _function(self, function: FunctionType, path: str) -> object:
        code, scope = function.__code__, function.__globals__
        module = str(scope.get("__name__"))
        is_framework = module.partition(".")[0] in _FRAMEWORKS
        is_installed = is_framework or _is_installed(code.co_filename)
        self._codes.update(dict.fromkeys(_nested(code), is_installed))
        names = _names_in(code)
        for name in names:
            self._name(name)
        if not (is_installed or self._reads_any or _BY_TEXT.isdisjoint(names)):
            self._reads_any = True
            for name, entries in self._waiting.items():
                for holder, prefix, _ in (entry for entry in entries if entry[2]):
                    self._item(holder, name, prefix + name, name)
                entries[:] = [entry for entry in entries if not entry[2]]
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # It is empty.
                self._item(_Attributes(cell), "cell_contents", f"{path}.{name}", name)
        if not is_installed:
            for name in ("__defaults__", "__kwdefaults__"):
                self._item(_Attributes(function), name, f"{path}.{name}", name)
        named = () if is_framework else names if is_installed else _globals_in(code)
        for name in filter(scope.__contains__, named):
            # A library's own tables and caches are many, and no concern of its users.
            if not is_installed or isinstance(scope[name], (FunctionType, _MEMOISED, *_NUMBERS)):
                self._item(scope, name, f"{module}.{name}", name)
        return code

    def _attributes(
        self, holder: Any, names: Collection[str], prefix: str, of_instance: bool = False
    ) -> None:
        """Visit each attribute as soon as some code is found to name it."""
        for name in list(names):
            if name in _PASSED_OVER or not isinstance(name, str):
                continue
            if name in self._names or (of_instance and self._reads_any):
                self._item(holder, name, prefix + name, name)
            else:
                self._waiting[name].append((holder, prefix, of_instance))

    def _name(self, name: str) -> None:
        self._names.add(name)
        for holder, prefix, _ in self._waiting.pop(name, ()):
            self._item(holder, name, prefix + name, name)

    def _item(self, holder: Any, key: Any, path: str, name: str) -> None:
        if path in self._ignored:
            return
        value = holder[key]
        self._pending.append((value, path, name))
        if not isinstance(holder, tuple):
            self._holders.append(holder)
            self._keys.append(key)
            self._values.append(value)

    def _keep(self, container: Any) -> None:
        self._containers.append(container)
        self._contents.append(list(container.items() if isinstance(container, dict) else container))


class Reading:
    """Tells each write to a tensor, and of those through `.data` the ones to `count` entries."""

    def __init__(self, x: torch.Tensor, count: int) -> None:
        self._x, self._address, self._has_version = x, x.data_ptr(), not x.is_inference()
        self._entries = np.empty(0)
        if x.is_cpu and x.numel():
            span = span_of(x)
            spaced = x.detach().as_strided((span,), (1,))[:: span // count | 1]
            self._entries = to_numpy(x if x.numel() <= count else spaced)

    def __call__(self) -> tuple[int, int, bytes]:
        address = self._x.data_ptr()  # At another address, the old memory may have been freed.
        content = self._entries.tobytes() if address == self._address else b""
        return address, upstream.writes_to(self._x) if self._has_version else 0, content


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()


def _rewrite(array: np.ndarray, old: np.ndarray) -> None:
    if array.tobytes() != old.tobytes():
        array[...] = old


def _forget(memoised: Any, misses: int) -> None:
    """Empty a cache that has taken new entries, which may be the tensors of a trace."""
    if memoised.cache_info().misses != misses:
        memoised.cache_clear()


def _refill(container: Any, content: list[Any]) -> None:
    if isinstance(container, dict):
        if len(container) != len(content) or any(container.get(k) is not x for k, x in content):
            for key in container.keys() - dict(content).keys():
                del container[key]
            for key, value in content:
                container[key] = value
    elif len(container) != len(content) or not all(map(is_, container, content)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _is_hook(value: Any) -> bool:
    return str(type(value).__module__).startswith("torch.nn.utils.")


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """Return the names that code has for globals and attributes, and its strings like those."""
    words = (x for inner in _nested(code) for x in (*inner.co_names, *inner.co_consts))
    return tuple(dict.fromkeys(x for x in words if isinstance(x, str) and x.isidentifier()))


@lru_cache(maxsize=4096)
def _globals_in(code: CodeType) -> tuple[str, ...]:
    """Return the names of globals alone: a script's ``logits`` is not that of ``y.logits``."""
    if not {"globals", "eval"}.isdisjoint(names := _names_in(code)):
        return names
    steps = (step for inner in _nested(code) for step in dis.get_instructions(inner))
    found = (x.argval for x in steps if "GLOBAL" in x.opname or x.opname == "LOAD_NAME")
    return tuple(dict.fromkeys(found))


def _uses(code: CodeType, name: str) -> Iterator[bool]:
    """For each place where code sets or reads a name, yield whether it only sets or adds to it."""
    if name not in (*code.co_names, *code.co_freevars, *code.co_consts):
        return
    steps = list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        if step.argval == name and step.opname == "STORE_ATTR":
            yield True
        if step.argval == name and step.opname.startswith("LOAD") and "CLOSURE" not in step.opname:
            line = step.positions and step.positions.lineno
            rest = [x for x in steps[at + 1 :] if x.positions and x.positions.lineno == line]
            sums = [x for x in rest if x.argrepr == "+="]
            # Of the two sides of a sum, only the left one starts where the sum does.
            is_added_to = bool(sums) and _start(sums[0]) == _start(step)
            yield is_added_to or steps[at + 1].argval in ("append", "extend")


def _start(step: dis.Instruction) -> int | None:
    return step.positions.col_offset if step.positions else None
