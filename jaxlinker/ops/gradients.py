"""Ops that take derivatives, or stop them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.graph import Apply, Graph, toposort
from jaxlinker.ops.arrays import applied
from jaxlinker.ops.base import Constant, Op, Tensor, TensorLike, as_tensor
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
        if not isinstance(x, Tensor) or isinstance(x, Constant):
            raise TypeError(
                f"wrt must hold inputs, shared variables or results of nodes, got {x!r}"
            )
        if found := type_of(x):
            require_differentiable(found.dtype, repr(x))
    distinct = list(dict.fromkeys(flat))
    nodes = toposort([y])
    inside = _readers(nodes, distinct)
    # Selections by a mask keep a fixed shape only if they meet in one graph.
    also = _selects if any(map(_selects, inside)) else None
    absorbed = _absorbed(node.op for node in nodes)
    is_absorbed = not absorbed.isdisjoint(distinct)
    computed = {x for x in distinct if x.owner in inside or (x.owner and is_absorbed)}
    copies: dict[Tensor, Tensor] = {}

    def again(*primals: Tensor) -> Tensor:
        copies.update(zip(distinct, primals))
        return _replayed([y], copies, {x: copies.pop(x) for x in computed}, also)[0]

    primals = [applied("zeros_like", x) if x in computed else x for x in distinct]
    (graph,), outer = closed_graphs(trace_body(again, *primals))
    for inner, x in zip(graph.inputs, distinct):
        inner.name = x.name  # type: ignore[misc]
    op = Gradient(graph, len(primals))
    slopes = op.make_node(*primals, *outer).outputs
    _origins[op] = _Origin(y, distinct, {*copies, *absorbed} - {*primals}, slopes[0].serial)
    by_primal = dict(zip(distinct, slopes))
    return jax.tree.unflatten(structure, [by_primal[x] for x in flat])


class _Origin(NamedTuple):
    """What `grad` was called on, and the variables of which its graph holds copies.

    Its node does not read those, so a gradient in one of them must take the first one again.
    `serial` is that of the node's first output, which tells the node from its own copies.
    """

    y: Tensor
    wrt: list[Tensor]
    absorbed: set[Tensor]
    serial: int


_origins: WeakKeyDictionary[Gradient, _Origin] = WeakKeyDictionary()


def _absorbed(ops: Iterable[object]) -> set[Tensor]:
    """Return the variables that the gradients among these Ops, or inside them, have copied."""
    found: set[Tensor] = set()
    for op in ops:
        if isinstance(op, Gradient) and op in _origins:
            found |= _origins[op].absorbed
        else:
            for graph in (x for x in vars(op).values() if isinstance(x, Graph)):
                found |= _absorbed(node.op for node in toposort(graph.outputs, graph.inputs))
    return found


def _selects(node: Apply) -> bool:
    types = map(type_of, node.inputs[1:]) if isinstance(node.op, Index) else ()
    return any(x and x.dtype == bool for x in types)


def _readers(nodes: list[Apply], sources: list[Tensor]) -> set[Apply]:
    """Return the nodes that depend on `sources`."""
    found: set[Apply] = set()
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            found.add(node)
            reached.update(node.outputs)
    return found


def _replayed(
    outputs: list[Tensor],
    copies: dict[Tensor, Tensor],
    offsets: dict[Tensor, Tensor],
    also: Callable[[Apply], bool] | None = None,
) -> list[Tensor]:
    """Return `outputs` as computed from `copies`, which gains a copy of all that reads those.

    A value that may be computed from another primal is differentiated by an offset that is added to
    it. The nodes that `also` picks are copied whatever they read.
    """
    for node in toposort(outputs):
        if all(y in copies for y in node.outputs):
            continue
        if offsets and _absorbed([node.op]) & offsets.keys():
            origin = _origins.get(node.op) if isinstance(node.op, Gradient) else None
            if origin is None or origin.serial != node.outputs[0].serial:
                raise NotImplementedError(
                    "a gradient inside a loop or branch passes through one of wrt, which was "
                    "computed outside: pass that value in as an operand or a carry"
                )
            y, *wrt = _replayed([origin.y, *origin.wrt], copies, offsets, also)
            made = grad(y, wrt)
        elif not copies.keys().isdisjoint(node.inputs) or (also and also(node)):
            made = copy_node(node, copies)
        else:
            made = node.outputs
        for old, new in zip(node.outputs, made):
            if new is not old or old in offsets:
                copies.setdefault(old, new + offsets[old] if old in offsets else new)
    return [copies.get(y, y) for y in outputs]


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
        return _replayed(outputs, {}, dict(zip(distinct, offsets)))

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
