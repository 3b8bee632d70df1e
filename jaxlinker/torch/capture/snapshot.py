"""The Python values that a module's code can read, which an export bakes in as constants.

The search starts at the module and follows the names in its code, through attributes, containers,
closures and globals. It cannot see what only C code holds, such as the position of an iterator.
"""

from __future__ import annotations

import argparse
import enum
import hashlib
import random
import sys
from collections import ChainMap, Counter, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Collection, Container, Mapping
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
from jaxlinker.torch.capture import bytecode, generators
from jaxlinker.torch.run.tensors import span_of, to_numpy

_NUMBERS = (bool, int, float, complex, np.generic)
_PLAIN = (*_NUMBERS, str, bytes, type(None), enum.Enum, range, slice, PurePath)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_FRAMEWORKS = {"torch", "numpy", "jax", "jaxlib", "jaxlinker", "sympy", *sys.stdlib_module_names}
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
# Attributes that Python and PyTorch read although the module's code does not name them.
_IMPLIED = (
    "forward", "backward", "setup_context", "training", "_forward_hooks", "_forward_pre_hooks",
    "_backward_hooks", "_backward_pre_hooks", "__call__", "__getattr__", "__getattribute__",
    "__getitem__", "__iter__", "__enter__", "__len__", "__bool__", "__contains__", "__int__",
    "__float__", "__index__", "__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__", "__neg__",
    *(f"__{side}{name}__" for side in ("", "r") for name in _ARITHMETIC),
)  # fmt: skip
# Classes of frameworks that hold a user's values, and whose own code is not searched for names.
_HOLDERS = (Distribution, Transform, UserDict, UserList, ChainMap)
_LRU_CACHE = type(lru_cache(len))
# A constructor has run already, and a recurrent layer lists its weights a second time.
_SKIPPED = ("__init__", "_flat_weights", "_flat_weight_refs")
# With one of these, code may read an attribute that it does not name.
_DYNAMIC_ACCESS = {"getattr", "vars", "__dict__", "asdict"}
# A write through `.data` leaves a tensor's version counter alone, so its values are compared too:
# all if there are at most `_COMPARED`, and otherwise `_SAMPLED` evenly spaced ones.
_COMPARED = 16384
_SAMPLED = 256


class Entry(NamedTuple):
    """A value, the code's name for it or for its container, and a fingerprint to compare it by.

    `is_data` says that the `fingerprint` comes from its content, and not from its identity.
    """

    value: object
    name: str
    fingerprint: object
    is_data: bool


class _Attributes:
    """An object's attributes as items, for one without a ``__dict__`` to write to."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> object:
        if isinstance(self._owner, type):
            return vars(self._owner)[name]
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._owner, name, value)


class Snapshot:
    """What the code of `root` can read now, by path.

    `weights` has the ids of the tensors whose values a program takes from its state. `substitutes`
    maps the ids of modules to others that are read instead. Paths in `ignored` are left out.
    """

    def __init__(
        self,
        root: torch.nn.Module,
        weights: Collection[int] = (),
        substitutes: Mapping[int, torch.nn.Module] | None = None,
        ignored: Collection[str] = (),
    ) -> None:
        self.found: dict[str, Entry] = {}
        # The values whose fingerprints hold an address, and so mean nothing to another process.
        self.opaque: dict[str, object] = {}
        self._weights, self._substitutes, self._ignored = weights, substitutes or {}, ignored
        # Parallel lists, for a fast check that ``holder[key] is value`` still holds.
        self._holders: list[Any] = []
        self._keys: list[object] = []
        self._values: list[object] = []
        self._containers: list[Collection[object]] = []
        self._contents: list[list[object]] = []
        # Functions that read the content of an array or a generator.
        self._probes: list[Callable[[], object]] = []
        self._undo: list[Callable[[], object]] = []
        # Each code object, and whether it belongs to an installed package.
        self._codes: dict[CodeType, bool] = {}
        self._seen: dict[int, tuple[str, object]] = {}
        self._names = set(_IMPLIED)
        self._reads_any = False
        self._namesakes = Counter[str]()
        # The attributes that no code has named yet: holder, prefix, and whether of an instance.
        self._waiting: dict[str, list[tuple[object, str, bool]]] = defaultdict(list)
        self._pending: deque[tuple[object, str, str]] = deque([(root, "", "")])
        self._pending.append((upstream.global_hooks(), "the global hooks", ""))
        with upstream.untraced():
            while self._pending:
                self._visit(*self._pending.popleft())
            self._readings = list(map(call, self._probes))
        self._lengths = list(map(len, self._containers))
        # None of these may keep the root alive.
        del self._seen, self._waiting, self._substitutes, self.found[""]

    def is_current(self) -> bool:
        """Whether nothing has been changed or replaced since. This is quick."""
        try:
            return (
                list(map(len, self._containers)) == self._lengths  # Before a defaultdict is asked.
                and all(map(is_, map(getitem, self._holders, self._keys), self._values))
                and list(map(call, self._probes)) == self._readings
            )
        except (LookupError, AttributeError, ValueError):  # It was deleted.
            return False

    def fingerprints(self) -> dict[str, object]:
        """Return the fingerprints by path. They are equal if the code cannot tell a difference."""
        return {path: found.fingerprint for path, found in self.found.items()}

    def changes(self, earlier: Snapshot) -> dict[str, Entry]:
        """Return what is new or different since an `earlier` snapshot."""
        before = earlier.fingerprints()
        return {path: x for path, x in self.found.items() if before.get(path) != x.fingerprint}

    def restore(self) -> None:
        """Undo all changes since the snapshot, except writes into tensors."""
        for container, content in zip(self._containers, self._contents):
            _restore_container(container, content)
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

    def names(self, name: str) -> bool:
        """Whether the code has this name or string."""
        return name in self._names

    def is_write_only(self, name: str) -> bool:
        """Whether the code does nothing with a name but assign to it, ``+=`` or ``append``."""
        uses = [use for code in self._codes for use in bytecode.write_only_uses(code, name)]
        return bool(uses) and all(uses)

    @cached_property
    def asks_for_types(self) -> bool:
        """Whether code that is not an installed library's calls `type`."""
        return any(map(bytecode.calls_type, self.users_code()))

    def users_code(self) -> list[CodeType]:
        """Return the code that was found, except that of installed libraries."""
        return [code for code, is_installed in self._codes.items() if not is_installed]

    def _visit(self, value: object, path: str, name: str) -> None:
        value = self._substitutes.get(id(value), value)
        fingerprint: object
        if isinstance(value, (*_PLAIN, *_OF_TORCH)):
            if isinstance(value, str) and value.isidentifier():
                self._add_name(value)
            self.found[path] = Entry(value, name, repr(value), True)
            return
        if id(value) in self._seen:
            first = self._seen[id(value)][0]
            if isinstance(value, torch.Tensor):
                self.found[path] = Entry(value, name, (first, self.found[first].fingerprint), False)
                if first in self.opaque:
                    self.opaque[path] = first
            else:
                self.found[path] = Entry(None, name, first, False)
            return
        self._seen[id(value)] = path, value
        if isinstance(value, torch.Tensor):
            self.found[path] = Entry(value, name, self._tensor(value, path), False)
        elif (fingerprint := self._data(value, path, name)) is not None:
            self.found[path] = Entry(None, name, (type(value), fingerprint), True)
        else:
            self.found[path] = Entry(None, name, self._object(value, path, name), False)

    def _tensor(self, x: torch.Tensor, path: str) -> object:
        is_dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized)
        is_readable = is_dense and not upstream.is_fake(x)
        if is_readable and id(x) in self._weights:
            self._probes.append(partial(upstream.has_backward_hooks, x))
            self._save_container(vars(x))
            self._attributes(vars(x), vars(x), f"{path}.", True)
            return x.dtype, x.shape, type(x), upstream.has_backward_hooks(x)
        self.opaque[path] = x
        if not is_readable or x.is_meta or torch.nn.parameter.is_lazy(x):
            return id(x)
        is_whole = x.is_cpu and x.numel() <= _COMPARED  # Then an equal one may take its place.
        probe = TensorProbe(x, _COMPARED if is_whole else _SAMPLED)
        self._probes.append(probe)
        *version, content = probe()
        return x.dtype, x.shape, _digest(content), None if is_whole else tuple(version)

    def _data(self, value: object, path: str, name: str) -> object:
        """Return the fingerprint of a container, an array or a generator, or else None."""
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._probes.append(value.tobytes)
            self._undo.append(partial(_restore_array, value, value.copy()))
            return value.dtype, value.shape, _digest(value.tobytes())
        if isinstance(value, generators.KINDS) and not isinstance(value, random.SystemRandom):
            self._probes.append(partial(generators.pickled_state, value))
            self._undo.append(partial(generators.set_state, value, generators.state_of(value)))
            return _digest(generators.pickled_state(value))
        if isinstance(value, set | frozenset):
            if isinstance(value, set):
                self._save_container(value)
                self._probes.append(value.copy)
            return frozenset(value)
        if isinstance(value, dict | list | deque | tuple):
            if not isinstance(value, tuple):
                self._save_container(value)
            keys = list(value if isinstance(value, dict) else range(len(value)))
            for key in keys:
                self._follow(value, key, f"{path}[{key!r}]", name)
            if hasattr(value, "__dict__") and _package(type(value)) not in _FRAMEWORKS:
                self._instance(value, path)
            return tuple(keys) if isinstance(value, dict) else len(keys)
        return None

    def _object(self, value: object, path: str, name: str) -> object:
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
        if isinstance(value, _LRU_CACHE):
            self._undo.append(partial(_clear_if_grown, value, value.cache_info().misses))
            return parts("__wrapped__")
        if isinstance(value, property):
            return parts("fget")
        if isinstance(value, cached_property):
            return parts("func")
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
            self._save_container(vars(value))
            for key in vars(value):
                self._follow(vars(value), key, f"{path}.{key}", key)
        is_searched = isinstance(value, torch.nn.Module | SimpleNamespace | argparse.Namespace)
        if is_searched or _package(type(value)) not in _FRAMEWORKS or _is_hook(value):
            return self._instance(value, path)
        self.opaque[path] = value  # This also keeps it alive, so that its id is not reused.
        return type(value), id(value)

    def _instance(self, value: object, path: str) -> object:
        prefix = f"{path}." if path else ""
        cls = type(value)
        self._class(cls)
        for base in cls.__mro__ if hasattr(cls, "__slots__") else ():
            slots = [n for n, x in vars(base).items() if isinstance(x, MemberDescriptorType)]
            slots = [n for n in slots if hasattr(value, n)]
            self._attributes(_Attributes(value), slots, prefix, True)
        if not isinstance(attributes := getattr(value, "__dict__", None), dict):
            self.opaque[path] = value
            return cls, id(value)
        self._save_container(attributes)
        if not isinstance(value, torch.nn.Module):
            self._attributes(attributes, attributes, prefix, True)
            return cls
        parts = upstream.parts_of(value)
        names = [name for name, x in attributes.items() if not any(x is part for part in parts)]
        self._attributes(attributes, names, prefix, True)
        for part in parts:
            self._save_container(part)
            for name in part:
                self._follow(part, name, prefix + name, name)
        return cls, tuple(parts[0])

    def _class(self, cls: type) -> None:
        for base in cls.__mro__:
            is_layer = issubclass(base, torch.nn.Module) and base is not torch.nn.Module
            if _package(base) in _FRAMEWORKS and not is_layer:
                continue
            if -id(base) not in self._seen:  # Negative, to differ from the class as a value.
                self._seen[-id(base)] = "", base
                name = f"{base.__module__}.{base.__qualname__}"
                self._namesakes[name] += 1  # The classes that one function makes have one name.
                prefix = name + "'" * (self._namesakes[name] - 1) + "."
                self._attributes(_Attributes(base), vars(base), prefix)

    def _function(self, function: FunctionType, path: str) -> object:
        code, scope = function.__code__, function.__globals__
        module = str(scope.get("__name__"))
        is_framework = module.partition(".")[0] in _FRAMEWORKS
        is_installed = is_framework or _is_installed(code.co_filename)
        self._codes.update(dict.fromkeys(bytecode.nested(code), is_installed))
        names = bytecode.names_in(code)
        for name in names:
            self._add_name(name)
        if not (is_installed or self._reads_any or _DYNAMIC_ACCESS.isdisjoint(names)):
            self._reads_any = True  # From now on every attribute of an instance counts.
            for name, entries in self._waiting.items():
                for holder, prefix, _ in (entry for entry in entries if entry[2]):
                    self._follow(holder, name, prefix + name, name)
                entries[:] = [entry for entry in entries if not entry[2]]
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # It is empty.
                self._follow(_Attributes(cell), "cell_contents", f"{path}.{name}", name)
        if not is_installed:
            for name in ("__defaults__", "__kwdefaults__"):
                self._follow(_Attributes(function), name, f"{path}.{name}", name)
        if is_framework:
            return code
        named = names if is_installed else bytecode.globals_in(code)
        for name in filter(scope.__contains__, named):
            # A library's own tables and caches are many, and no concern of its users.
            if not is_installed or isinstance(scope[name], (FunctionType, _LRU_CACHE, *_NUMBERS)):
                self._follow(scope, name, f"{module}.{name}", name)
        return code

    def _attributes(
        self, holder: object, names: Collection[str], prefix: str, of_instance: bool = False
    ) -> None:
        """Visit each attribute as soon as some code is found to name it."""
        for name in list(names):
            if name in _SKIPPED or not isinstance(name, str):
                continue
            if name in self._names or (of_instance and self._reads_any):
                self._follow(holder, name, prefix + name, name)
            else:
                self._waiting[name].append((holder, prefix, of_instance))

    def _add_name(self, name: str) -> None:
        self._names.add(name)
        for holder, prefix, _ in self._waiting.pop(name, ()):
            self._follow(holder, name, prefix + name, name)

    def _follow(self, holder: Any, key: object, path: str, name: str) -> None:
        if path in self._ignored:
            return
        value = holder[key]
        self._pending.append((value, path, name))
        if not isinstance(holder, tuple):
            self._holders.append(holder)
            self._keys.append(key)
            self._values.append(value)

    def _save_container(self, container: Collection[object]) -> None:
        self._containers.append(container)
        self._contents.append(list(container.items() if isinstance(container, dict) else container))


class TensorProbe:
    """Detects writes to a tensor: by its version counter, and for `.data` by `count` entries."""

    def __init__(self, x: torch.Tensor, count: int) -> None:
        self._x = x
        self._address = x.data_ptr()
        self._has_version = not x.is_inference()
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


def _restore_array(array: np.ndarray, old: np.ndarray) -> None:
    if array.tobytes() != old.tobytes():
        array[...] = old


def _clear_if_grown(function: Any, misses: int) -> None:
    """Empty an ``lru_cache`` that has new entries, which may hold the fake tensors of a trace."""
    if function.cache_info().misses != misses:
        function.cache_clear()


def _restore_container(container: Any, content: list[Any]) -> None:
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


def _is_hook(value: object) -> bool:
    return str(type(value).__module__).startswith("torch.nn.utils.")


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename
