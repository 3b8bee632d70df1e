"""Cache objects, such as the KV caches of Hugging Face models, as pytrees of tensors.

PyTorch's pytree registry has one entry for a class, and that belongs to the class's own library. So
a cache is wrapped in a `Held` for export. JAX must know the class itself, to carry a cache
through a loop.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import torch

from jaxlinker.linker.export.trees import Cache
from jaxlinker.pickles import Portable
from jaxlinker.torch.capture.modes import Tree
from jaxlinker.torch.upstream import pytree

_HUGGING_FACE = "transformers.cache_utils"
# The classes of plain objects that hold tensors inside a cache.
_parts: set[type] = set()


@lru_cache(maxsize=1024)
def _is_cache_class(cls: type) -> bool:
    if any(base.__module__ == _HUGGING_FACE for base in cls.__mro__):
        return not hasattr(cls, "__setitem__")
    return any(base.__name__.endswith("Cache") for base in cls.__mro__) and _is_plain(cls)


def _is_plain(cls: type) -> bool:
    is_special = issubclass(cls, torch.nn.Module | torch.Tensor | dict | tuple | list | type)
    return cls.__dictoffset__ != 0 and not is_special and cls not in pytree.SUPPORTED_NODES


def _holds_tensors(x: object, depth: int = 3) -> bool:
    if isinstance(x, torch.Tensor) or depth == 0 or not _is_plain(type(x)):
        return isinstance(x, torch.Tensor)
    return any(_holds_tensors(part, depth - 1) for part in pytree.tree_leaves(vars(x)))


def is_cache(x: object) -> bool:
    """Whether `x` is a cache of `transformers`, or of a plain class whose name ends in Cache."""
    return type(x) in _parts or _is_cache_class(type(x))  # type: ignore[arg-type]


def _is_child(x: object) -> bool:
    # JAX fills trees with bare objects to compare them.
    return hasattr(x, "shape") or is_cache(x) or type(x) is object


@dataclass(frozen=True, eq=False, repr=False)
class _CacheSpec(Portable):
    """The static part of a cache. `leaves` has Ellipsis for each array and inner cache."""

    pickled_as = "form of a cache"

    cls: type
    spec: pytree.TreeSpec
    leaves: tuple[object, ...]
    names: tuple[str, ...]
    text: str

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CacheSpec) and (self.cls, self.text) == (other.cls, other.text)

    def __hash__(self) -> int:
        return hash(self.text)

    def unflatten(self, children: Iterable[object]) -> object:
        rest = iter(children)
        cache: object = object.__new__(self.cls)  # Constructors take only tensors.
        leaves = [next(rest) if x is ... else x for x in self.leaves]
        vars(cache).update(self.spec.unflatten(leaves))
        return cache


def _flatten(cache: object) -> tuple[list[object], _CacheSpec]:
    found, spec = pytree.tree_flatten_with_path(dict(sorted(vars(cache).items())), is_cache)
    _parts.update(type(x) for _, x in found if not _is_child(x) and _holds_tensors(x))
    leaves = tuple(... if _is_child(x) else x for _, x in found)
    children = [(path, x) for (path, x), leaf in zip(found, leaves) if leaf is ...]
    for _, x in children:
        if is_cache(x):
            register(type(x))
    paths: list[Any] = [path for path, _ in children]
    names = tuple(path[0].key + pytree.keystr(path[1:]) for path in paths)
    text = f"{type(cache).__name__}({spec.unflatten(leaves)})"
    return [x for _, x in children], _CacheSpec(type(cache), spec, leaves, names, text)


def register(cls: type) -> None:
    """Make a class of caches a pytree of JAX, unless it is one."""
    if not jax.tree_util.is_tree_node(cls):
        jax.tree_util.register_pytree_node(cls, _flatten, _CacheSpec.unflatten)


@dataclass
class Held(Portable):
    """A cache as a pytree of PyTorch. A pickled `TreeSpec` names this class: it cannot move."""

    form: _CacheSpec
    children: list[object]

    def __getitem__(self, name: str) -> object:
        """PyTorch's guards name a child in this way."""
        return self.children[self.form.names.index(name)]


pytree.register_pytree_node(
    Held,
    lambda cache: (cache.children, cache.form),
    lambda children, form: Held(form, list(children)),
    serialized_type_name="jaxlinker.Held",
    flatten_with_keys_fn=lambda cache: (
        list(zip(map(pytree.MappingKey, cache.form.names), cache.children)),
        cache.form,
    ),
)


def _wrapped(x: object) -> object:
    if not is_cache(x):
        return x
    register(type(x))
    children, form = _flatten(x)
    return Held(form, list(map(_wrapped, children)))


def _unwrapped(x: object) -> object:
    if not isinstance(x, Held):
        return x
    register(x.form.cls)
    return x.form.unflatten(map(_unwrapped, x.children))


def caches_in(tree: object) -> list[object]:
    return list(filter(is_cache, pytree.tree_leaves(tree, is_cache)))


def wrap(tree: Tree) -> Tree:
    """Return a tree with a `Held` for each cache."""
    return pytree.tree_map(_wrapped, tree, is_leaf=is_cache) if caches_in(tree) else tree


def _replaced(tree: Tree, replace: Callable[[object], object]) -> Tree:
    def is_wrapped(x: object) -> bool:
        return isinstance(x, Held)

    has_caches = any(map(is_wrapped, pytree.tree_leaves(tree, is_wrapped)))
    return pytree.tree_map(replace, tree, is_leaf=is_wrapped) if has_caches else tree


def unwrap(tree: Tree) -> Tree:
    """The inverse of `wrap`. The caches are new objects."""
    return _replaced(tree, _unwrapped)


def _stored(x: object) -> object:
    if not isinstance(x, Held):
        return x
    arrays, forms = dict[str, object](), [x.form.text]
    for name, child in zip(x.form.names, map(_stored, x.children)):
        if isinstance(child, Cache):
            arrays |= {f"{name}.{key}": array for key, array in child.items()}
            forms.append(child.form)
        else:
            arrays[name] = child
    return Cache(arrays.items(), ", ".join(forms))


def for_a_file(tree: Tree) -> Tree:
    """Return a tree with a `Cache`, which needs none of the model's classes, for each `Held`."""
    return _replaced(tree, _stored)


def positions_inside(spec: pytree.TreeSpec) -> dict[int, str]:
    """Map the position of each leaf inside a `Held` to the name of the cache's class."""
    found: dict[int, str] = {}
    start = 0
    for child in spec.children():
        inner = positions_inside(child)
        if child.type is Held:
            inner = dict.fromkeys(range(child.num_leaves), child.context.cls.__name__)
        found |= {start + position: name for position, name in inner.items()}
        start += child.num_leaves
    return found


def not_returned(name: str) -> NotImplementedError:
    """Return the error for a change to a cache that would be lost."""
    return NotImplementedError(
        f"The module changes the {name} that it is given, but a compiled call makes a new one: "
        'return the cache, or use torch.compile(module, backend="jaxlinker")'
    )


def map_pairs(fn: Callable[..., jax.Array], given: object, results: Tree) -> Tree:
    """Apply ``fn(old, new)`` to the arrays of each result cache with a given one's structure."""
    by_structure = {jax.tree.structure(x): x for x in caches_in(given)}

    def changed(x: object) -> object:
        old = by_structure.get(jax.tree.structure(x)) if is_cache(x) else None
        return x if old is None else jax.tree.map(fn, old, x)

    return pytree.tree_map(changed, results, is_leaf=is_cache) if by_structure else results
