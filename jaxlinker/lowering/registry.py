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
    """A function of JAX arrays, with what the linker must know to call it.

    A lowering returns this in place of a bare function to say, for example, which inputs are
    sizes. Inputs are given by their positions. Those that are not listed arrive as JAX arrays.

    Attributes:
        fn: The function. It returns one value, or a sequence if the node has several outputs.
        static: Inputs that must be known at compile time. They arrive as NumPy arrays.
        peek: Inputs that arrive as NumPy arrays if they happen to be known at compile time.
        shape_only: Inputs of which only the shape and the dtype are read.
        eager: Whether the output's shape cannot be foreseen. `fn` then runs on concrete arrays,
            between jitted stages, where that is possible.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Tile(jl.Op):
        ...     pass
        >>> @jl.jax_funcify.register(Tile)
        ... def lower_tile(op):
        ...     return jl.Lowering(lambda x, count: jnp.tile(x, int(count)), static=[1])
        >>> count = jl.scalar("count", "int64")
        >>> print(jl.function([count], Tile()(np.array([1, 2]), count))(3))
        [1 2 1 2 1 2]

    Note: The other fields are internal
        - `wanted` is like `peek`, but inputs that depend only on small integer arguments are made
          known, by compiling for each value.
        - `grows` says that the output's size is about the product of the static inputs, so that a
          large one is not folded into a constant.
        - `masked` is the form of `fn` for inputs that are `Masked`.
        - `fallback` says that `fn` runs Python code on the host.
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
    """The registry of lowerings, for native and PyTensor Ops.

    `@jl.jax_funcify.register(OpClass)` registers a lowering, as with `functools.singledispatch`.
    The lowering returns a function of JAX arrays, or a `jl.Lowering`. It is called with the Op, and
    with those of these keywords that its signature takes:

    | Keyword | Value |
    |---|---|
    | `node` | The node, with its `inputs` and `outputs` |
    | `output_storage` | A list of one cell for each output. Nothing need be written to it. |
    | `link` | `link(inputs, outputs)` turns an inner graph into a function from arrays to a list. |

    If the function hands a traced value to NumPy, it runs as Python code, with a
    `jl.FallbackWarning`.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Scale(jl.Op):
        ...     factor: float
        >>> @jl.jax_funcify.register(Scale)
        ... def lower_scale(op):
        ...     return lambda x: op.factor * x
        >>> x = jl.scalar("x")
        >>> print(jl.function([x], Scale(3.0)(x))(2.0))
        6.0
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
        """Return the JAX function of one Op, as in `jl.jax_funcify(op)`.

        Args:
            op: The Op.
            node: A node of this Op. With it, the result is a function of the node's inputs that is
                linked as in a graph, so it works for every Op, inner graphs and checks included.
                Without it, the result is whatever the lowering returns.
            **keywords: Further keywords for the lowering, which gets those that it takes. If you
                give any, the result is whatever the lowering returns, even with `node`.

        Examples:
            >>> print(jl.jax_funcify(jl.exp)(jnp.zeros(2)))
            [1. 1.]
        """
        return by_hand(op, node, keywords)


jax_funcify = Registry()
