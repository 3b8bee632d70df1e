"""Mappings that PyTorch's pytrees do not know, such as a Hugging Face `BatchEncoding`.

As for a cache, PyTorch's registry is left to the class's own library: export gets an `Items`.
"""

from collections import OrderedDict, UserDict
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from jaxlinker.torch.capture.caches import is_cache
from jaxlinker.torch.capture.modes import Tree
from jaxlinker.torch.upstream import pytree

_PLAIN = bool, int, float, str, type(None)
# A class, and those attributes of its instance that are plain values, which an export bakes in.
_Form = tuple[type | None, tuple[tuple[str, object], ...]]


class Items(dict[object, object]):
    """A mapping as a pytree of PyTorch. A pickled `TreeSpec` names this class: it cannot move."""

    def __init__(self, items: Iterable[tuple[object, object]], form: _Form) -> None:
        super().__init__(items)
        self.form = form


pytree.register_pytree_node(
    Items,
    lambda x: (list(x.values()), (tuple(x), x.form)),
    lambda values, context: Items(zip(context[0], values), context[1]),
    serialized_type_name="jaxlinker.Items",
    flatten_with_keys_fn=lambda x: (
        [(pytree.MappingKey(key), value) for key, value in x.items()],
        (tuple(x), x.form),
    ),
)


def is_mapping(leaf: object) -> bool:
    """Whether a leaf of a pytree is to be wrapped."""
    return isinstance(leaf, Mapping) and not is_cache(leaf)


def wrap(tree: Tree, as_dicts: bool = False) -> Tree:
    """Return a tree with an `Items` for each such mapping, or else with a plain dict."""

    def wrapped(x: Mapping[object, object]) -> object:
        cls: type | None = None
        items: Iterable[tuple[object, object]] = x.items()
        if isinstance(x, UserDict | dict) and not as_dicts:
            cls, items = type(x), dict.items(x.data if isinstance(x, UserDict) else x)
        items = [(key, wrap(value, as_dicts)) for key, value in items]
        attributes = getattr(x, "__dict__", {}).items() if cls else ()
        plain = tuple((name, value) for name, value in attributes if type(value) in _PLAIN)
        return dict(items) if as_dicts else Items(items, (cls, plain))

    return pytree.tree_map_only(is_mapping, wrapped, tree, is_cache)


def unwrap(tree: Tree) -> Tree:
    """The inverse of `wrap`. What is neither a dict nor a `UserDict` becomes a read-only view."""

    def is_wrapped(x: object) -> bool:
        return type(x) is Items

    def unwrapped(x: Items) -> object:
        (cls, attributes), items = x.form, {key: unwrap(value) for key, value in x.items()}
        if cls is None:
            return MappingProxyType(items)
        mapping: Any = cls.__new__(cls)  # type: ignore[call-overload]  # `__init__` may need more.
        if isinstance(mapping, UserDict):
            vars(mapping)["data"] = items
        else:
            base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
            for key, value in items.items():
                base.__setitem__(mapping, key, value)
        if attributes:
            vars(mapping).update(attributes)
        return mapping

    if not any(map(is_wrapped, pytree.tree_leaves(tree, is_wrapped))):
        return tree
    return pytree.tree_map_only(is_wrapped, unwrapped, tree, is_wrapped)
