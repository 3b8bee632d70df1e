"""The nesting of arguments and results, as JSON.

A description is ``{"array": position}``, ``{"fixed": value}``, or a container with "kind", "items"
and, if it has them, "keys", a class's "name", a cache's "form" and a mapping's "attributes".
"""

import dataclasses
import itertools
import re
from collections import namedtuple
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxlinker.errors import ExportError
from jaxlinker.lowering.values import Value, is_traced, to_host
from jaxlinker.numerics.sparse import SparseMatrix

# The types of the values that a description holds as they are.
PLAIN = (type(None), bool, int, float, str)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A placeholder for one of a program's flat inputs or outputs."""

    position: int
    dtype: str | None = None


class Record(dict[Any, Value]):
    """Replaces a mapping or dataclass, whose class a file does not hold. Keys are attributes."""

    def __getattr__(self, name: str) -> Value:
        if name not in self:
            raise AttributeError(name)
        return self[name]


jax.tree_util.register_pytree_node(
    Record, lambda r: (list(r.values()), tuple(r)), lambda keys, values: Record(zip(keys, values))
)


class Cache(Record):
    """Replaces a model's cache by its arrays. `form` is the text of all else that it held."""

    def __init__(self, arrays: Iterable[tuple[str, object]] = (), form: str = "") -> None:
        super().__init__(arrays)
        self.form = form


jax.tree_util.register_pytree_node(
    Cache,
    lambda cache: (list(cache.values()), (tuple(cache), cache.form)),
    lambda static, values: Cache(zip(static[0], values), static[1]),
)


class Annotated(dict[object, object]):
    """An argument's entries. The program holds only for these plain `attributes` beside them."""

    @property
    def attributes(self) -> dict[str, object]:
        raise NotImplementedError


def _fields(value: object) -> Mapping[str, object] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def describe(value: Value) -> dict[str, object]:
    """Describe a tree that has a Leaf for each array."""
    if isinstance(value, Leaf):
        return {"array": value.position}
    if type(value) in PLAIN:
        return {"fixed": value}
    head: dict[str, object]
    if isinstance(value, SparseMatrix):
        head = {"kind": "sparse", "shape": value.shape, "format": value.format}
        head["index_dtypes"] = value.major.dtype, value.minor.dtype
        value = value.data, value.major, value.minor, value.kept
    elif isinstance(value, Cache):
        head, value = {"kind": "cache", "form": value.form, "keys": list(value)}, value.values()
    elif (fields := _fields(value)) is not None and all(type(key) in PLAIN for key in fields):
        head = {"kind": "dict" if type(value) is dict else "record", "keys": list(fields)}
        if isinstance(value, Annotated):
            head["attributes"] = value.attributes
        value = fields.values()
    elif isinstance(value, tuple) and (keys := getattr(value, "__match_args__", None)):
        head = {"kind": "namedtuple", "name": type(value).__name__, "keys": list(keys)}
    elif isinstance(value, tuple | list):
        head = {"kind": "tuple" if isinstance(value, tuple) else "list"}
    else:
        raise ExportError(
            f"a {type(value).__name__} among the arguments or results cannot be stored: only "
            "arrays, numbers, strings and None can, in tuples, lists, mappings and dataclasses"
        )
    return {**head, "items": list(map(describe, value))}


_named_tuple = lru_cache(namedtuple)


def build(tree: dict[str, Any], arrays: Sequence[Value] | Mapping[int, Value]) -> Value:
    """Return the value that a description stands for."""
    if "items" not in tree:
        return arrays[tree["array"]] if "array" in tree else tree["fixed"]
    kind, items = tree["kind"], [build(item, arrays) for item in tree["items"]]
    if kind == "sparse":
        data, major, minor, kept = items
        matrix = SparseMatrix(data, major, minor, kept, tuple(tree["shape"]), tree["format"])
        is_concrete = isinstance(data, jax.Array) and not is_traced(items)
        return _to_scipy(matrix) if is_concrete else matrix
    if kind == "namedtuple":
        return _named_tuple(tree["name"], tuple(tree["keys"]), rename=True)(*items)
    if kind == "cache":
        return Cache(zip(tree["keys"], items), tree["form"])
    if kind in ("dict", "record"):
        return (dict if kind == "dict" else Record)(zip(tree["keys"], items))
    return tuple(items) if kind == "tuple" else items


def positions(tree: dict[str, Any]) -> list[int]:
    """Return the positions of the arrays in a description."""
    if "array" in tree:
        return [tree["array"]]
    return [position for item in tree.get("items", ()) for position in positions(item)]


def gather(tree: dict[str, Any], value: object, label: str, arrays: dict[int, object]) -> None:
    """Put the arrays of `value` into `arrays` by position, or say how it differs from `tree`."""
    if "array" in tree:
        arrays[tree["array"]] = value
    elif "fixed" in tree:
        if type(value) is not type(tree["fixed"]) or repr(value) != repr(tree["fixed"]):
            raise ValueError(f"{label} is {value!r}, but was exported as {tree['fixed']!r}")
    elif tree["kind"] == "sparse":
        for item, part in zip(tree["items"], _from_scipy(tree, value, label)):
            gather(item, part, label, arrays)
    elif tree["kind"] in ("dict", "record", "cache"):
        if tree["kind"] == "cache":
            _require_form(tree["form"], value, label)
        fields = _fields(value)
        if fields is None or set(fields) != set(tree["keys"]):
            found = f"a {type(value).__name__}" if fields is None else list(fields)
            raise TypeError(f"{label} must have the keys {tree['keys']}, got {found}")
        if "attributes" in tree and type(value) not in (dict, Record):
            for name, fixed in tree["attributes"].items():
                gather({"fixed": fixed}, getattr(value, name, fixed), f"{label}.{name}", arrays)
        for key, item in zip(tree["keys"], tree["items"]):
            gather(item, fields[key], f"{label}[{key!r}]", arrays)
    elif not isinstance(value, tuple | list) or len(value) != len(tree["items"]):
        raise TypeError(f"{label} must be a sequence of length {len(tree['items'])}")
    else:
        for i, item in enumerate(tree["items"]):
            gather(item, value[i], f"{label}[{i}]", arrays)


def _require_form(form: str, value: object, label: str) -> None:
    if not isinstance(value, Cache):
        raise TypeError(
            f"{label} must be a cache that a loaded function has returned, or one from its "
            f"`zeros`, got a {type(value).__name__}"
        )
    if value.form != form:
        found, stored = (re.findall(r"[^,{}]+", text) for text in (value.form, form))
        pairs = itertools.zip_longest(found, stored, fillvalue="nothing")
        new, old = next(((a, b) for a, b in pairs if a != b), (value.form, form))
        raise ValueError(
            f"{label} is a cache with {new.strip()}, but was exported with {old.strip()}: only "
            "the arrays of a cache may change from call to call"
        )


def _to_scipy(matrix: SparseMatrix) -> object:
    import scipy.sparse  # Slow to import, and needed for sparse results only.

    held = to_host(matrix)
    held = held.keep(held.kept)
    kind = getattr(scipy.sparse, f"{held.format}_matrix")
    return kind((held.data, held.minor, held.indptr), held.shape, copy=True)


def _from_scipy(tree: dict[str, Any], value: Any, label: str) -> list[object]:
    shape, layout = tuple(tree["shape"]), tree["format"]
    if not hasattr(value, "asformat") or value.shape != shape:
        raise TypeError(f"{label} must be a SciPy sparse matrix of shape {shape}")
    given = value.asformat(layout)
    held = SparseMatrix.from_compressed(given.data, given.indices, given.indptr, shape, layout)
    return [held.data, *map(np.asarray, (held.major, held.minor), tree["index_dtypes"]), held.kept]


def numbered(values: Sequence[Value]) -> list[Any]:
    """Return pytrees with a numbered `Leaf` in place of each array."""
    positions = itertools.count()
    return jax.tree.map(lambda x: Leaf(next(positions), x.dtype.name), list(values))
