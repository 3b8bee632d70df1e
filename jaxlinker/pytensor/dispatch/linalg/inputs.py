"""The casts and checks that NumPy and SciPy apply before they call LAPACK."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from pytensor.tensor.linalg.dtype_utils import linalg_output_dtype

from jaxlinker.dispatch import require
from jaxlinker.lowering.values import cast
from jaxlinker.numerics.cpu.device import on_cpu


def floats(*arrays: Array) -> list[Array]:
    """Cast to the one dtype that LAPACK would work in."""
    dtype = linalg_output_dtype(*(array.dtype for array in arrays))
    return [cast(array, dtype) for array in arrays]


def doubles(*arrays: Array) -> list[Array]:
    """Cast to double precision, in which ``numpy.linalg`` decides a rank whatever the dtype."""
    dtype = linalg_output_dtype("float64", *(array.dtype for array in arrays))
    return [cast(array, dtype) for array in arrays]


def require_square(a: Array, error: Callable[[str], Exception] = np.linalg.LinAlgError) -> None:
    if a.shape[0] != a.shape[1]:
        raise error(f"expected a square matrix, got shape {a.shape}")


def require_finite(a: Array, error: Callable[[str], Exception] = ValueError) -> None:
    require(jnp.isfinite(a), error, "array must not contain infs or NaNs")


def has_schur() -> bool:
    """Whether JAX has the Schur form on this platform."""
    return on_cpu()
