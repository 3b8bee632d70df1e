"""Cutting a vector once, where many slices read it, as they read a sampler's flat parameters.

JAX's gradient of a slice is padded to the whole length, so n slices cost n passes over the vector.
That of a split is one concatenation.
"""

from itertools import pairwise
from typing import Any

import jax
from pytensor.graph import Apply, Constant, FunctionGraph, Op
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.numerics.cpu.fusion import split
from jaxlinker.pickles import Portable
from jaxlinker.pytensor.rewrites.patterns import replace

Bounds = tuple[int | None, int | None]


class Slices(Portable, Op):
    """``x[start:stop]`` for each of several pairs of bounds."""

    __props__ = ("bounds",)

    def __init__(self, bounds: tuple[Bounds, ...]) -> None:
        self.bounds = bounds

    def make_node(self, x: Any) -> Any:
        (n,) = x.type.shape
        lengths = (n and len(range(n)[start:stop]) for start, stop in self.bounds)
        return Apply(self, [x], [x.type.clone(shape=(length,))() for length in lengths])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        for cell, (start, stop) in zip(outputs, self.bounds):
            cell[0] = inputs[0][start:stop].copy()


@jax_funcify.register(Slices)
def lower_slices(op: Slices) -> Lowering:
    def slices(x: jax.Array) -> list[jax.Array]:
        (n,) = x.shape
        if not isinstance(n, int):  # An export with a symbolic length.
            return [x[start:stop] for start, stop in op.bounds]
        spans = [range(n)[start:stop] for start, stop in op.bounds]
        ends = {0, n, *(i for span in spans for i in (span.start, span.stop))}
        cuts = sorted(i for i in ends if not any(s.start < i < s.stop for s in spans))
        pieces = dict(zip(pairwise(cuts), split(x, cuts)))

        def read(span: range) -> jax.Array:
            start, stop = next(ends for ends in pieces if span.start < ends[1])
            return pieces[start, stop][span.start - start : span.stop - start]

        return [read(span) if span else x[:0] for span in spans]

    return Lowering(slices)


def _bounds(node: Apply) -> Bounds | None:
    """Return the bounds of the adjacent elements that a node reads, if it cannot fail."""
    if not (isinstance(node.op, Subtensor) and len(node.op.idx_list) == 1):
        return None
    vector, *indices = node.inputs
    if not all(isinstance(index, Constant) for index in indices):
        return None
    (key,) = indices_from_subtensor([int(index.data) for index in indices], node.op.idx_list)
    if isinstance(key, slice):
        return (key.start, key.stop) if key.step in (None, 1) else None
    return (key, key + 1) if 0 <= key < (vector.type.shape[0] or 0) else None


def split_sliced_vectors(fgraph: FunctionGraph) -> None:
    inputs = set(fgraph.inputs)
    readers: dict[Any, dict[Any, Bounds]] = {}
    for node in fgraph.toposort():
        if (bounds := _bounds(node)) and (x := node.inputs[0]) in inputs:
            if x.type.ndim == 1 and x.type.dtype.startswith("float"):
                readers.setdefault(x, {})[node.outputs[0]] = bounds
    for vector, slices in readers.items():
        if len(slices) > 1:
            for old, new in zip(slices, Slices(tuple(slices.values()))(vector)):
                replace(fgraph, old, new if old.type.ndim else new.dimshuffle())
