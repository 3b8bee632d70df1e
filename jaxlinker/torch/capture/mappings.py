"""Mappings that PyTorch's pytrees do not know, such as a Hugging Face `BatchEncoding`.

As for a cache, PyTorch's registry is left to the class's own library: export gets an `Items`.
"""

import inspect
import json
from collections import OrderedDict, UserDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NoReturn

from jaxlinker.linker.export.trees import PLAIN, Annotated
from jaxlinker.torch.capture.caches import is_cache
from jaxlinker.torch.capture.modes import Tree
from jaxlinker.torch.upstream import pytree

# A class, the attributes of its instance that are plain values, and the names of the others.
# An export bakes in the plain ones. They are JSON, which tells 1 from 1.0 and 0.0 from -0.0.
_Form = tuple[type | None, str, tuple[str, ...]]
_USES = "getattribute bool call contains eq float getitem hash index iter len neg str"
_OPERATORS = "add and floordiv ge gt le lt matmul mod mul or pow sub truediv"


def _unreadable(label: str) -> object:
    """Return what stands for an attribute that no export can hold. Any use of it raises."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(
            f"The module uses {label}, but only numbers, strings and None reach it as the "
            "attributes of a mapping: pass the value as an entry, or as an argument of its own"
        )

    names = [*_USES.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))]
    return type(label, (), {f"__{name}__": refuse for name in names})()


@lru_cache
def _slots(cls: type) -> list[str]:
    """Return the attributes that are not in ``__dict__``, such as a `default_factory`."""
    return [name for name, _ in inspect.getmembers(cls, inspect.ismemberdescriptor)]


def _form_of(x: Mapping[object, object]) -> _Form:
    attributes = dict(getattr(x, "__dict__", {}))
    for name in _slots(type(x)):
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(x, name)
    if isinstance(x, UserDict):
        del attributes["data"]
    plain = {name: value for name, value in attributes.items() if type(value) in PLAIN}
    return type(x), json.dumps(plain), tuple(name for name in attributes if name not in plain)


class Items(Annotated):
    """A mapping as a pytree of PyTorch. A pickled `TreeSpec` names this class: it cannot move."""

    def __init__(self, items: Iterable[tuple[object, object]], form: _Form) -> None:
        super().__init__(items)
        self.form = form

    @property
    def attributes(self) -> dict[str, object]:
        return json.loads(self.form[1])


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


def _base(mapping: object) -> Any:
    """Return the class whose methods reach the entries themselves, in their order."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def is_mapping(leaf: object) -> bool:
    """Whether a leaf of a pytree is to be wrapped."""
    return isinstance(leaf, Mapping) and not is_cache(leaf)


def wrap(tree: Tree, as_dicts: bool = False) -> Tree:
    """Return a tree with an `Items` for each such mapping, or else with a plain dict."""

    def wrapped(x: Mapping[object, object]) -> object:
        if as_dicts:
            return {key: wrap(value, as_dicts) for key, value in x.items()}
        if not isinstance(x, UserDict | dict):
            return Items(((key, wrap(value)) for key, value in x.items()), (None, "{}", ()))
        held = x.data if isinstance(x, UserDict) else x
        return Items(((key, wrap(value)) for key, value in _base(held).items(held)), _form_of(x))

    return pytree.tree_map_only(is_mapping, wrapped, tree, is_cache)


def unwrap(tree: Tree) -> Tree:
    """The inverse of `wrap`. What is neither a dict nor a `UserDict` becomes a read-only view."""

    def is_wrapped(x: object) -> bool:
        return type(x) is Items

    def unwrapped(x: Items) -> object:
        (cls, plain, others), items = x.form, {key: unwrap(value) for key, value in x.items()}
        if cls is None:
            return MappingProxyType(items)
        mapping: Any = cls.__new__(cls)  # type: ignore[call-overload]  # `__init__` may need more.
        if isinstance(mapping, UserDict):
            vars(mapping)["data"] = items
        else:
            for key, value in items.items():
                _base(mapping).__setitem__(mapping, key, value)
        unreadable = {name: _unreadable(f"{cls.__name__}.{name}") for name in others}
        for name, value in (json.loads(plain) | unreadable).items():
            object.__setattr__(mapping, name, value)
        return mapping

    if not any(map(is_wrapped, pytree.tree_leaves(tree, is_wrapped))):
        return tree
    return pytree.tree_map_only(is_wrapped, unwrapped, tree, is_wrapped)
