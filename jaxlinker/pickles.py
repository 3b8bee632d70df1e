"""Pickles that name no private module or class, so that those stay free to move.

An object is stored as a call of `restore` with a label. The name of this module, `restore`,
`restore_blank` and every label that has been released must stay as they are.
"""

from __future__ import annotations

import copyreg
import importlib
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_FRONT_ENDS = ("pytensor", "torch")
_by_label: dict[str, Callable[..., Any]] = {}
_labels: dict[object, str] = {}


def pickled_as(name: str) -> Callable[[F], F]:
    """Give a label to a class, or to a function that a `Portable`'s ``__reduce__`` returns."""

    def register(maker: F) -> F:
        package = maker.__module__.split(".")[1]
        label = f"{package}: {name}" if package in _FRONT_ENDS else name
        if _by_label.setdefault(label, maker).__module__ != maker.__module__:
            raise TypeError(f"the label {label!r} is taken by {_by_label[label]}")
        _by_label[label], _labels[maker] = maker, label
        return maker

    return register


def label_of(maker: Callable[..., Any]) -> str | Callable[..., Any]:
    """Return what stands for a class or function in a pickle. A user's stands for itself."""
    return _labels.get(maker, maker)


def labelled(label: str | Callable[..., Any]) -> Any:
    """The inverse of `label_of`."""
    if not isinstance(label, str):
        return label
    if (package := label.partition(": ")[0]) in _FRONT_ENDS:
        importlib.import_module(f"jaxlinker.{package}")
    if label not in _by_label:
        raise ValueError(f"this pickle holds a {label!r}, which needs a newer jaxlinker")
    return _by_label[label]


def restore(label: str, *args: Any) -> Any:
    return labelled(label)(*args)


def restore_blank(label: str, *args: Any) -> Any:
    cls = labelled(label)
    return cls.__new__(cls, *args)


class Portable:
    """A base for our classes that pickles hold. The label is `pickled_as`, or the class's name."""

    __slots__ = ()
    pickled_as: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("jaxlinker."):
            pickled_as(vars(cls).get("pickled_as", cls.__name__))(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return portably(*super().__reduce_ex__(max(protocol, 2)))


def portably(maker: Any, args: Any, *rest: Any) -> tuple[Any, ...]:
    """Return the result of a ``__reduce__`` with a label in the place of what has one."""
    if maker is copyreg.__newobj__ and args[0] in _labels:  # type: ignore[attr-defined]
        return restore_blank, (_labels[args[0]], *args[1:]), *rest
    if maker in _labels:
        return restore, (_labels[maker], *args), *rest
    return maker, args, *rest
