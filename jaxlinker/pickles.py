"""Pickles that name no private module or class, so that those stay free to move.

An object is stored as a call of `restore` with a label. The name of this module, `restore`,
`restore_blank` and every label that has been released must stay as they are.
"""

import copyreg
import importlib
from collections.abc import Callable
from typing import Any, ClassVar, SupportsIndex, TypeVar

F = TypeVar("F", bound=Callable[..., object])
# What a pickle holds for a class or function: our label, or a user's class or function itself.
Label = str | Callable[..., object]
Reduced = str | tuple[object, ...]  # The result of ``__reduce__``.

_FRONT_ENDS = ("pytensor", "torch")
_by_label: dict[str, Callable[..., object]] = {}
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


def label_of(maker: Callable[..., object]) -> Label:
    """Return the label of one of our classes or functions, and any other unchanged."""
    return _labels.get(maker, maker)


def labelled(label: Label) -> Any:
    """The inverse of `label_of`."""
    if not isinstance(label, str):
        return label
    if (package := label.partition(": ")[0]) in _FRONT_ENDS:
        importlib.import_module(f"jaxlinker.{package}")
    if label not in _by_label:
        raise ValueError(f"this pickle holds a {label!r}, which needs a newer jaxlinker")
    return _by_label[label]


def restore(label: str, *args: object) -> object:
    return labelled(label)(*args)


def restore_blank(label: str, *args: object) -> object:
    cls = labelled(label)
    return cls.__new__(cls, *args)


class Portable:
    """A base for our classes that pickles hold. The label is `pickled_as`, or the class's name."""

    __slots__ = ()
    pickled_as: ClassVar[str]

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("jaxlinker."):
            pickled_as(vars(cls).get("pickled_as", cls.__name__))(cls)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        return portably(*super().__reduce_ex__(max(int(protocol), 2)))


def portably(maker: object, args: Any, *rest: object) -> tuple[object, ...]:
    """Rewrite the result of a ``__reduce__`` to name our classes and functions by their labels."""
    if maker is copyreg.__newobj__ and args[0] in _labels:  # type: ignore[attr-defined]
        return restore_blank, (_labels[args[0]], *args[1:]), *rest
    if maker in _labels:
        return restore, (_labels[maker], *args), *rest
    return maker, args, *rest
