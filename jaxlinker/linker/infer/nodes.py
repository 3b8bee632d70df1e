"""The type of each node's outputs: by its Op's rule if there is one, else by its lowering."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxlinker.errors import with_context
from jaxlinker.graph import Graph, Node, toposort
from jaxlinker.linker.infer.abstract import MISTAKES, by_lowering
from jaxlinker.linker.plan.describe import describe
from jaxlinker.linker.plan.dialect import NATIVE
from jaxlinker.lowering.registry import is_builtin
from jaxlinker.ops.base import Constant, Tensor
from jaxlinker.ops.inferred import Inferred, Shape, inference, type_of

Types: TypeAlias = list[Inferred | None]
# Takes a node and the types of its inputs, and returns those of its outputs, or the only one.
Rule: TypeAlias = Callable[..., Inferred | Sequence[Inferred | None] | None]
R = TypeVar("R", bound=Rule)

_MAX_VALUES = 64
_TRIED_RANKS = range(4)
_RULES: dict[type, Rule] = {}
_TAKES_UNKNOWN: set[type] = set()


def rule(*classes: type, takes_unknown: bool = False) -> Callable[[R], R]:
    """Register a rule, for Ops whose lowering cannot be traced without all lengths or values.

    Its inputs all have a type and a rank, unless it `takes_unknown` ones.
    """

    def register(function: R) -> R:
        _RULES.update(dict.fromkeys(classes, function))
        _TAKES_UNKNOWN.update(classes if takes_unknown else ())
        return function

    return register


def shape(x: Inferred) -> Shape:
    """Return the shape of a rule's input, whose rank is known."""
    assert x.shape is not None
    return x.shape


def output_types(node: Node, inputs: Types, run_python: bool = False) -> Types:
    """Return the types of a node's outputs. Raise an error that every call would raise."""
    try:
        found = _output_types(node, inputs, run_python)
    except MISTAKES:
        if not any(x and x.doubtful for x in inputs):
            raise
        return [None] * len(node.outputs)
    if any(x and x.doubtful for x in inputs):
        return [y and replace(y, doubtful=True) for y in found]
    return found


def _output_types(node: Node, inputs: Types, run_python: bool) -> Types:
    factory, unknown = NATIVE.factory(node), [None] * len(node.outputs)
    own = _RULES.get(type(node.op)) if factory and is_builtin(factory) else None
    found: Inferred | Sequence[Inferred | None] | None
    if own and type(node.op) in _TAKES_UNKNOWN:
        found = own(node, *inputs, run_python=run_python)
    elif len(typed := [x for x in inputs if x is not None]) < len(inputs):
        found = None
    elif any(x.shape is None for x in typed):
        found = _for_any_rank(node, typed, run_python)
    else:
        found = own(node, *typed) if own else by_lowering(node, typed, run_python)
    return [found] if isinstance(found, Inferred) else [*(found or unknown)]


def _for_any_rank(node: Node, inputs: list[Inferred], run_python: bool) -> Types | None:
    """Try some ranks for the inputs that have none. That tells dtypes, and which are scalars."""
    tried = []
    for rank in _TRIED_RANKS:
        ranked: Types = [replace(x, shape=(None,) * rank) if x.shape is None else x for x in inputs]
        try:
            tried.append(_output_types(node, ranked, run_python))
        except MISTAKES:
            continue

    def common(*types: Inferred | None) -> Inferred | None:
        known = [y for y in types if y is not None]
        is_scalar = len(known) == len(_TRIED_RANKS) and all(y.shape == () for y in known)
        return replace(known[0], shape=() if is_scalar else None, values=None) if known else None

    return list(map(common, *tried)) if tried else None


def graph_types(graph: Graph, inputs: Sequence[Inferred | None], run_python: bool) -> Types:
    """Return the types of an inner graph's outputs, for inputs of these types."""
    found: dict[object, Inferred | None] = dict(zip(graph.inputs, inputs))

    def read(variables: Sequence[Any]) -> Types:
        return [found[v] if v in found else _declared(v) for v in variables]

    for node in toposort(graph.outputs, graph.inputs):
        found.update(zip(node.outputs, output_types(node, read(node.inputs), run_python)))
    return read(graph.outputs)


def _declared(x: Tensor) -> Inferred | None:
    if isinstance(x, Constant):
        data = np.asarray(x.data)
        if data.dtype == object:  # An integer beyond 64 bits.
            return None
        values = tuple(data.ravel().tolist()) if data.size <= _MAX_VALUES else None
        return Inferred(data.dtype, data.shape, type(x.data) in (int, float, complex), values)
    return None if x.type is None else Inferred(jnp.dtype(x.type.dtype), x.type.shape)


def _stored(x: Tensor) -> Inferred | None:
    return x.inferred or _declared(x)


@type_of.register(Tensor)
def _type_of_tensor(tensor: Tensor, run_python: bool = False) -> Inferred | None:
    """Infer the nodes above `tensor` that have not been, as in a graph from a pickle."""

    def is_open(x: Any) -> bool:
        is_new = x.owner is not None and x.type is None and x.inferred is None
        return is_new and (run_python or not x.was_inferred)

    nodes: dict[Node, None] = {}
    stack = [tensor]
    while stack:
        if is_open(x := stack.pop()) and x.owner is not None and x.owner not in nodes:
            nodes[x.owner] = None
            stack.extend(x.owner.inputs)
    settled = (x for x in itertools.chain(*(node.inputs for node in nodes)) if not is_open(x))
    for node in toposort([tensor], settled) if nodes else ():
        inputs = list(map(_stored, node.inputs))
        try:
            outputs = output_types(node, inputs, run_python)
        except MISTAKES as error:
            if inference.get() == "strict":
                with_context(error, describe(NATIVE, node, inputs))
                raise
            outputs = [None] * len(node.outputs)
        for y, found in zip(node.outputs, outputs):
            y.inferred, y.was_inferred = found, True
    return _stored(tensor)
