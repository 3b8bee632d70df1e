"""Conversions between SciPy's matrices and `SparseMatrix`, and helpers of the sparse lowerings."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike
from pytensor.sparse import SparseTensorType

from jaxlinker.lowering.registry import EVERY_INPUT, Lowering
from jaxlinker.lowering.scope import current_scope, current_step, read_size
from jaxlinker.lowering.values import Array, cast, is_traced, to_host
from jaxlinker.numerics.sparse import SparseMatrix, from_dense
from jaxlinker.pytensor.values import from_value, to_value

Matrix = TypeVar("Matrix", Array, SparseMatrix)

# Allocating for the worst case, up to this many entries, costs less than a stage that counts them.
_CHEAP_CAPACITY = 1 << 12
# Under a caller's ``jax.jit`` nothing can be counted, and a worst case above this is refused.
_MAX_CAPACITY = 1 << 24


def storage_format(type: SparseTensorType) -> str:
    """Return the format in which values of a Type are held: BSR matrices are held as CSR."""
    return "csc" if type.format == "csc" else "csr"


@to_value.register(SparseTensorType)
def _to_value(type: SparseTensorType, data: Any) -> SparseMatrix:
    if isinstance(data, SparseMatrix):
        return data
    # An Op's Python code may return another format or dtype than it declares.
    matrix = data if getattr(data, "format", None) == storage_format(type) else _convert(type, data)
    entries = np.asarray(matrix.data, type.dtype)
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    return SparseMatrix.from_compressed(
        entries, matrix.indices, matrix.indptr, shape, storage_format(type)
    )


def _convert(type: SparseTensorType, *args: object, **options: object) -> scipy.sparse.spmatrix:
    constructor = scipy.sparse.csc_matrix if type.format == "csc" else scipy.sparse.csr_matrix
    return constructor(*args, **options)


@from_value.register(SparseTensorType)
def _from_value(type: SparseTensorType, value: SparseMatrix) -> scipy.sparse.spmatrix:
    held = to_host(value).as_format(storage_format(type))
    held = held.keep(held.kept)
    dtype = np.result_type(held.data, type.dtype)  # As in SciPy, it may be wider than declared.
    arrays = np.array(held.data, dtype), np.array(held.minor), held.indptr
    return _convert(type, arrays, shape=held.shape).asformat(type.format)


def as_lowering(function: Callable[..., object], static: Collection[int] = ()) -> Lowering:
    """Return a lowering whose `function` gets all untraced arrays, in matrices too, as NumPy's."""

    def lowered(*inputs: object) -> object:
        with np.errstate(all="ignore"):
            return function(*jax.tree.map(lambda x: x if is_traced(x) else to_host(x), inputs))

    return Lowering(lowered, static=static, peek=EVERY_INPUT)


def cast_data(x: Matrix, dtype: DTypeLike) -> Matrix:
    """Convert the elements of a dense or sparse matrix."""
    return x.with_data(cast(x.data, dtype)) if isinstance(x, SparseMatrix) else cast(x, dtype)


def is_direct() -> bool:
    """Whether this is a direct call, which can end a stage, and not a caller's own trace."""
    return current_scope().direct


def capacity(count: Array, bound: int) -> int:
    """Return how many entries to allocate for `count`, which is at most `bound`.

    If `count` is read, it is rounded up to a power of two, so that new data seldom recompiles.
    """
    # `bound` changes with what a stage knows, so a step that has once read its count always does.
    if not current_step().is_measured and bound <= (
        _CHEAP_CAPACITY if is_direct() else _MAX_CAPACITY
    ):
        return bound
    return read_size(_next_power_of_two, count)


def sparsify(dense: Array, format: str) -> SparseMatrix:
    """Return the elements of a dense matrix that are not zero."""
    return from_dense(dense, format, capacity if is_direct() else lambda _, bound: bound)


def _next_power_of_two(count: jax.Array) -> jax.Array:
    return jnp.left_shift(jnp.ones_like(count), count.dtype.itemsize * 8 - jax.lax.clz(count | 1))


def check_shapes(error: type[Exception], what: str, found: object, expected: object) -> None:
    """Raise unless two shapes or lengths are equal."""
    if found != expected:
        raise error(f"{what} must be {expected} to fit the sparse matrix, got {found}")
