"""Linear algebra on JAX arrays. Leading axes are batch axes and broadcast."""

from jaxlinker.numerics.linalg.general import det, inv, slogdet, solve
from jaxlinker.numerics.linalg.positive import cho_solve, cholesky
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.triangular import solve_triangular

__all__ = ["cho_solve", "cholesky", "det", "inv", "matmul", "slogdet", "solve", "solve_triangular"]
