"""Ops that take derivatives, or stop them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.graph import Apply, Graph, toposort
from jaxlinker.ops.arrays import applied
from jaxlinker.ops.base import Op, Tensor, TensorLike, as_tensor
from jaxlinker.ops.control import closed_graphs, copy_node, trace_body
from jaxlinker.ops.elementwise import Cast
from jaxlinker.ops.indexing import Index
from jaxlinker.ops.inferred import type_of
from jaxlinker.ops.shape import broadcast_to, shape_of

__all__ = ["grad", "stop_gradient"]


@dataclass(frozen=True)
class StopGradient(Op):
    """``jax.lax.stop_gradient``."""


@dataclass(frozen=True)
class RefuseGradient(Op):
    """Its input. A derivative through it raises NotImplementedError with `message`."""

    message: str


@dataclass(frozen=True)
class KeepGradient(Op):
    """Its first input, with the derivative of its second."""


@dataclass(frozen=True)
class CustomGradient(Op):
    """Inputs: results, the primals that they come from, then what else `backward` reads.

    The outputs are the results. `backward` takes their cotangents, the results and the last group,
    and returns the cotangents of the primals, all by PyTorch's convention for complex numbers.
    """

    backward: Graph
    n_results: int

    @property
    def n_outputs(self) -> int:
        return self.n_results


@dataclass(frozen=True)
class Checkpoint(Op):
    """Runs `graph`. A backward pass runs it again, and so need not keep its inner values."""

    graph: Graph

    @property
    def n_outputs(self) -> int:
        return len(self.graph.outputs)


@dataclass(frozen=True)
class Pullback(Op):
    """Inputs: a cotangent of each output of `graph`, then the graph's inputs.

    The outputs are the cotangents of the first `n_primals` of those.
    """

    graph: Graph
    n_primals: int

    @property
    def n_outputs(self) -> int:
        return self.n_primals


@dataclass(frozen=True)
class Gradient(Op):
    """The gradients of the scalar that `graph` returns, in the first `n_primals` of its inputs.

    Unlike a `Pullback` it makes the graph's checks, since nothing else need compute that scalar.
    """

    graph: Graph
    n_primals: int = field(repr=False)

    @property
    def n_outputs(self) -> int:
        return self.n_primals


def stop_gradient(x: TensorLike) -> Tensor:
    """Return a value that gradients treat as a constant.

    Args:
        x: The value.

    Examples:
        >>> x = jl.scalar("x")
        >>> print(jl.function([x], jl.grad(x * jl.stop_gradient(x), x))(3))
        3.0
    """
    return StopGradient()(x)


def require_differentiable(dtype: np.dtype, what: object) -> None:
    """Refuse a gradient in a value of this dtype, unless it is continuous."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"a gradient needs floats or complex numbers, but {what} is {dtype}")


def require_real_scalar(dtype: np.dtype, shape: Sequence[object] | None) -> None:
    """Refuse the gradient of anything but one real number."""
    if shape:
        raise TypeError(f"a gradient is that of a scalar, got shape {shape}: take a sum or a mean")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"a gradient is that of a real floating-point value, got {dtype}")


def grad(y: TensorLike, wrt: object) -> Any:
    """Return the gradient of a scalar as symbolic tensors, which have gradients themselves.

    It passes through every Op, loop and branch, by JAX's derivative of each lowering or else by the
    Op's `pullback`. For complex numbers it follows the convention of `jax.grad`.

    Args:
        y: A real scalar.
        wrt: A tensor, or a list, tuple or dict of them, which is the structure of the result. Each
            may be an input, a shared variable, or a value on the way to `y`. One that `y` does not
            depend on gets zeros.

    Examples:
        >>> x = jl.scalar("x")
        >>> slope = jl.grad(x**3, x)
        >>> print(*jl.function([x], [slope, jl.grad(slope, x)])(2))
        12.0 12.0
    """
    y = as_tensor(y)
    flat, structure = jax.tree.flatten(wrt)
    if found := type_of(y):
        require_real_scalar(found.dtype, found.shape)
    for x in flat:
        if not isinstance(x, Tensor):
            raise TypeError(f"wrt must hold tensors of the graph, got a {type(x).__name__}")
        if found := type_of(x):
            require_differentiable(found.dtype, repr(x))
    distinct = list(dict.fromkeys(flat))
    nodes = toposort([y])
    inside = _readers(nodes, distinct)
    # Selections by a mask keep a fixed shape only if they meet in one graph.
    if any(map(_selects, inside)):
        inside = _readers(nodes, distinct, _selects)
    computed = {x for x in distinct if x.owner in inside}

    def again(*primals: Tensor) -> Tensor:
        given = dict(zip(distinct, primals))
        offsets = {x: given.pop(x) for x in computed}
        return _replayed(inside, given, offsets).get(y, y)

    primals = [applied("zeros_like", x) if x in computed else x for x in distinct]
    (graph,), outer = closed_graphs(trace_body(again, *primals))
    for inner, x in zip(graph.inputs, distinct):
        inner.name = x.name  # type: ignore[misc]
    slopes = dict(zip(distinct, Gradient(graph, len(primals)).make_node(*primals, *outer).outputs))
    return jax.tree.unflatten(structure, [slopes[x] for x in flat])


def _selects(node: Apply) -> bool:
    types = map(type_of, node.inputs[1:]) if isinstance(node.op, Index) else ()
    return any(x and x.dtype == bool for x in types)


def _readers(
    nodes: list[Apply], sources: list[Tensor], also: Callable[[Apply], bool] = lambda node: False
) -> dict[Apply, None]:
    """Return, in order, the nodes that depend on `sources` or on a node that `also` picks."""
    found: dict[Apply, None] = {}
    reached = set(sources)
    for node in nodes:
        if also(node) or not reached.isdisjoint(node.inputs):
            found[node] = None
            reached.update(node.outputs)
    return found


def _replayed(
    nodes: Iterable[Apply], replaced: dict[Tensor, Tensor], offsets: dict[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """Copy nodes, with some of their inputs replaced, and return the copy of each variable.

    A value that is computed from another primal is differentiated by an offset that is added to it.
    """
    copies = dict(replaced)
    for node in nodes:
        for old, new in zip(node.outputs, copy_node(node, copies)):
            copies.setdefault(old, new + offsets[old] if old in offsets else new)
    return copies


def pullback(
    fn: Callable[..., object], primals: Sequence[TensorLike], *cotangents: TensorLike
) -> list[Tensor]:
    """Return the cotangents of `primals` for those of the results of ``fn(*primals)``."""
    (graph,), outer = closed_graphs(trace_body(fn, *primals))
    return Pullback(graph, len(primals)).make_node(*cotangents, *primals, *outer).outputs


def gradients(outputs: list[Tensor], inputs: list[Any], cotangents: list[Tensor]) -> list[Tensor]:
    """Like `pullback`, for typed `inputs` that are outputs of nodes on the way to `outputs`."""
    distinct = list(dict.fromkeys(inputs))

    def with_offsets(*offsets: Tensor) -> list[Tensor]:
        nodes, offset_of = _readers(toposort(outputs), distinct), dict(zip(distinct, offsets))
        first = {x: x + offset for x, offset in offset_of.items() if x.owner not in nodes}
        copies = _replayed(nodes, first, offset_of)
        return [copies.get(v, v) for v in outputs]

    zeros = [broadcast_to(Cast(x.type.dtype)(0), shape_of(x)) for x in distinct]
    found = dict(zip(distinct, pullback(with_offsets, zeros, *cotangents)))
    return [found[x] for x in inputs]


def with_backward(
    backward: Callable[..., object], results: list[Tensor], primals: list[Tensor]
) -> list[Tensor]:
    """Return `results`, with ``backward(cotangents, results)`` as their VJP for `primals`."""
    (graph,), outer = closed_graphs(trace_body(backward, results, results))
    stopped = map(stop_gradient, results)
    return CustomGradient(graph, len(results)).make_node(*stopped, *primals, *outer).outputs


def checkpoint(fn: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Return ``fn()``, which a backward pass computes again."""
    (graph,), outer = closed_graphs(trace_body(fn))
    return Checkpoint(graph).make_node(*outer).outputs
