"""Lowerings of sums, products and comparisons of sparse matrices."""

import operator
from typing import Any

import numpy as np
from pytensor.sparse import basic

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import cast, namespace
from jaxlinker.numerics import sparse
from jaxlinker.numerics.sparse import SparseMatrix
from jaxlinker.numerics.sparse.arrays import take
from jaxlinker.pytensor.dispatch.sparse.structure import astype
from jaxlinker.pytensor.dispatch.sparse.values import (
    check_shapes,
    is_direct,
    lowering,
    room,
    sparsify,
    typed,
)
from jaxlinker.pytensor.versions import sparse_ops as math

# SciPy takes a comparison of sparse matrices that is true for two zeros as a negated one.
_COMPARISONS = {
    "Equal": (operator.eq, operator.ne),
    "NotEqual": (operator.ne, None),
    "LessThan": (operator.lt, None),
    "GreaterThan": (operator.gt, None),
    "LessEqual": (operator.le, operator.gt),
    "GreaterEqual": (operator.ge, operator.lt),
}


def _promoting(function: Any, node: Any) -> Lowering:
    """Return a lowering whose inputs come in NumPy's common dtype."""
    dtype = np.result_type(*(v.type.dtype for v in node.inputs))
    return lowering(lambda *inputs: function(*(typed(x, dtype) for x in inputs)))


def _check_same_shape(x: Any, y: Any) -> None:
    check_shapes(AssertionError, "the shape of the second operand", y.shape, x.shape)


def _combine(operation: Any, x: SparseMatrix, y: SparseMatrix) -> SparseMatrix:
    _check_same_shape(x, y)
    return sparse.combine(operation, x, y, is_direct())


@jax_funcify.register(math.AddSparseSparse)
@jax_funcify.register(math.MultiplySparseSparse)
def lower_combination(op: Any, node: Any) -> Lowering:
    operation = operator.add if isinstance(op, math.AddSparseSparse) else operator.mul
    return _promoting(lambda x, y: _combine(operation, x, y), node)


def _register_comparison(name: str, compare: Any, negated: Any) -> None:
    def with_dense(x: SparseMatrix, y: Any) -> Any:
        _check_same_shape(x, y)
        return compare(x.to_dense(), y)

    def with_sparse(x: SparseMatrix, y: SparseMatrix) -> SparseMatrix:
        hits = _combine(lambda a, b: cast((negated or compare)(a, b), "uint8"), x, y)
        if negated is None:
            return hits.sorted()
        return sparse.from_dense(1 - hits.to_dense(), x.format, None).without_zeros()

    def register(kind: str, function: Any) -> None:
        cls = getattr(math, f"{name}Sparse{kind}")
        jax_funcify.register(cls, lambda op, node: _promoting(function, node))

    register("Dense", with_dense)
    register("Sparse", with_sparse)


for _name, _operations in _COMPARISONS.items():
    _register_comparison(_name, *_operations)


@jax_funcify.register(math.AddSparseSparseData)
def lower_add_data(op: Any) -> Lowering:
    def add_data(x: SparseMatrix, y: SparseMatrix) -> SparseMatrix:
        _check_same_shape(x, y)
        message = "the matrices must store equally many entries"
        require(x.present.sum() == y.present.sum(), AssertionError, message)
        if x.kept is None and y.kept is None:
            return x.with_data(x.data + y.data)
        ranks = namespace(x.kept).maximum(x.present.cumsum() - 1, 0)
        return x.with_data(x.data + take(y.compacted(len(x.data)).data, ranks)).keep(x.kept)

    return lowering(add_data)


@jax_funcify.register(math.AddSparseDense)
def lower_add_dense(op: Any, node: Any) -> Lowering:
    def add_dense(x: SparseMatrix, y: Any) -> Any:
        check_shapes(ValueError, "the sum's shape", np.broadcast_shapes(x.shape, y.shape), x.shape)
        return x.to_dense() + y

    return _promoting(add_dense, node)


@jax_funcify.register(math.StructuredAddSparseDenseVector)
@jax_funcify.register(math.MultiplySparseDenseVector)
def lower_with_row_vector(op: Any) -> Lowering:
    def with_row_vector(x: SparseMatrix, y: Any) -> SparseMatrix:
        check_shapes(AssertionError, "the vector's length", len(y), x.shape[1])
        x = sparse.sum_duplicates(x)
        values = take(y, x.coordinates[1])
        if isinstance(op, math.MultiplySparseDenseVector):
            return x.scaled(values).without_zeros()
        added = namespace(x.data, values).where(x.data != 0, values, 0)
        return x.with_data(x.data + added).without_zeros()

    return lowering(with_row_vector)


@jax_funcify.register(math.MultiplySparseDense)
def lower_multiply_dense(op: Any, node: Any) -> Lowering:
    dtype = node.outputs[0].type.dtype

    def multiply_dense(x: SparseMatrix, y: Any) -> SparseMatrix:
        x = astype(x, dtype)
        if y.ndim:
            _check_same_shape(x, y)
            y = take(y.ravel(), x.places)
        return x.scaled(cast(y, dtype))

    return lowering(multiply_dense)


@jax_funcify.register(basic.ColScaleCSC)
@jax_funcify.register(basic.RowScaleCSC)
def lower_scale(op: Any, node: Any) -> Lowering:
    axis = int(isinstance(op, basic.ColScaleCSC))
    dtype, factor_dtype = (v.type.dtype for v in node.inputs)
    common = np.result_type(dtype, factor_dtype)

    def scale(x: SparseMatrix, factors: Any) -> SparseMatrix:
        check_shapes(AssertionError, "the shape of the factors", factors.shape, (x.shape[axis],))
        if axis == 1 and not np.can_cast(common, dtype, "same_kind"):
            raise TypeError(f"cannot scale columns of {dtype} by factors of {factor_dtype}")
        spread = take(cast(factors, common), x.coordinates[axis])
        return typed(typed(x, common).scaled(spread), dtype)

    return lowering(scale)


@jax_funcify.register(math.SpSum)
def lower_sum(op: Any) -> Lowering:
    return lowering(lambda x: x.data.sum() if op.axis is None else x.sum(op.axis))


def _product(x: Any, y: Any) -> Any:
    """Return ``x @ y``, which is sparse if both are."""
    if x.shape[-1] != y.shape[0]:
        raise ValueError(f"matrices of shapes {x.shape} and {y.shape} cannot be multiplied")
    if not isinstance(x, SparseMatrix):
        return sparse.dense_product(y.T, x.T).T
    if isinstance(y, SparseMatrix):
        return sparse.sparse_product(x, y, room, is_direct())
    return sparse.dense_product(x, y)


def _dense_product(x: Any, y: Any) -> Any:
    product = _product(x, y)
    return product.to_dense() if isinstance(product, SparseMatrix) else product


def _true_product(x: SparseMatrix, y: Any) -> SparseMatrix:
    product = _product(x, y)
    if isinstance(product, SparseMatrix):
        return product
    return sparsify(product if y.ndim == 2 else product[None], x.format)


@jax_funcify.register(math.StructuredDot)
def lower_structured_dot(op: Any, node: Any) -> Lowering:
    return _promoting(_product, node)


@jax_funcify.register(math.Dot)
def lower_dot(op: Any, node: Any) -> Lowering:
    return _promoting(_dense_product, node)


@jax_funcify.register(math.TrueDot)
def lower_true_dot(op: Any) -> Lowering:
    return lowering(_true_product)


@jax_funcify.register(math.Usmm)
def lower_scaled_product_plus(op: Any, node: Any) -> Lowering:
    def scaled_product_plus(alpha: Any, x: Any, y: Any, z: Any) -> Any:
        product = _dense_product(x, y)
        np.broadcast_shapes(product.shape, z.shape)  # JAX would raise a TypeError.
        return alpha * product + z

    return _promoting(scaled_product_plus, node)


@jax_funcify.register(math.SamplingDot)
def lower_sampling_dot(op: Any, node: Any) -> Lowering:
    def sampling_dot(x: Any, y: Any, pattern: SparseMatrix) -> SparseMatrix:
        x, y = (m[None] if m.ndim == 1 else m for m in (x, y))
        shapes = (len(x), len(y)), pattern.shape
        if x.shape[1] != y.shape[1] or np.broadcast_shapes(*shapes) != pattern.shape:
            raise ValueError(f"cannot sample {x.shape} @ {y.shape}.T at shape {pattern.shape}")
        pattern = sparse.sum_duplicates(pattern)
        rows, columns = (index % max(n, 1) for index, n in zip(pattern.coordinates, shapes[0]))
        scaled = pattern.scaled(sparse.sampled_product(x, y, rows, columns, room))
        return typed(scaled, node.outputs[0].type.dtype)

    return _promoting(sampling_dot, node)
