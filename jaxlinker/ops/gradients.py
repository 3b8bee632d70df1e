"""Ops that take derivatives, or stop them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlinker.graph import Apply, Graph, toposort
from jaxlinker.ops.base import Op, Tensor, TensorLike
from jaxlinker.ops.control import closed_graphs, trace_body
from jaxlinker.ops.elementwise import Cast
from jaxlinker.ops.shape import broadcast_to, shape_of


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


stop_gradient = StopGradient()


def pullback(
    fn: Callable[..., object], primals: Sequence[TensorLike], *cotangents: TensorLike
) -> list[Tensor]:
    """Return the cotangents of `primals` for those of the results of ``fn(*primals)``."""
    (graph,), outer = closed_graphs(trace_body(fn, *primals))
    return Pullback(graph, len(primals)).make_node(*cotangents, *primals, *outer).outputs


def gradients(outputs: list[Tensor], inputs: list[Any], cotangents: list[Tensor]) -> list[Tensor]:
    """Like `pullback`, for typed `inputs` that are outputs of nodes on the way to `outputs`."""
    distinct = list(dict.fromkeys(inputs))

    # Differentiate by an offset added to each input, since one input may be computed from another.
    def with_offsets(*offsets: Tensor) -> list[Tensor]:
        offset_of = dict(zip(distinct, offsets))
        copies: dict[Tensor, Tensor] = {}
        for node in toposort(outputs):
            if any(v in copies for v in node.inputs):
                made = [Tensor(v.type, v.name) for v in node.outputs]
                Apply(node.op, [copies.get(v, v) for v in node.inputs], made, node.source)
                copies.update(zip(node.outputs, made))
            for v in node.outputs:
                if v in offset_of:
                    copies[v] = copies.get(v, v) + offset_of[v]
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
