"""Computes each distinct entry of a kernel matrix once, and none that nothing reads.

Such a matrix is an elementwise function of constant arrays, such as distances, and of scalars. On a
grid few distances differ, and a Cholesky factorisation reads only one triangle.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.graph.op import OutputStorageType
from pytensor.scalar import basic as ps
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from jaxlinker.graph import toposort
from jaxlinker.lowering import control
from jaxlinker.lowering.registry import Link, Lowering, jax_funcify
from jaxlinker.numerics.cpu.selection import Selection
from jaxlinker.pickles import Portable
from jaxlinker.pytensor.dialect import PyTensorGraph
from jaxlinker.pytensor.dispatch.linalg.gaussian import GaussianTerms
from jaxlinker.pytensor.rewrites.kinks import Pin
from jaxlinker.pytensor.rewrites.patterns import (
    CHEAP,
    constant,
    is_elementwise,
    is_scalar,
    op_of,
    replace,
    shuffled,
)
from jaxlinker.pytensor.rewrites.switch_gradient import Gate
from jaxlinker.pytensor.tunings.overflows import evaluate_in_python

_SIZES = range(2**6, 2**23)
# The arrays of this many entries stay in cache.
_CHUNK = 2**12
# Up to this many chunks, storing what the gradient needs is faster than computing it again.
_MAX_STORED_CHUNKS = 4
_COSTLY = (ps.Exp, ps.Expm1, ps.Log, ps.Log1p, ps.Pow, ps.Sin, ps.Cos, ps.Tanh)
# On floats these make no run-time check, which could not leave ``jax.checkpoint``.
_UNCHECKED = (*_COSTLY, *CHEAP, ps.Clip, Pin, Gate)


class FromEntries(Portable, Op):
    """An array of zeros, apart from ``flat[targets] = entries(*operands)[sources]``.

    The inputs are `targets`, `sources` and the operands of the elementwise graph `entries`. Those
    are constant vectors, and scalars as vectors of one element.
    """

    def __init__(self, entries: PyTensorGraph, shape: tuple[int, ...]) -> None:
        self.entries = entries
        self.shape = shape

    def make_node(self, *inputs: Variable) -> Apply:
        dtype = self.entries.outputs[0].type.dtype
        return Apply(self, inputs, [pt.tensor(dtype=dtype, shape=self.shape)])

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], outputs: OutputStorageType
    ) -> None:
        targets, sources, *operands = inputs
        graph = self.entries
        entries = evaluate_in_python(graph.outputs[0], dict(zip(graph.inputs, operands)))
        flat = np.zeros(math.prod(self.shape), entries.dtype)
        flat[targets] = entries[sources]
        outputs[0][0] = flat.reshape(self.shape)


@jax_funcify.register(FromEntries)
def lower_from_entries(op: FromEntries, node: Apply, link: Link) -> Lowering:
    graph = link(op.entries.inputs, op.entries.outputs)
    targets, sources = (x.data for x in node.inputs[:2] if isinstance(x, Constant))

    def in_chunks(operands: Sequence[jax.Array], count: int) -> jax.Array:
        @jax.checkpoint
        def compute(chunks: dict[int, jax.Array]) -> jax.Array:
            return graph(*(chunks.get(i, x) for i, x in enumerate(operands)))[0]

        chunks = {i: x.reshape(count, -1) for i, x in enumerate(operands) if x.size > 1}
        return control.scan(lambda _, chunk: (None, compute(chunk)), None, chunks, count)[1].ravel()

    def from_entries(_: object, __: object, *operands: jax.Array) -> jax.Array:
        count = max(x.size for x in operands) // _CHUNK
        entries = in_chunks(operands, count) if count > _MAX_STORED_CHUNKS else graph(*operands)[0]
        selection = Selection(targets, sources, math.prod(op.shape), entries.size)
        return selection(jnp.asarray(entries)).reshape(op.shape)

    return Lowering(from_entries, shape_only=(0, 1))


def _add_to_diagonal_by_mask(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    """If `node` adds a scalar to a diagonal, do that elementwise. Return the new variables."""
    x, step, *indices = node.inputs
    n = x.type.shape[0]
    if node.op.set_instead_of_inc or node.op.idx_list != (0, 1) or x.type.shape != (n, n):
        return []
    if not (n and n * n in _SIZES and is_scalar(step) and step.type.dtype == x.type.dtype):
        return []
    if not all(isinstance(i, Constant) and np.array_equal(i.data, np.arange(n)) for i in indices):
        return []
    zero = constant(np.zeros((1, 1), x.type.dtype))
    diagonal = pt.switch(constant(np.eye(n, dtype=bool)), shuffled(step, ["x", "x"]), zero)
    total = pt.add(x, diagonal)
    replace(fgraph, node.outputs[0], total)
    return [diagonal, total]


def _kernels(fgraph: FunctionGraph) -> list[Variable]:
    """Return the arrays that are elementwise functions of constants and scalars."""
    found: dict[Variable, None] = {}
    for node in fgraph.toposort():
        y = node.outputs[0]
        if isinstance(node.op, AdvancedIncSubtensor) and node.inputs[0] in found:
            found.update(dict.fromkeys(_add_to_diagonal_by_mask(fgraph, node)))
        if not (is_elementwise(y) and isinstance(op_of(y), _UNCHECKED)) or is_scalar(y):
            continue
        is_known = all(x in found or isinstance(x, Constant) or is_scalar(x) for x in node.inputs)
        if is_known and y.type.dtype in ("bool", "float32", "float64"):
            found[y] = None
    return list(found)


def _reads_lower_triangle(fgraph: FunctionGraph, node: Apply, position: int) -> bool:
    """Whether all that follows from an input of `node` ignores what is above its diagonal."""
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    if isinstance(op, GaussianTerms) or (isinstance(op, Cholesky) and op.lower):
        return position == 0
    is_updated = isinstance(op, AdvancedIncSubtensor) and position == 0
    is_operand = isinstance(op, Elemwise) and isinstance(op.scalar_op, ps.Add | ps.Mul)
    if not (is_updated or is_operand):
        return False
    return all(_reads_lower_triangle(fgraph, *use) for use in fgraph.clients[node.outputs[0]])


def _distinct(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return one position of each distinct row, and each row's number among those.

    If most rows differ they all count as distinct, since their gradient then needs no scatter.
    """
    n = len(columns[0])
    first, numbers = np.zeros(1, "int64"), np.zeros(n, "int64")
    for column in columns:
        values, own = np.unique(column.view(f"u{column.itemsize}"), return_inverse=True)
        if len(values) <= n // 2:
            _, first, numbers = np.unique(numbers * len(values) + own, True, True)
        if max(len(values), len(first)) > n // 2:
            return np.arange(n), np.arange(n)
    return first, numbers


def _from_entries(fgraph: FunctionGraph, kernel: Variable, nodes: list[Apply]) -> Variable | None:
    """Return the `FromEntries` that stands for `nodes`, unless it would compute every entry."""
    shape = kernel.type.shape
    results = {node.outputs[0] for node in nodes}
    leaves = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in results))
    targets = np.arange(math.prod(shape))
    uses = fgraph.clients[kernel]
    order = list(range(len(shape)))
    if shape[1:] == shape[:1] and all(_reads_lower_triangle(fgraph, *use) for use in uses):
        order.reverse()  # A factorisation reads by columns.
        targets = np.flatnonzero(np.tri(shape[0], dtype=bool).T)
    columns: dict[Variable, np.ndarray] = {
        x: np.broadcast_to(x.data, shape).transpose(order).ravel()[targets]
        for x in leaves
        if isinstance(x, Constant) and not is_scalar(x)
    }
    first, sources = _distinct(list(columns.values()))
    if len(first) == math.prod(shape):
        return None
    if len(first) > _MAX_STORED_CHUNKS * _CHUNK:
        first = np.pad(first, (0, -len(first) % _CHUNK), "edge")
    operands: list[Variable] = []
    inputs = []
    copies: dict[Variable, Variable] = {}
    for x in leaves:
        if is_scalar(x) and isinstance(x, Constant):
            copies[x] = constant(x.data.reshape(1))
            continue
        operands.append(constant(columns[x][first]) if x in columns else shuffled(x, ["x"]))
        copies[x] = pt.tensor(dtype=x.type.dtype, shape=(None if x in columns else 1,))
        inputs.append(copies[x])
    for node in nodes:
        result = pt.tensor(dtype=node.outputs[0].type.dtype, shape=(None,))
        copies[node.outputs[0]] = Apply(node.op, [copies[x] for x in node.inputs], [result]).out
    op = FromEntries(PyTensorGraph(inputs, [copies[kernel]]), shape)
    indices = (constant(x.astype("int32")) for x in (targets, sources))
    return shuffled(op.make_node(*indices, *operands).outputs[0], order)


def compute_distinct_entries(fgraph: FunctionGraph) -> None:
    """Replace each costly kernel matrix whose intermediate arrays have no other use."""
    kernels = _kernels(fgraph)
    others = list(fgraph.variables.difference(kernels))
    owners = {y.owner for y in kernels}
    chosen = {}
    for kernel in kernels:
        shape = kernel.type.shape
        if None in shape or sum(n > 1 for n in shape) < 2 or math.prod(shape) not in _SIZES:
            continue
        if kernel.type.dtype == "bool" or all(x in owners for x, _ in fgraph.clients[kernel]):
            continue
        nodes = toposort([kernel], others)
        readers = {reader for node in nodes[:-1] for reader, _ in fgraph.clients[node.outputs[0]]}
        costly = (y for node in nodes for y in node.outputs if isinstance(op_of(y), _COSTLY))
        if readers.issubset(nodes) and any(y.type.shape == shape for y in costly):
            chosen[kernel] = nodes
    for kernel, nodes in chosen.items():
        if (new := _from_entries(fgraph, kernel, nodes)) is not None:
            replace(fgraph, kernel, new)
