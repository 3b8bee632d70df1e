"""Lowerings of Ops that take or return a matrix as SciPy's arrays: data, indices and indptr."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from pytensor.graph import Apply
from pytensor.sparse.basic import CSM, CSMGrad, CSMProperties
from pytensor.sparse.math import StructuredDotGradCSC, StructuredDotGradCSR

from jaxlinker.lowering import masked
from jaxlinker.lowering.masked import Masked, NoFixedShape
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import current_step, read_size, require
from jaxlinker.lowering.values import Array, Known, cast, is_known, is_traced, namespace
from jaxlinker.numerics import sparse
from jaxlinker.numerics.sparse import SparseMatrix
from jaxlinker.numerics.sparse.matrix import oriented
from jaxlinker.pytensor.dispatch.sparse.values import (
    as_lowering,
    capacity,
    cast_data,
    check_shapes,
)

Vector = Array | Masked


@dataclass(frozen=True, eq=False)
class _Indices(Masked):
    """Masked indices from CSMProperties. `source` holds its matrix, indices and indptr."""

    source: Any = None


@jax_funcify.register(CSMProperties)
def lower_properties(op: CSMProperties) -> Lowering:
    def properties(x: SparseMatrix) -> list[Vector]:
        indptr = cast(x.indptr, "int32")
        shape = np.array(x.shape, "int32")
        if is_traced(x.kept) and x.data.size and current_step().may_mask:
            data, minor = (
                masked.select(jnp.asarray(a), x.kept, 0) for a in (x.data, cast(x.minor, "int32"))
            )
            indices = _Indices(minor.data, x.kept, 0, source=(x, minor.data, indptr))
            return [data, indices, indptr, shape]
        if x.kept is not None:
            x = x.compacted(read_size(jnp.sum, x.kept))
        return [x.data, x.minor, indptr, shape]

    return as_lowering(properties)


def _structure(indices: Vector, indptr: Array, shape: tuple[int, int], format: str) -> SparseMatrix:
    """Check `indices` and `indptr`, and return their matrix with placeholder data."""
    n_major, n_minor = oriented(shape, format)
    if min(shape) < 0:
        raise ValueError(f"the shape of a sparse matrix cannot be negative, got {shape}")
    check_shapes(ValueError, "the shape of indptr", indptr.shape, (n_major + 1,))
    if isinstance(indices, Masked):
        if not isinstance(indices, _Indices):
            raise NoFixedShape
        matrix, own_indices, own_indptr = indices.source
        same = indices.data is own_indices and indptr is own_indptr
        if not (same and (matrix.shape, matrix.format) == (shape, format)):
            raise NoFixedShape
        return matrix
    indices, indptr = cast(indices, "int64"), cast(indptr, "int64")
    require(indptr[0] == 0, ValueError, "indptr must start with 0, got {value}", indptr[0])
    require(indptr[1:] >= indptr[:-1], ValueError, "indptr must not decrease")
    message = f"indptr ends with {{value}}, but there are {len(indices)} entries"
    require(indptr[-1] <= len(indices), ValueError, message, indptr[-1])
    fits = (indices >= 0) & (indices < n_minor)
    if not (is_known(fits) and fits.all()):
        unused = np.arange(len(indices)) >= indptr[-1]
        message = f"index {{value}} is out of bounds for a sparse axis of size {n_minor}"
        require(fits | unused, ValueError, message, indices)
    dtype = "int32" if max(*shape, len(indices)) < 2**31 else "int64"
    arrays = np.zeros(len(indices), bool), cast(indices, dtype), cast(indptr, dtype)
    return SparseMatrix.from_compressed(*arrays, shape, format)


def _filled(structure: SparseMatrix, data: Any, indices: Any) -> SparseMatrix:
    """Return `structure` with `data`, which has one element for each of `indices`."""
    if isinstance(data, Masked) or isinstance(indices, Masked):
        if getattr(data, "mask", None) is not getattr(indices, "mask", None):
            raise NoFixedShape
        data, indices = data.data, indices.data
    check_shapes(ValueError, "the shape of the data", data.shape, indices.shape)
    return structure.with_data(data[: len(structure.major)]).keep(structure.kept)


def _per_index(values: Array, structure: SparseMatrix, indices: Vector) -> Vector:
    """Turn one value for each entry of `structure` into one for each of `indices`."""
    if isinstance(indices, Masked):
        return masked.select(jnp.asarray(values), indices.mask, 0)
    xp = namespace(values, structure.kept)
    return xp.pad(xp.where(structure.present, values, 0), (0, len(indices) - len(values)))


def _read_shape(shape: np.ndarray) -> tuple[int, int]:
    if len(shape) != 2:
        raise ValueError(f"the shape of a sparse matrix has two lengths, got {shape}")
    return int(shape[0]), int(shape[1])


def _also_masked(function: Callable[..., object], static: Collection[int] = ()) -> Lowering:
    """Return a lowering whose function takes `Masked` inputs as well."""
    lowering = as_lowering(function, static)
    return replace(lowering, masked=lowering.fn)


@jax_funcify.register(CSM)
def lower_csm(op: CSM) -> Lowering:
    def csm(data: Vector, indices: Vector, indptr: Array, shape: Known) -> SparseMatrix:
        return _filled(_structure(indices, indptr, _read_shape(shape), op.format), data, indices)

    return _also_masked(csm, static=[3])


@jax_funcify.register(CSMGrad)
def lower_csm_grad(op: CSMGrad) -> Lowering:
    def csm_grad(_: Vector, indices: Vector, indptr: Array, shape: Known, *gradient: Any) -> Vector:
        size = _read_shape(shape)
        # The Op is not told the format, and it matters only to masked indices of a square matrix.
        format = "csr" if len(indptr) - 1 == size[0] else "csc"
        if isinstance(indices, _Indices):
            format = indices.source[0].format
        x = _structure(indices, indptr, size, format)
        g = _filled(_structure(gradient[1], gradient[2], size, format), *gradient[:2])
        return _per_index(sparse.lookup(g, *x.coordinates), x, indices)

    return _also_masked(csm_grad, static=[3])


@jax_funcify.register(StructuredDotGradCSC)
@jax_funcify.register(StructuredDotGradCSR)
def lower_structured_dot_grad(
    op: StructuredDotGradCSC | StructuredDotGradCSR, node: Apply
) -> Lowering:
    format = "csc" if isinstance(op, StructuredDotGradCSC) else "csr"
    dtype = np.result_type(*(v.type.dtype for v in node.inputs[2:]))

    def structured_dot_grad(
        indices: Vector, indptr: Array, b: Array | Masked, g: Array | Masked
    ) -> Vector:
        if isinstance(b, Masked) or isinstance(g, Masked):
            raise NoFixedShape
        check_shapes(ValueError, "the gradient's number of columns", g.shape[1], b.shape[1])
        a = _structure(indices, indptr, (g.shape[0], b.shape[0]), format)
        g, b = cast_data(g, dtype), cast_data(b, dtype)
        values = sparse.sampled_product(g, b, *a.coordinates, capacity)
        return _per_index(values, a, indices)

    return _also_masked(structured_dot_grad)
