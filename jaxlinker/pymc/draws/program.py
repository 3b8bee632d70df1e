"""The graph of one draw, turned into that of a chunk of draws."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import jax
import jax.numpy as jnp
import pytensor.tensor as pt
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape_i
from pytensor.tensor.subtensor import Subtensor

from jaxlinker.graph import toposort
from jaxlinker.linker.upstream import Dim
from jaxlinker.lowering import control
from jaxlinker.lowering.registry import EVERY_INPUT, Link, Linked, Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import NeedsValue
from jaxlinker.lowering.values import Array, Value
from jaxlinker.numerics.cpu.device import on_cpu
from jaxlinker.pytensor.dialect import PyTensorGraph
from jaxlinker.pytensor.values import is_dense

# The most rows of a chunk, and the most bytes. An accelerator computes all of its rows at once.
_CPU_CHUNK = 256, 1 << 24
_ACCELERATOR_CHUNK = 1024, 1 << 28
# A draw with so large a value is a chunk of its own, and so is not computed beside others.
_HUGE_BYTES = 1 << 25
# From this many elements on, reading a matrix for each draw takes longer than compiling a product.
_LARGE_MATRIX = 1 << 17
_CHEAP_OPS = Elemwise, DimShuffle, CAReduce, Dot, Join, MakeVector, Reshape, Shape_i, Subtensor
_UNSIGNED = {"allow_negative_indices": False}


class Unmappable(Exception):
    """The draws do not share a program, as when a shape depends on their values."""


class EachDraw(Op):
    """Evaluates the graph from `inputs` to `outputs` for each of the first `count` rows.

    A node takes `count`, the rows of the first `varying` inputs, and then the others as they are.
    Its results have as many rows as a chunk has room for, and `count` must not be more.
    """

    def __init__(self, inputs: list[Variable], outputs: list[Variable], varying: int) -> None:
        self.inputs, self.outputs, self.varying = inputs, outputs, varying

    def __str__(self) -> str:
        return "a loop over draws"

    def perform(self, node: Apply, inputs: object, output_storage: object) -> None:
        raise NotImplementedError("only jaxlinker runs this Op")


def over_draws(
    varying: Sequence[Variable], shared: Sequence[Variable], outputs: Sequence[Variable]
) -> PyTensorGraph:
    """Return a graph of a count of draws, the rows of the inputs `varying`, and those `shared`.

    Whatever is the same for all draws is computed once for the chunk.
    """
    changing, read = set(varying), list(outputs)
    for node in toposort(outputs, [*varying, *shared]):
        if not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
            read += node.inputs
    common = [v for v in dict.fromkeys(read) if v not in changing and not isinstance(v, Constant)]
    op = EachDraw([*varying, *common], [*outputs], len(varying))
    own = [pt.lscalar("count"), *map(_stacked, varying)]
    node = Apply(op, [*own, *common], list(map(_stacked, outputs)))
    return PyTensorGraph([*own, *shared], node.outputs)


def _stacked(variable: Variable) -> Variable:
    """Return a variable with a row for each value of this one. That of a generator is its key."""
    kind = variable.type
    dtype, ndim = (kind.dtype, kind.ndim) if is_dense(kind) else ("uint32", 1)
    return pt.TensorType(dtype, (None,) * (1 + ndim))(variable.name)


def rows_that_fit(row_bytes: Dim) -> int:
    """Return how many rows a chunk has room for."""
    rows, most = _CPU_CHUNK if on_cpu() else _ACCELERATOR_CHUNK
    while rows > 1 and rows * row_bytes > most:
        rows //= 2
    return rows


@jax_funcify.register(EachDraw)
def lower_each_draw(op: EachDraw, link: Link) -> Lowering:
    whole, products = link(op.inputs, op.outputs), _products_with_common_matrices(op)
    varying, others = op.inputs[: op.varying], op.inputs[op.varying :]

    def each_draw(count: Array, *values: Value) -> Value:
        stacked, common = [*values[: op.varying]], values[op.varying :]

        def traced(graph: Linked) -> control.TracedBody:
            layouts = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacked]
            try:
                return control.TracedBody(lambda *row: graph.trace([*row, *common]), layouts)
            except NeedsValue as request:
                # A mask or an index that all draws share may decide the shape.
                unknown = [i for i, x in enumerate(common, 1 + op.varying) if _is_traced_index(x)]
                raise NeedsValue(unknown) if unknown else Unmappable(str(request)) from None

        if not on_cpu():
            with suppress(NotImplementedError):  # A lowering of the user's may not allow a vmap.
                return pack(_at_once(traced(whole), stacked))
        given = dict(zip(others, common))
        sizes = {y: (x.data if isinstance(x, Constant) else given[x]).size for y, x in products}
        if not (large := [y for y, size in sizes.items() if size >= _LARGE_MATRIX]):
            return pack(_in_turn(traced(whole), stacked, count))
        stacked += _at_once(traced(link(op.inputs, large)), stacked)
        rest = link([*varying, *large, *others], op.outputs)
        return pack(_in_turn(traced(rest), stacked, count))

    static = [1 + i for i in whole.wanted if i >= op.varying]
    return Lowering(each_draw, static=static, peek=EVERY_INPUT)


def _products_with_common_matrices(op: EachDraw) -> list[tuple[Variable, Variable]]:
    """Return each product that is cheap to take for all rows first, and the matrix in it.

    One product then reads the matrix once, and not once for each draw.
    """
    common, cheap, found = set(op.inputs[op.varying :]), set(op.inputs[: op.varying]), []
    for node in toposort(op.outputs, op.inputs):
        fixed = [v for v in node.inputs if v in common or isinstance(v, Constant)]
        if isinstance(node.op, _CHEAP_OPS) and cheap.issuperset(set(node.inputs) - set(fixed)):
            cheap.update(node.outputs)
            if isinstance(node.op, Dot) and len(fixed) == 1:
                found.append((node.outputs[0], fixed[0]))
    return found


def _is_traced_index(x: Value) -> bool:
    return isinstance(x, jax.core.Tracer) and x.dtype.kind in "biu"


def _in_turn(draw: control.TracedBody, stacked: Sequence[Array], count: Array) -> list[Array]:
    """Loop over the rows. Each then takes its own branches, and its values stay in the cache."""
    rows = min(*(x.shape[0] for x in stacked), rows_that_fit(sum(map(_bytes, draw.results))))
    if any(_bytes(x) > _HUGE_BYTES for x in _values(draw.closed.jaxpr)):
        rows = 1

    def advance(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        i, results = state
        found = draw(*(lax.dynamic_index_in_dim(x, i, 0, False, **_UNSIGNED) for x in stacked))
        pairs = zip(results, found)
        return i + 1, [lax.dynamic_update_index_in_dim(y, x, i, 0, **_UNSIGNED) for y, x in pairs]

    blank: list[Array] = [jnp.zeros((rows, *y.shape), y.dtype) for y in draw.results]
    return control.while_loop(lambda state: state[0] < count, advance, (count * 0, blank))[1]


def _at_once(draw: control.TracedBody, stacked: Sequence[Array]) -> list[Array]:
    fitting = (rows_that_fit(_bytes(x)) for x in [*draw.results, *_values(draw.closed.jaxpr)])
    rows = min(stacked[0].shape[0], *fitting)
    return control.vmap(draw)(*(x[:rows] for x in stacked))


def _values(jaxpr: Jaxpr) -> Iterator[jax.core.ShapedArray]:
    for equation in jaxpr.eqns:
        yield from (v.aval for v in equation.outvars if isinstance(v.aval, jax.core.ShapedArray))
        for body in jaxprs_in_params(equation.params):
            yield from _values(body)


def _bytes(x: jax.ShapeDtypeStruct | jax.core.ShapedArray) -> Dim:
    return math.prod(x.shape) * x.dtype.itemsize
