"""The registry that maps an Op's class to its lowering."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from jaxlinker.errors import UnsupportedOpError
from jaxlinker.graph import Node, Port
from jaxlinker.lowering.values import Value

T = TypeVar("T")
EVERY_INPUT = range(2**31)


class Linked(Protocol):
    """An inner graph as a function of arrays, which a lowering gets from `link`."""

    @property
    def wanted(self) -> list[int]:
        """The positions of the inputs on whose values some shape depends."""

    @property
    def eager(self) -> bool:
        """Whether some step should run outside ``jax.jit``, between stages."""

    def __call__(self, *values: Value) -> list[Value]: ...

    def trace(self, values: Sequence[Value], keep_known: bool = False) -> list[Value]: ...


Link: TypeAlias = Callable[[Sequence[Port], Sequence[Port]], Linked]
# Takes an Op and any of the registry's keywords, and returns a function of arrays.
Factory: TypeAlias = Callable[..., Callable[..., Value]]


@dataclass(frozen=True, eq=False)
class Lowering:
    """A function of arrays, and what the linker must know to call it.

    `fn` gets JAX arrays, except for the inputs whose positions are listed below. It returns one
    value, or a sequence if the node has several outputs.

    static
        Inputs that must be known at compile time. They arrive as NumPy arrays.
    peek
        Inputs that arrive as NumPy arrays if they happen to be known.
    wanted
        Like `peek`, but if they depend only on small integer arguments, compile for each value.
    shape_only
        Inputs whose values are not read.
    grows
        The output's size is about the product of the static inputs, so a large one is not folded
        into a constant.
    eager
        The output's shape cannot be foreseen: run between jitted stages where that is possible.
    masked
        The form of `fn` for inputs that are `Masked`.
    fallback
        `fn` runs Python code on the host.
    """

    fn: Callable[..., Value]
    static: Collection[int] = ()
    peek: Collection[int] = ()
    wanted: Collection[int] = ()
    shape_only: Collection[int] = ()
    grows: bool = False
    eager: bool = False
    masked: Callable[..., Value] | None = None
    fallback: bool = False

    def __call__(self, *inputs: Value) -> Value:
        return self.fn(*inputs)


def from_position(start: int) -> range:
    """Return the positions of all inputs from `start` on."""
    return EVERY_INPUT[start:]


def pack(results: Sequence[Value]) -> Value:
    """Return a list of a node's outputs in the form that a lowering returns them."""
    return results[0] if len(results) == 1 else list(results)


@functools.lru_cache(maxsize=1024)
def _keywords(factory: Callable[..., object]) -> frozenset[str] | None:
    """Return the keywords that `factory` takes, or None if it takes any."""
    parameters = list(inspect.signature(factory).parameters.values())
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    return frozenset(p.name for p in parameters[1:])


def call_factory(factory: Callable[..., T], op: object, **offered: object) -> T:
    """Call ``factory(op)`` with those of the offered keywords that its signature takes."""
    taken = _keywords(factory)
    return factory(op, **{k: v for k, v in offered.items() if taken is None or k in taken})


def is_builtin(factory: Factory) -> bool:
    """Whether a registered function is jaxlinker's own, and so declares its static inputs."""
    return getattr(factory, "__module__", "").startswith("jaxlinker.")


def unsupported(ops: Sequence[object], reason: str = "no lowering") -> UnsupportedOpError:
    """Return the error that lists Ops without a lowering, with a stub to fill in for each."""
    names = list(dict.fromkeys(type(op).__name__ for op in ops))
    stubs = "".join(
        f"\n\n    @jl.jax_funcify.register({name})"
        f"\n    def lower_{name.lower()}(op, **kwargs):"
        "\n        return lambda *inputs: ...  # JAX arrays in, JAX arrays out"
        for name in names
    )
    return UnsupportedOpError(f"There is {reason} for: {', '.join(names)}. Register:{stubs}")


def _missing(op: object) -> Callable[..., Value]:
    raise unsupported([op])


@functools.singledispatch
def by_hand(op: object, node: Node | None, keywords: dict[str, Any]) -> Callable[..., Value]:
    """Implement a user's own call of ``jax_funcify(op)``. Each front end registers its Ops."""
    raise unsupported([op])


class Registry:
    """A ``functools.singledispatch`` function that passes a lowering only the keywords it takes.

    The keywords are `node`, `output_storage` and `link`. ``link(inputs, outputs)`` turns an inner
    graph into a function of arrays that returns a list.
    """

    def __init__(self) -> None:
        dispatcher = functools.singledispatch(_missing)
        self.register = dispatcher.register
        self.dispatch = dispatcher.dispatch
        self.registry = dispatcher.registry

    def find(self, cls: type) -> Factory | None:
        """Return the function registered for `cls` or its nearest base, if any."""
        factory = self.dispatch(cls)
        return None if factory is _missing else factory

    def __call__(self, op: object, node: Node | None = None, **keywords: object) -> Any:
        """Return the JAX function of `op`. With its `node`, that is as the linker would call it."""
        return by_hand(op, node, keywords)


jax_funcify = Registry()
