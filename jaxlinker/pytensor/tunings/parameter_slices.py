"""Splits an input vector once if several slices read it, as they read a sampler's flat parameters.

JAX pads the gradient of a slice to the whole length, so n slices cost n passes over the vector.
The gradient of a split is one concatenation.
"""

from collections.abc import Sequence
from itertools import pairwise

import jax
import numpy as np
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.graph.op import OutputStorageType
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.numerics.cpu.fusion import split
from jaxlinker.pickles import Portable
from jaxlinker.pytensor.rewrites.patterns import replace, shuffled

Bounds = tuple[int | None, int | None]


class Slices(Portable, Op):
    """``x[start:stop]`` for each of several pairs of bounds."""

    __props__ = ("bounds",)

    def __init__(self, bounds: tuple[Bounds, ...]) -> None:
        self.bounds = bounds

    def make_node(self, *inputs: Variable) -> Apply:
        (x,) = inputs
        (n,) = x.type.shape
        lengths = (None if n is None else len(range(n)[slice(*ends)]) for ends in self.bounds)
        return Apply(self, [x], [x.type.clone(shape=(length,))() for length in lengths])

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], outputs: OutputStorageType
    ) -> None:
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
        # Overlapping slices are read from one part, so no cut may fall inside a slice.
        cuts = sorted(i for i in ends if not any(s.start < i < s.stop for s in spans))
        parts = dict(zip(pairwise(cuts), split(x, cuts)))

        def read(span: range) -> jax.Array:
            start, stop = next(ends for ends in parts if span.start < ends[1])
            return parts[start, stop][span.start - start : span.stop - start]

        return [read(span) if span else x[:0] for span in spans]

    return Lowering(slices)


def _bounds(node: Apply) -> Bounds | None:
    """Return the bounds of a constant slice of step one, or of a constant index in range."""
    if not (isinstance(node.op, Subtensor) and len(node.op.idx_list) == 1):
        return None
    vector, *indices = node.inputs
    numbers = [int(index.data) for index in indices if isinstance(index, Constant)]
    if len(numbers) < len(indices):
        return None
    key: int | slice  # PyTensor declares variables, but arranges numbers just as well.
    (key,) = indices_from_subtensor(numbers, node.op.idx_list)  # type: ignore[arg-type,assignment]
    if isinstance(key, slice):
        return (key.start, key.stop) if key.step in (None, 1) else None
    length = vector.type.shape[0]
    return (key, key + 1) if length is not None and 0 <= key < length else None


def split_sliced_vectors(fgraph: FunctionGraph) -> None:
    inputs = set(fgraph.inputs)
    readers: dict[Variable, dict[Variable, Bounds]] = {}
    for node in fgraph.toposort():
        if bounds := _bounds(node):
            x = node.inputs[0]
            if x in inputs and x.type.ndim == 1 and x.type.dtype.startswith("float"):
                readers.setdefault(x, {})[node.outputs[0]] = bounds
    for vector, slices in readers.items():
        if len(slices) > 1:
            for old, new in zip(slices, Slices(tuple(slices.values())).make_node(vector).outputs):
                replace(fgraph, old, new if old.type.ndim else shuffled(new, ()))
