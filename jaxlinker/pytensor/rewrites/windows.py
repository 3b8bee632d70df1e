"""Compiles slices that slide along an array in a Scan, such as ``x[t - 7:t]``, without unrolling.

A slice's bounds decide a shape, so they must be known at compile time. If they come from the Scan's
sequences, those of all steps are known. If the length is constant, only the position is traced.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.graph.op import OutputStorageType
from pytensor.graph.rewriting.basic import copy_stack_trace, dfs_rewriter, node_rewriter
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ScalarFromTensor
from pytensor.tensor.subtensor import IncSubtensor, Subtensor, basic_subtensor, get_idx_list

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import NeedsValue
from jaxlinker.lowering.values import Array, Known, is_known
from jaxlinker.pickles import Portable


class Window(Portable, Op):
    """Reads ``x[starts[i]:stops[i]:step]`` along `axis`, or sets it to a fifth input if given."""

    __props__ = ("axis", "step")

    def __init__(self, axis: int, step: int) -> None:
        self.axis, self.step = axis, step

    def make_node(self, *inputs: Variable) -> Apply:
        x, _, _, _, *values = inputs
        shape = [None if k == self.axis and not values else n for k, n in enumerate(x.type.shape)]
        return Apply(self, inputs, [x.type.clone(shape=shape)()])

    def perform(self, node: Apply, inputs: Sequence[Known], outputs: OutputStorageType) -> None:
        x, i, starts, stops, *values = inputs
        x = x.copy()
        key = (*[slice(None)] * self.axis, slice(starts[i], stops[i], self.step))
        if values:
            x[key] = values[0]
        outputs[0][0] = x if values else x[key]


@jax_funcify.register(Window)
def lower_window(op: Window) -> Lowering:
    def window(
        x: jax.Array, i: Array, starts: Known, stops: Known, *values: jax.Array
    ) -> jax.Array:
        positions = range(x.shape[op.axis])
        bounds = [(starts[i], stops[i])] if is_known(i) else zip(starts, stops)
        spans = [positions[start : stop : op.step][:: op.step] for start, stop in bounds]
        length = len(spans[0]) if spans else 0
        if any(len(span) != length for span in spans):
            raise NeedsValue([1], "a slice changes its length from step to step")
        firsts = np.array([span[0] if length else 0 for span in spans] or [0])
        first = firsts[0] if is_known(i) else jnp.asarray(firsts)[i]
        flipped = () if op.step == 1 else op.axis
        if values:
            update = jnp.flip(values[0], flipped)
            return jax.lax.dynamic_update_slice_in_dim(x, update, first, op.axis)
        return jnp.flip(jax.lax.dynamic_slice_in_dim(x, first, length, op.axis), flipped)

    return Lowering(window, static=[2, 3], peek=[1])


def _sliding(entry: object, sequences: Sequence[Variable]) -> tuple[list[int], int] | None:
    """If a slice's start and stop are both sequences, return their positions and its step."""
    if not isinstance(entry, slice):
        return None
    if entry.step is not None and not isinstance(entry.step, Constant):
        return None
    step = 1 if entry.step is None else int(entry.step.data)
    sources = [
        bound.owner.inputs[0]
        for bound in (entry.start, entry.stop)
        if bound is not None and bound.owner and isinstance(bound.owner.op, ScalarFromTensor)
    ]
    numbers = [sequences.index(source) for source in sources if source in sequences]
    return (numbers, step) if len(numbers) == 2 and step in (1, -1) else None


def _through_windows(
    node: Apply,
    x: Any,
    key: list[Variable | slice],
    windows: list[tuple[Window, list[Variable]]],
) -> Any:
    """Rebuild an indexing node, so that it applies `key` inside all of the `windows` of `x`."""
    writes = isinstance(node.op, IncSubtensor)
    if windows:
        (window, where), *rest = windows
        inside = _through_windows(node, window(x, *where), key, rest)
        return window(x, *where, inside) if writes else inside
    part = basic_subtensor(x, *key)
    if not writes:
        return part
    return pt.inc_subtensor(part, node.inputs[1], set_instead_of_inc=node.op.set_instead_of_inc)


def slide_in(
    body: FunctionGraph, inner: Sequence[Variable], counter: Variable
) -> dict[int, Variable]:
    """Turn the slices of `body` whose bounds are both among the inputs `inner` into windows.

    Return the new inputs by position in `inner`. Each holds that bound for every `counter`.
    """
    wholes: dict[int, Variable] = {}
    for node in body.toposort():
        if not isinstance(node.op, Subtensor | IncSubtensor):
            continue
        indices = node.inputs[2 if isinstance(node.op, IncSubtensor) else 1 :]
        key = list(get_idx_list([node.inputs[0], *indices], node.op.idx_list))
        windows = []
        for axis, entry in enumerate(key):
            if found := _sliding(entry, inner):
                bounds = [
                    wholes.setdefault(k, pt.vector(dtype=inner[k].type.dtype)) for k in found[0]
                ]
                windows.append((Window(axis, found[1]), [counter, *bounds]))
                key[axis] = slice(None)
        if windows:
            [old] = node.outputs
            new = _through_windows(node, node.inputs[0], key, windows)
            body.replace(old, copy_stack_trace(old, new), import_missing=True)
    return wholes


@node_rewriter([Scan])
def slide_windows(fgraph: FunctionGraph, loop: Apply) -> Variable | list[Variable] | None:
    op = loop.op
    body = op.fgraph.unfreeze()
    inner, outer = list(op.inner_seqs(body.inputs)), op.outer_seqs(loop.inputs)
    body = FunctionGraph(body.inputs, body.outputs, clone=False)
    counter = pt.lscalar("step")
    wholes = slide_in(body, inner, counter)
    if not wholes:
        return None
    sliding = Scan(
        [counter, *body.inputs[: len(op.fgraph.inputs)], *wholes.values()],
        body.outputs,
        dataclasses.replace(
            op.info, n_seqs=op.info.n_seqs + 1, n_non_seqs=op.info.n_non_seqs + len(wholes)
        ),
        mode=op.mode,
        name=op.name,
    )
    bounds = [outer[k] for k in wholes]
    steps = pt.arange(pt.as_tensor(bounds[0]).shape[0])
    return sliding(loop.inputs[0], steps, *loop.inputs[1:], *bounds, return_list=True)


# After PyTensor has moved the arithmetic on sequences out of the body, and rewritten the rest.
optdb.register(
    "jaxlinker_slide_windows",
    dfs_rewriter(slide_windows, ignore_newtrees=True),
    "jaxlinker",
    position=49.75,
)
