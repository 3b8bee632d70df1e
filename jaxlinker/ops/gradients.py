"""Ops that take derivatives, or stop them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlinker.graph import Graph
from jaxlinker.ops.base import Op, Tensor
from jaxlinker.ops.control import _graphs, _trace


@dataclass(frozen=True)
class StopGradient(Op):
    """Its input, as a constant for derivatives."""


@dataclass(frozen=True)
class RefuseGradient(Op):
    """Its input. A derivative through it raises NotImplementedError with `message`."""

    message: str


@dataclass(frozen=True)
class Pullback(Op):
    """Inputs: a cotangent of the one output of `graph`, then the graph's inputs.

    The outputs are the cotangents of the first `n_primals` of those.
    """

    graph: Graph
    n_primals: int

    @property
    def n_outputs(self) -> int:
        return self.n_primals


stop_gradient = StopGradient()


def pullback(fn: Callable[..., Any], primals: Sequence[Any], cotangent: Any) -> list[Tensor]:
    """Return the cotangents of `primals` for a cotangent of ``fn(*primals)``."""
    (graph,), outer = _graphs(_trace(fn, *primals))
    return Pullback(graph, len(primals)).make_node(cotangent, *primals, *outer).outputs
