"""Linear algebra on JAX arrays. Leading axes are batch axes and broadcast."""

from jaxlinker.numerics.linalg.factor import cho_solve, cholesky, solve, solve_triangular
from jaxlinker.numerics.linalg.products import matmul

__all__ = ["cho_solve", "cholesky", "matmul", "solve", "solve_triangular"]
