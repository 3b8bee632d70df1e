"""``numpy.linalg`` on JAX arrays, with a `LinAlgError` where JAX would give NaN."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array
from numpy.linalg import LinAlgError

from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import canonical
from jaxlinker.numerics import linalg
from jaxlinker.numerics.linalg import factors
from jaxlinker.numerics.linalg.products import in_full_precision
from jaxlinker.numerics.linalg.stacks import mirror, promote, triangle

_MATRIX = (-2, -1)


def _inexact(x: Array) -> Array:
    return promote(x)[0]


def _matrices(a: Array) -> Array:
    if a.ndim < 2:
        raise LinAlgError(
            f"{a.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    return _inexact(a)


def _square(a: Array) -> Array:
    a = _matrices(a)
    if a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"Last 2 dimensions of the array must be square, got shape {a.shape}")
    return a


def _checked(result: Array, message: str, *given: Array) -> Array:
    """Raise for a matrix that is all NaN though its inputs were finite, as one that failed is."""
    if 0 not in result.shape:
        passed = ~jnp.isnan(result).all(_MATRIX)
        for x in given:
            passed |= ~jnp.isfinite(x).all(_MATRIX)
        require(passed, LinAlgError, message)
    return result


def _solve(a: Array, b: Array) -> Array:
    a, columns = _square(a), _inexact(b[:, None] if b.ndim == 1 else b)
    if not b.ndim or columns.shape[-2] != a.shape[-1]:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} are not aligned")
    x = _checked(linalg.solve(a, columns), "Singular matrix", a, columns)
    return x[..., 0] if b.ndim == 1 else x


def _cholesky(a: Array, upper: bool) -> Array:
    factor = linalg.cholesky(_square(a), lower=not upper)
    corners = factor[..., -1:, -1:]
    _checked(corners, "Matrix is not positive definite", triangle(a, lower=not upper))
    return factor


def _eigh(a: Array, lower: bool) -> Sequence[Array]:
    return tuple(jnp.linalg.eigh(mirror(_square(a), lower=lower), symmetrize_input=False))


def _finite(a: Array) -> Array:
    require(jnp.isfinite(a), LinAlgError, "Array must not contain infs or NaNs")
    return a


def _without_nans(a: Array) -> Array:
    require(~jnp.isnan(a), LinAlgError, "SVD did not converge")
    return _matrices(a)


def _qr(a: Array, mode: str) -> Array | Sequence[Array]:
    return in_full_precision(partial(jnp.linalg.qr, mode=mode), _matrices(a))


def _pinv(a: Array, rcond: Array) -> Array:
    """NumPy factors in 64 bits, so its small default holds for any dtype."""
    a = _without_nans(a)
    wide = a.astype(jnp.promote_types(a.dtype, canonical("float64")))
    if jnp.finfo(wide.dtype).bits < 64:  # The caller has 64 bits off.
        rcond = jnp.maximum(rcond, jnp.finfo(wide.dtype).eps * sum(a.shape[-2:]))
    return factors.pinv(wide, jnp.zeros_like(rcond), rcond, False).astype(a.dtype)


def _norm(x: Array, ord: float | str | None, axis: tuple[int, ...] | None, keepdims: bool) -> Array:
    return jnp.linalg.norm(_inexact(x), ord, axis, keepdims)


FUNCTIONS: dict[str, Callable[..., Array | Sequence[Array]]] = {
    "solve": _solve,
    "inv": lambda a: _checked(linalg.inv(_square(a)), "Singular matrix", a),
    "det": lambda a: linalg.det(_square(a)),
    "slogdet": lambda a: linalg.slogdet(_square(a)),
    "cholesky": _cholesky,
    "eigh": _eigh,
    "eigvalsh": lambda a, lower: jnp.linalg.eigvalsh(mirror(_square(a), lower=lower)),
    "eig": lambda a: factors.eig(_finite(_square(a))),
    "eigvals": lambda a: jnp.linalg.eigvals(_finite(_square(a))),
    "svd": lambda a, full_matrices: jnp.linalg.svd(_without_nans(a), full_matrices),
    "svdvals": lambda a: jnp.linalg.svdvals(_without_nans(a)),
    "qr": _qr,
    "pinv": _pinv,
    "norm": _norm,
}
