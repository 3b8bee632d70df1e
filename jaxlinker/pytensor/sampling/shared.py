"""Shared variables that PyMC's JAX code cannot make constants: sparse, masked, and generators."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, clone_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from jaxlinker.pytensor.sampling.graphs import value_of
from jaxlinker.pytensor.upstream import ours
from jaxlinker.pytensor.values import is_dense


def _shared(outputs: Sequence[Variable]) -> list[SharedVariable]:
    return [v for v in graph_inputs(outputs) if isinstance(v, SharedVariable)]


def freeze(freeze_dense: Callable[..., list[Variable]], graph: list[Variable]) -> list[Variable]:
    """Replace shared variables by constants."""
    data = [v for v in _shared(graph) if not isinstance(v.type, RandomType)]
    others = [v for v in data if not is_dense(v.type) or np.ma.isMA(v.get_value(borrow=True))]
    if others and ours("JAX"):
        constants = {v: v.type.constant_type(v.type, value_of(v), name=v.name) for v in others}
        graph = clone_replace(graph, constants)
    return freeze_dense(graph)


@dataclass(frozen=True)
class Drawing:
    """A graph that draws. `function` takes a key for each generator after its other inputs."""

    function: Callable[..., Any]
    n_keys: int

    def __call__(self, *values: object) -> Any:
        raise ValueError(
            "Graph contains shared RandomType variables: under a JAX sampler only a Deterministic "
            'may draw. Use nuts_sampler="pymc", or make the draw a variable of the model.'
        )


def jaxify(
    link: Callable[..., Callable[..., Any]],
    inputs: list[Variable] | None = None,
    outputs: list[Variable] | None = None,
) -> Callable[..., Any]:
    """Turn a graph into a JAX function."""
    keys = {v: v.type(v.name) for v in _shared(outputs or []) if isinstance(v.type, RandomType)}
    if not keys or inputs is None:
        return link(inputs, outputs)
    return Drawing(link([*inputs, *keys.values()], clone_replace(outputs, keys)), len(keys))


def map_over_draws(
    apply: Callable[..., Any], function: Any, samples: Sequence[Any], *args: Any, **options: Any
) -> Any:
    """Apply a function to each draw of each chain, with new keys each time if it takes any."""
    if not isinstance(function, Drawing):
        return apply(function, samples, *args, **options)
    # The sampler's seed is not passed on, but it has decided where the chains end.
    ends = b"".join(np.asarray(x[:, -1:]).tobytes() for x in samples)
    generator = np.random.default_rng(list(hashlib.sha256(ends).digest()))
    keys = generator.integers(2**32, size=(function.n_keys, *samples[0].shape[:2], 2), dtype="u4")
    return apply(function.function, [*samples, *keys], *args, **options)
