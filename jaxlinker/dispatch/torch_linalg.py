"""Lowerings of ``torch.linalg`` by PyTorch's rules, beside NumPy's ``matmul`` in linalg.py."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.numerics import linalg
from jaxlinker.numerics.linalg import factors, indefinite
from jaxlinker.numerics.linalg.functions import expm
from jaxlinker.numerics.linalg.products import in_full_precision
from jaxlinker.numerics.linalg.stacks import adjoint
from jaxlinker.ops.torch_linalg import MatrixFunction


def _solve(a: Array, b: Array) -> Array:
    holds_vectors = b.shape == a.shape[:-1]
    return linalg.solve(a, b[..., None])[..., 0] if holds_vectors else linalg.solve(a, b)


def _householder_product(packed: Array, scales: Array) -> Array:
    rows, columns = packed.shape[-2:]
    return factors.reflect(packed, scales, jnp.eye(rows, columns, dtype=packed.dtype), False)


_FUNCTIONS: dict[str, Callable[..., Array | Sequence[Array]]] = {
    "adjoint": adjoint,
    "det": linalg.det,
    "slogdet": linalg.slogdet,
    "inv": linalg.inv,
    "pinv": factors.pinv,
    "expm": expm,
    "hermitian": factors.hermitian,
    "solve": _solve,
    "solve_triangular": lambda a, b, upper, unit: linalg.solve_triangular(
        a, b, lower=not upper, unit_diagonal=unit
    ),
    "cholesky": factors.cholesky,
    "cholesky_solve": factors.cholesky_solve,
    "lu_factor": factors.lu_factor,
    "lu_unpack": factors.lu_unpack,
    "lu_solve": factors.lu_solve,
    "ldl_factor": indefinite.ldl_factor,
    "ldl_solve": indefinite.ldl_solve,
    "qr": lambda a, mode: in_full_precision(lambda a: jnp.linalg.qr(a, mode), a),
    "reflectors": factors.reflectors,
    "reflect": factors.reflect,
    "householder_product": _householder_product,
    "svd": factors.svd,
    "svdvals": jnp.linalg.svdvals,
    "eigh": lambda a: jnp.linalg.eigh(a, symmetrize_input=False),
    "eig": factors.eig,
    "eigvals": jnp.linalg.eigvals,
}


@jax_funcify.register(MatrixFunction)
def lower_matrix_function(op: MatrixFunction) -> Lowering:
    return Lowering(lambda *inputs: _FUNCTIONS[op.name](*inputs, *op.options))
