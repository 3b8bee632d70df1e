"""Rewrites of the multivariate normal log density and of its symbolic gradient.

PyMC writes that density with a Cholesky factor. Where the factor has no other use, it is replaced
by `GaussianTerms`, which ``jax.grad`` differentiates in closed form. Where PyTensor has already
differentiated it, that gradient is replaced by the closed form. Below, `white` is the whitened
residual ``solve(factor, value - mean)``, with one column for each observation.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import AllocDiag, ExtractDiag
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from jaxlinker.pytensor.dispatch.linalg.gaussian import GaussianTerms
from jaxlinker.pytensor.rewrites.patterns import is_scalar
from jaxlinker.pytensor.tunings import conditioning

# The new value of each variable that a rewrite replaces.
Replacements = dict[Variable, TensorVariable]
# The positions of some axes after DimShuffles, with None for one that has been dropped.
Axes = tuple[int | None, ...]


class _Mismatch(Exception):
    """The graph is not of the form that a rewrite looks for."""


def _expect(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _core_op(node: Apply | None) -> Op | None:
    """Return a node's Op, looking through an Elemwise, or a Blockwise with no batch axes."""
    if node is None:
        return None
    if isinstance(node.op, Blockwise) and node.op.batch_ndim(node) == 0:
        return node.op.core_op
    return node.op.scalar_op if isinstance(node.op, Elemwise) else node.op


def _operands(
    variable: Variable, cls: type, count: int | None = None, **properties: object
) -> list[TensorVariable]:
    """Match an Op of class `cls`, with `count` inputs and these attributes. Return the inputs."""
    op = _core_op(variable.owner)
    _expect(isinstance(op, cls) and count in (None, len(variable.owner.inputs)))
    _expect(all(getattr(op, name) == value for name, value in properties.items()))
    return list(variable.owner.inputs)


def _transposed(variable: Variable) -> TensorVariable:
    return _operands(variable, DimShuffle, new_order=(1, 0))[0]


def _solved(variable: Variable, *, lower: bool) -> list[TensorVariable]:
    return _operands(variable, SolveTriangular, lower=lower, unit_diagonal=False)


def _covariance(factor: TensorVariable) -> TensorVariable:
    [a] = _operands(factor, Cholesky, lower=True)
    _expect(a.dtype in ("float32", "float64"))
    return a


def _equals(variable: Variable, value: ArrayLike) -> bool:
    """Whether `variable` is a constant, equal to a scalar throughout or else to an array."""
    if not isinstance(variable, Constant):
        return False
    return np.shape(value) in ((), variable.data.shape) and bool(np.all(variable.data == value))


def _factors(variable: TensorVariable) -> list[TensorVariable]:
    if not isinstance(_core_op(variable.owner), ps.Mul):
        return [variable]
    return [factor for operand in variable.owner.inputs for factor in _factors(operand)]


def _without(variable: TensorVariable, constant: ArrayLike) -> list[TensorVariable]:
    """Return the other factors of a product that has this constant among them."""
    factors = _factors(variable)
    others = [factor for factor in factors if not _equals(factor, constant)]
    _expect(others and len(others) == len(factors) - 1)
    return others


def _masked_outer_product(
    variable: TensorVariable, n: int
) -> tuple[np.floating, TensorVariable, TensorVariable]:
    """Match ``scale * tril(left @ right.T)``, which may be written as a sum over the columns."""
    if isinstance(_core_op(variable.owner), ps.Neg):
        scale, left, right = _masked_outer_product(variable.owner.inputs[0], n)
        return -scale, left, right
    by_column = isinstance(_core_op(variable.owner), Sum)
    [product] = _operands(variable, Sum, axis=(0,)) if by_column else [variable]
    masks = [x.data for x in _factors(product) if isinstance(x, Constant)]
    _expect(len(masks) == 1 and masks[0].size)
    scale = masks[0].astype(variable.dtype).flat[0]
    pair = _without(product, np.broadcast_to(scale * np.tri(n), (*masks[0].shape[:-2], n, n)))
    if len(pair) == 1:
        left, right = _operands(pair[0], Dot)
        return scale, left, _transposed(right)
    _expect(len(pair) == 2)
    if not by_column:
        _expect(pair[0].broadcastable[1] and pair[1].broadcastable[0])
        return scale, pair[0], _transposed(pair[1])
    [left] = _operands(pair[0], DimShuffle, new_order=(1, 0, "x"))
    [right] = _operands(pair[1], DimShuffle, new_order=(1, "x", 0))
    _expect(len(masks[0]) in (1, left.type.shape[1]))
    return scale, left, right


def _readers(fgraph: FunctionGraph, variable: Variable, axes: Axes) -> Iterator[tuple[Apply, Axes]]:
    """Yield the nodes that read `variable`, through any DimShuffles, and where `axes` went."""
    for node, _ in fgraph.clients[variable]:
        if isinstance(node.op, DimShuffle):
            order = node.op.new_order
            moved = tuple(order.index(axis) if axis in order else None for axis in axes)
            yield from _readers(fgraph, node.outputs[0], moved)
        else:
            yield node, axes


def _reductions(
    fgraph: FunctionGraph, node: Apply, axes: Axes, cls: type, total: TensorVariable
) -> Iterator[tuple[Variable, TensorVariable]]:
    """Pair each reader of `node`, which must reduce the first of `axes`, with its new value.

    `total` is the value of that reduction: a scalar, or a vector along the second of `axes`.
    """
    for reader, (row, *column) in _readers(fgraph, node.outputs[0], axes):
        _expect(isinstance(reader.op, cls))
        ndim = reader.inputs[0].type.ndim
        reduced = range(ndim) if reader.op.axis is None else reader.op.axis
        _expect(row in reduced)
        order = [0 if axis in column else "x" for axis in range(ndim) if axis not in reduced]
        yield reader.outputs[0], (total if 0 in order else cls()(total)).dimshuffle(order)


def _replace_distances(fgraph: FunctionGraph, white: Variable, new: TensorVariable) -> Replacements:
    """Replace ``(white**2).sum(0)``, which must be the only use of `white`."""
    found: Replacements = {}
    for node, axes in _readers(fgraph, white, (0, 1)):
        _expect(isinstance(_core_op(node), ps.Sqr))
        found.update(_reductions(fgraph, node, axes, Sum, new))
    return found


def _terms(fgraph: FunctionGraph, a: TensorVariable, b: TensorVariable) -> list[TensorVariable]:
    """Return the outputs of `GaussianTerms`, reusing a node that `_gradient` has made."""
    for node, _ in fgraph.clients[a]:
        if isinstance(node.op, GaussianTerms) and node.inputs == [a, b]:
            return list(map(pt.as_tensor, node.outputs))
    return _new_terms(a, b[:, None] if b.ndim == 1 else b, inverse=False)


def _new_terms(a: Variable, b: Variable, *, inverse: bool) -> list[TensorVariable]:
    return list(map(pt.as_tensor, GaussianTerms(inverse=inverse).make_node(a, b).outputs))


def _density(fgraph: FunctionGraph, white: TensorVariable) -> Replacements:
    """Replace all that is computed from the factor in ``white = solve(factor, b)``."""
    factor, b = _solved(white, lower=True)
    a = _covariance(factor)
    _expect(a.dtype == b.dtype)
    half_log_determinant, distances, *_ = _terms(fgraph, a, b)
    found = _replace_distances(fgraph, white, distances)
    for node, axes in _readers(fgraph, factor, (0, 1)):
        if node is white.owner:
            continue
        op = node.op
        _expect(isinstance(op, ExtractDiag) and (op.offset, {op.axis1, op.axis2}) == (0, {*axes}))
        for reader, along in _readers(fgraph, node.outputs[0], (node.outputs[0].type.ndim - 1,)):
            if isinstance(_core_op(reader), ps.Log):
                found.update(_reductions(fgraph, reader, along, Sum, half_log_determinant))
                continue
            # PyMC's test that the matrix is positive definite.
            _expect(isinstance(_core_op(reader), ps.GT) and _equals(reader.inputs[1], 0))
            _expect(is_scalar(reader.inputs[1]))
            found.update(_reductions(fgraph, reader, along, All, ~pt.isnan(half_log_determinant)))
    return found


def _factor_cotangent(
    fgraph: FunctionGraph, twice_solved: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    """Match Cholesky's pullback up to its second solve. Return the factor and its cotangent."""
    upper, once_solved = _solved(twice_solved, lower=False)
    also_upper, halved = _solved(_transposed(once_solved), lower=False)
    factor = _transposed(upper)
    n = factor.type.shape[0]
    _expect(also_upper is upper and n is not None)
    masked, correction = _operands(halved, ps.Sub)
    [product, *others] = _without(masked, np.tri(n).T)
    [half_diagonal] = _operands(correction, AllocDiag, offset=0)
    [diagonal, *more] = _without(half_diagonal, 0.5)
    [product_again] = _operands(diagonal, ExtractDiag, offset=0)
    left, cotangent = _operands(product_again, Dot)
    _expect(not (others or more) and _transposed(product) is product_again and left is upper)
    # The pullback goes on to use only the symmetric part of this.
    for node, _ in _readers(fgraph, twice_solved, ()):
        if isinstance(node.op, ExtractDiag):
            _expect(node.op.offset == 0 and node.inputs[0] is twice_solved)
        else:
            _expect(isinstance(_core_op(node), ps.Add) and len(node.inputs) == 2)
            first, second = node.inputs
            _expect(first is twice_solved and _transposed(second) is twice_solved)
    return factor, cotangent


def _gradient(fgraph: FunctionGraph, twice_solved: TensorVariable) -> Replacements:
    """Replace the pullback of Cholesky, if its cotangent is that of a Gaussian log density.

    That is ``tril(solve(factor.T, weights * white) @ white.T) + diag(weight / diag(factor))``.
    """
    factor, cotangent = _factor_cotangent(fgraph, twice_solved)
    n = factor.type.shape[0]
    masked, steps, *positions = _operands(
        cotangent, AdvancedIncSubtensor, 4, set_instead_of_inc=False
    )
    _expect(all(_equals(position, np.arange(n)) for position in positions))
    weight, diagonal = _operands(steps, ps.TrueDiv)
    _expect(weight.broadcastable[0] and _operands(diagonal, ExtractDiag, offset=0) == [factor])
    scale, back, white = _masked_outer_product(masked, n)
    upper, weighted = _solved(back, lower=False)
    also_factor, b = _solved(white, lower=True)
    a = _covariance(factor)
    _expect(_transposed(upper) is factor and also_factor is factor and a.dtype == b.dtype)
    _expect(isinstance(_core_op(weighted.owner), ps.Neg | ps.Mul))
    scales = [x for x in weighted.owner.inputs if x is not white]
    _expect(len(scales) == len(weighted.owner.inputs) - 1)
    _expect(all(x.broadcastable[0] for x in scales))
    _, _, inverse, solved = _new_terms(a, b, inverse=True)
    scaled = weighted.owner.op(solved, *scales)
    outer = (scale * scaled) @ solved.T
    return {twice_solved: (outer + weight * inverse) / 2, back: scaled}


def _is_only_totalled(fgraph: FunctionGraph, variable: Variable) -> bool:
    """Whether all that is computed from `variable` depends on its sum alone."""
    for node, position in fgraph.clients[variable]:
        op = _core_op(node)
        if isinstance(op, Sum) and node.outputs[0].type.ndim == 0:
            continue
        others = node.inputs[:position] + node.inputs[position + 1 :]
        linear = (
            isinstance(op, ps.Add | ps.Sub | ps.Neg | DimShuffle)
            or (isinstance(op, ps.Mul) and all(map(is_scalar, others)))
            or (isinstance(op, CheckAndRaise) and position == 0)
            or (isinstance(op, ps.Switch) and position > 0 and is_scalar(node.inputs[0]))
        )
        if not (linear and _is_only_totalled(fgraph, node.outputs[0])):
            return False
    return True


def _from_scatter_matrix(fgraph: FunctionGraph, white: TensorVariable) -> Replacements:
    """For constant data, whiten their mean and a root of their scatter matrix, not every row."""
    factor, b = _solved(white, lower=True)
    observed, mean = (b, None) if isinstance(b, Constant) else _operands(b, ps.Sub)
    if not (isinstance(observed, Constant) and b.ndim == 2 and b.dtype in ("float32", "float64")):
        raise _Mismatch
    data = observed.data
    rows, count = data.shape
    _expect(count > 4 * rows and conditioning.is_moderate(data.T))
    _expect(not conditioning.is_nearly_constant(data.T))
    _expect(mean is None or mean.broadcastable[1])
    centre = data.mean(1, keepdims=True, dtype=np.float64)
    scatter = np.transpose(np.linalg.qr((data - centre).T, mode="r")) / np.sqrt(count)
    columns = pt.constant(np.hstack([scatter, centre]).astype(b.dtype))
    if mean is not None:
        _expect(rows == b.type.shape[0])
        columns -= pt.switch(np.arange(rows + 1) == rows, mean, np.zeros((), b.dtype))
    average = pt.sqr(white.owner.op(factor, columns)).sum()
    found = _replace_distances(fgraph, white, pt.as_tensor(pt.alloc(average, count)))
    _expect(all(is_scalar(x) or _is_only_totalled(fgraph, x) for x in found))
    return found


def _rewriter(
    match: Callable[[FunctionGraph, TensorVariable], Replacements],
) -> Callable[[FunctionGraph], object]:
    """Return a rewrite that tries `match` on the output of each `Blockwise` node."""

    @node_rewriter([Blockwise])
    def gaussian(fgraph: FunctionGraph, node: Apply) -> Replacements | None:
        try:
            found = match(fgraph, pt.as_tensor(node.outputs[0]))
        except _Mismatch:
            return None
        return {old: new.astype(old.type.dtype) for old, new in found.items()}

    return dfs_rewriter(gaussian).rewrite


scatter_matrix = _rewriter(_from_scatter_matrix)
gaussian_gradient = _rewriter(_gradient)
gaussian = _rewriter(_density)
