"""Lowerings of sums, products and comparisons of sparse matrices."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pytensor.graph import Apply, Op
from pytensor.sparse import basic
from pytensor.sparse.math import SpSum

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array, cast, namespace
from jaxlinker.numerics import sparse
from jaxlinker.numerics.sparse import SparseMatrix
from jaxlinker.numerics.sparse.arrays import take
from jaxlinker.pytensor.dispatch.sparse.structure import astype
from jaxlinker.pytensor.dispatch.sparse.values import (
    as_lowering,
    capacity,
    cast_data,
    check_shapes,
    is_direct,
    sparsify,
)
from jaxlinker.pytensor.versions import sparse_ops as math

Factor = Array | SparseMatrix
Operation = Callable[[Array, Array], Array]

# Each comparison, and its negation if it holds for two zeros: SciPy then computes that instead.
_COMPARISONS = {
    "Equal": (operator.eq, operator.ne),
    "NotEqual": (operator.ne, None),
    "LessThan": (operator.lt, None),
    "GreaterThan": (operator.gt, None),
    "LessEqual": (operator.le, operator.gt),
    "GreaterEqual": (operator.ge, operator.lt),
}


def _promoting(function: Callable[..., object], node: Apply) -> Lowering:
    """Return a lowering that casts the inputs of `function` to NumPy's common dtype."""
    dtype = np.result_type(*(v.type.dtype for v in node.inputs))
    return as_lowering(lambda *inputs: function(*(cast_data(x, dtype) for x in inputs)))


def _register_promoting(cls: type[Op], function: Callable[..., object]) -> None:
    jax_funcify.register(cls, lambda op, node: _promoting(function, node))


def _check_same_shape(x: SparseMatrix, y: Array | SparseMatrix) -> None:
    check_shapes(AssertionError, "the shape of the second operand", y.shape, x.shape)


def _combine(operation: Operation, x: SparseMatrix, y: SparseMatrix) -> SparseMatrix:
    _check_same_shape(x, y)
    return sparse.combine(operation, x, y, is_direct())


def _register_comparison(name: str, compare: Operation, negated: Operation | None) -> None:
    def with_dense(x: SparseMatrix, y: Array) -> Array:
        _check_same_shape(x, y)
        return compare(x.to_dense(), y)

    def with_sparse(x: SparseMatrix, y: SparseMatrix) -> SparseMatrix:
        hits = _combine(lambda a, b: cast((negated or compare)(a, b), "uint8"), x, y)
        if negated is None:
            return hits.sorted()
        return sparse.from_dense(1 - hits.to_dense(), x.format, None).without_zeros()

    _register_promoting(getattr(math, f"{name}SparseDense"), with_dense)
    _register_promoting(getattr(math, f"{name}SparseSparse"), with_sparse)


for _name, _operations in _COMPARISONS.items():
    _register_comparison(_name, *_operations)


def _add_data(x: SparseMatrix, y: SparseMatrix) -> SparseMatrix:
    _check_same_shape(x, y)
    message = "the matrices must store equally many entries"
    require(x.present.sum() == y.present.sum(), AssertionError, message)
    if x.kept is None and y.kept is None:
        return x.with_data(x.data + y.data)
    ranks = namespace(x.kept).maximum(x.present.cumsum() - 1, 0)
    return x.with_data(x.data + take(y.compacted(len(x.data)).data, ranks)).keep(x.kept)


def _add_dense(x: SparseMatrix, y: Array) -> Array:
    check_shapes(ValueError, "the sum's shape", np.broadcast_shapes(x.shape, y.shape), x.shape)
    return x.to_dense() + y


@jax_funcify.register(math.StructuredAddSparseDenseVector)
@jax_funcify.register(math.MultiplySparseDenseVector)
def lower_with_row_vector(op: Op) -> Lowering:
    def with_row_vector(x: SparseMatrix, y: Array) -> SparseMatrix:
        check_shapes(AssertionError, "the vector's length", len(y), x.shape[1])
        x = sparse.sum_duplicates(x)
        values = take(y, x.coordinates[1])
        if isinstance(op, math.MultiplySparseDenseVector):
            return x.scaled(values).without_zeros()
        added = namespace(x.data, values).where(x.data != 0, values, 0)
        return x.with_data(x.data + added).without_zeros()

    return as_lowering(with_row_vector)


@jax_funcify.register(math.MultiplySparseDense)
def lower_multiply_dense(op: Op, node: Apply) -> Lowering:
    dtype = node.outputs[0].type.dtype

    def multiply_dense(x: SparseMatrix, y: Array) -> SparseMatrix:
        x = astype(x, dtype)
        if y.ndim:
            _check_same_shape(x, y)
            y = take(y.ravel(), x.places)
        return x.scaled(cast(y, dtype))

    return as_lowering(multiply_dense)


@jax_funcify.register(basic.ColScaleCSC)
@jax_funcify.register(basic.RowScaleCSC)
def lower_scale(op: basic.ColScaleCSC | basic.RowScaleCSC, node: Apply) -> Lowering:
    axis = int(isinstance(op, basic.ColScaleCSC))
    dtype, factor_dtype = (v.type.dtype for v in node.inputs)
    common = np.result_type(dtype, factor_dtype)

    def scale(x: SparseMatrix, factors: Array) -> SparseMatrix:
        check_shapes(AssertionError, "the shape of the factors", factors.shape, (x.shape[axis],))
        if axis == 1 and not np.can_cast(common, dtype, "same_kind"):
            raise TypeError(f"cannot scale columns of {dtype} by factors of {factor_dtype}")
        spread = take(cast(factors, common), x.coordinates[axis])
        return cast_data(cast_data(x, common).scaled(spread), dtype)

    return as_lowering(scale)


@jax_funcify.register(SpSum)
def lower_sum(op: SpSum) -> Lowering:
    return as_lowering(lambda x: x.data.sum() if op.axis is None else x.sum(op.axis))


def _product(x: Factor, y: Any) -> Factor:
    """Return ``x @ y``, which is sparse if both are."""
    if x.shape[-1] != y.shape[0]:
        raise ValueError(f"matrices of shapes {x.shape} and {y.shape} cannot be multiplied")
    if not isinstance(x, SparseMatrix):
        return sparse.dense_product(y.T, x.T).T
    if isinstance(y, SparseMatrix):
        return sparse.sparse_product(x, y, capacity, is_direct())
    return sparse.dense_product(x, y)


def _dense_product(x: Factor, y: Factor) -> Array:
    product = _product(x, y)
    return product.to_dense() if isinstance(product, SparseMatrix) else product


def _true_product(x: SparseMatrix, y: Factor) -> SparseMatrix:
    product = _product(x, y)
    if isinstance(product, SparseMatrix):
        return product
    return sparsify(product if y.ndim == 2 else product[None], x.format)


def _scaled_product_plus(alpha: Array, x: Factor, y: Factor, z: Array) -> Array:
    product = _dense_product(x, y)
    np.broadcast_shapes(product.shape, z.shape)  # For a ValueError, where JAX raises TypeError.
    return alpha * product + z


_register_promoting(math.AddSparseDense, _add_dense)
_register_promoting(math.AddSparseSparse, partial(_combine, operator.add))
_register_promoting(math.Dot, _dense_product)
_register_promoting(math.MultiplySparseSparse, partial(_combine, operator.mul))
_register_promoting(math.StructuredDot, _product)
_register_promoting(math.Usmm, _scaled_product_plus)
jax_funcify.register(math.AddSparseSparseData, lambda op: as_lowering(_add_data))
jax_funcify.register(math.TrueDot, lambda op: as_lowering(_true_product))


@jax_funcify.register(math.SamplingDot)
def lower_sampling_dot(op: Op, node: Apply) -> Lowering:
    def sampling_dot(x: Array, y: Array, pattern: SparseMatrix) -> SparseMatrix:
        x, y = (m[None] if m.ndim == 1 else m for m in (x, y))
        shapes = (len(x), len(y)), pattern.shape
        if x.shape[1] != y.shape[1] or np.broadcast_shapes(*shapes) != pattern.shape:
            raise ValueError(f"cannot sample {x.shape} @ {y.shape}.T at shape {pattern.shape}")
        pattern = sparse.sum_duplicates(pattern)
        rows, columns = (index % max(n, 1) for index, n in zip(pattern.coordinates, shapes[0]))
        scaled = pattern.scaled(sparse.sampled_product(x, y, rows, columns, capacity))
        return cast_data(scaled, node.outputs[0].type.dtype)

    return _promoting(sampling_dot, node)
