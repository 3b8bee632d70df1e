"""Hides the differences between PyTensor 3.3 and 3.4, so that other modules see only the newest.

Each workaround names the release that makes it needless, so it can go when we require that one.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from importlib import import_module
from typing import Any

import jax
import numpy as np
from pytensor import config
from pytensor.compile import optdb
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Type, Variable
from pytensor.graph.op import OutputStorageType
from pytensor.graph.rewriting.basic import (
    copy_stack_trace,
    dfs_rewriter,
    get_active_mode,
    graph_rewriter,
    node_rewriter,
)
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import ScalarOp, ScalarType, get_scalar_type
from pytensor.scan.rewriting.db import scan_inner_graph
from pytensor.sparse import math as sparse_math
from pytensor.tensor import symbolic
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.linalg import products
from pytensor.tensor.linalg.decomposition.eigen import Eigh
from pytensor.tensor.rewriting import basic as basic_rewrites

from jaxlinker.lowering.registry import Lowering
from jaxlinker.pickles import Portable


class _Absent(Op):
    """A placeholder for an Op class that this version lacks. No graph holds one."""


# New in 3.4.
Sqrtm: type[Op] = getattr(products, "Sqrtm", _Absent)


class ResolvesDtypes(Portable):
    """A mixin that lets a scalar Op define only `resolve_dtypes`, as in 3.4. List it first."""

    name: Any = None
    resolve_dtypes: Callable[[tuple[str, ...]], tuple[tuple[str, ...], tuple[str, ...]]]

    if not hasattr(ScalarOp, "resolve_dtypes"):

        def output_types(self, types: Sequence[ScalarType]) -> list[ScalarType]:
            _, dtypes = self.resolve_dtypes(tuple(t.dtype for t in types))
            return list(map(get_scalar_type, dtypes))


@node_rewriter([Eigh, Blockwise])
def _refuse_complex_eigenvectors(
    fgraph: FunctionGraph, node: Apply
) -> dict[Variable, object] | None:
    """Before 3.4 these are declared real, so their imaginary parts would be dropped silently."""
    if not isinstance(getattr(node.op, "core_op", node.op), Eigh):
        return None
    vectors = node.outputs[1]
    if vectors.type.dtype.startswith("complex") or not fgraph.clients[vectors]:
        return None
    if not any(x.type.dtype.startswith("complex") for x in node.inputs):
        return None
    refuse = CheckAndRaise(NotImplementedError, "complex eigenvectors from eigh need PyTensor 3.4")
    return {vectors: refuse(node.clone().outputs[1], np.False_)}


if Eigh().make_node(np.eye(2, dtype=complex)).outputs[1].type.dtype != "complex128":
    optdb.register(
        "jaxlinker_complex_eigenvectors",
        dfs_rewriter(_refuse_complex_eigenvectors, ignore_newtrees=True),
        "jaxlinker",
        position=49.71,
    )


# Before 3.4 the body of a Scan is rewritten last of all, too late for the tunings that read it.
# Our linker runs a copy at the newer position, which leaves the order in other modes as it is.
REQUIRED: tuple[str, ...] = ()
EXCLUDED: tuple[str, ...] = ()
if optdb.__position__["scan_inner_graph"] > 99.9:
    REQUIRED, EXCLUDED = ("jaxlinker_scan_inner_graph",), ("scan_inner_graph",)
    optdb.register(*REQUIRED, copy(scan_inner_graph), "compile_inner_graph", position=99.9)


@graph_rewriter
def _fold_allocs(fgraph: FunctionGraph) -> None:
    """Before 3.4 a stack of constant masks is not folded, and the tunings look for a constant."""

    def is_fixed(x: Variable) -> bool:
        operands = x.owner.inputs if isinstance(x.owner_op, Alloc) else [x]
        return all(isinstance(operand, Constant) for operand in operands)

    fold = basic_rewrites.unconditional_constant_folding.transform
    for node in fgraph.toposort():
        if isinstance(node.op, Elemwise) and all(map(is_fixed, node.inputs)):
            try:
                inputs = [fold(fgraph, x.owner)[0] if x.owner else x for x in node.inputs]
                folded = fold(fgraph, node.op.make_node(*inputs))
            except Exception:  # The node raises if it is reached.
                continue
            fgraph.replace_all(list(zip(node.outputs, folded)), reason="jaxlinker_fold_allocs")


if not hasattr(basic_rewrites, "local_alloc_constant_folding"):
    optdb.register("jaxlinker_fold_allocs", _fold_allocs, "jaxlinker", position=3.1)


def is_derivative(op: Op | None, node: Apply) -> bool:
    """Whether `op` is the derivative of a node of a symbolic Op, given that it reads that node."""
    if hasattr(symbolic, "FusibleSymbolicOpDerivative"):
        return isinstance(op, symbolic.FusibleSymbolicOpDerivative)
    # Before 3.3.8 that is a plain OpFromGraph, so compare its inner graph to the derivative's.
    if type(op) is not OpFromGraph:
        return False
    cotangents = [y.type() for y in node.outputs]
    return op == node.op.pullback(node.inputs, node.outputs, cotangents)[0].owner.op


# Before 3.3.5 the names of sparse Ops abbreviate the kinds of their operands.
_SPARSE_PRODUCTS = {
    "MultiplySparseSparse": "SparseSparseMultiply",
    "MultiplySparseDense": "SparseDenseMultiply",
    "MultiplySparseDenseVector": "SparseDenseVectorMultiply",
}


class _SparseMath:
    """The module `pytensor.sparse.math`, by its newest names."""

    def __getattr__(self, name: str) -> Any:
        short = name.replace("DenseVector", "V").replace("Sparse", "S").replace("Dense", "D")
        older = _SPARSE_PRODUCTS.get(name, short)
        return getattr(sparse_math, name if hasattr(sparse_math, name) else older)


sparse_ops = _SparseMath()


def along_axis(op: Op, function: Callable[[jax.Array, int], jax.Array]) -> Lowering:
    """Lower an Op that sorts. Before 3.3.4 its axis is an input."""
    if hasattr(op, "axis"):
        return Lowering(lambda x: function(x, op.axis))
    return Lowering(lambda x, axis: function(x, int(axis)), static=[1])


# Before 3.3.5 IfElse lives elsewhere, and no rewrite moves the work of its branches inside it. That
# work would all be done, and a check in the branch not taken would raise.
try:
    _conditional = import_module("pytensor.conditional.op")
except ModuleNotFoundError:
    _conditional = import_module("pytensor.ifelse")


class _LazyIfElse(Portable, Op):
    """Runs one of two OpFromGraphs on the inputs that follow the condition."""

    pickled_as = "lazy ifelse"

    __props__ = ("true_branch", "false_branch", "output_types")

    def __init__(
        self, true_branch: OpFromGraph, false_branch: OpFromGraph, output_types: Iterable[Type]
    ) -> None:
        self.true_branch, self.false_branch = true_branch, false_branch
        self.output_types = tuple(output_types)

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [kind() for kind in self.output_types])

    def perform(self, node: Apply, inputs: Sequence[object], outputs: OutputStorageType) -> None:
        branch = self.true_branch if inputs[0] else self.false_branch
        branch.perform(None, inputs[1:], outputs)


IfElse = _conditional.IfElse
LazyIfElse: Any = getattr(_conditional, "LazyIfElse", _LazyIfElse)


def _needed(variables: Iterable[Variable], in_branches: bool = False) -> set[Apply]:
    """Return the nodes that `variables` always need, or with `in_branches` all they may need."""
    nodes, stack = set(), list(variables)
    while stack:
        if (node := stack.pop().owner) is not None and node not in nodes:
            nodes.add(node)
            stops = isinstance(node.op, IfElse) and not in_branches
            stack.extend(node.inputs[:1] if stops else node.inputs)
    return nodes


def _branch(fgraph: FunctionGraph, inputs: list[Variable], outputs: list[Variable]) -> OpFromGraph:
    """Wrap a part of `fgraph` in an OpFromGraph, and run the active mode's rewrites on it."""
    op = OpFromGraph(inputs, outputs, on_unused_input="ignore")
    inner = op.fgraph.unfreeze()
    mode = get_active_mode(fgraph)
    with config.change_flags(mode=mode):  # Rewrites of nested graphs read `config.mode`.
        mode.optimizer.rewrite(inner)
    return op.clone_with_inner_graph(inner)


def _make_lazy(fgraph: FunctionGraph, order: list[Apply], group: list[Apply]) -> None:
    """Replace IfElse nodes of one condition by a LazyIfElse that holds their branches' work."""
    first = [x for node in group for x in node.inputs[1 : 1 + node.op.n_outs]]
    second = [x for node in group for x in node.inputs[1 + node.op.n_outs :]]
    both = _needed(first) & _needed(second)
    inside: dict[Apply, None] = {}
    for node in reversed(order):
        uses = (use for y in node.outputs for use in fgraph.clients[y])
        if node not in both and all(c in inside or (c in group and i > 0) for c, i in uses):
            inside[node] = None
    if not inside:
        return
    read = dict.fromkeys([*(x for node in inside for x in node.inputs), *first, *second])
    inputs = [x for x in read if x.owner not in inside and not isinstance(x, Constant)]
    old = [y for node in group for y in node.outputs]
    branches = _branch(fgraph, inputs, first), _branch(fgraph, inputs, second)
    op = LazyIfElse(*branches, [y.type for y in old])
    new = copy_stack_trace(old, op.make_node(group[0].inputs[0], *inputs).outputs)
    fgraph.replace_all(list(zip(old, new)), reason="jaxlinker_lazy_ifelse")


@graph_rewriter
def _make_branches_lazy(fgraph: FunctionGraph) -> None:
    """Make each IfElse lazy, last first, so that a nested one is rewritten within its branch."""
    seen: set[Apply] = set()
    while pending := {node for node in fgraph.apply_nodes if isinstance(node.op, IfElse)} - seen:
        order = fgraph.toposort()
        always = _needed(fgraph.outputs)
        last, *others = (node for node in reversed(order) if node in pending)
        group = [last]
        before = _needed(last.inputs, in_branches=True)
        for node in others:
            if node.inputs[0] is last.inputs[0] and {node, last} <= always and node not in before:
                group.append(node)
                before |= _needed(node.inputs, in_branches=True)
        seen.update(group)
        _make_lazy(fgraph, order, group)


if LazyIfElse is _LazyIfElse:
    # The tag and the position are those of PyTensor's own rewrite.
    optdb.register("jaxlinker_lazy_ifelse", _make_branches_lazy, "lazy_ifelse", position=48.9)
