"""CSR and CSC matrices, and their mathematics with the stored structure that SciPy gives.

Every function takes NumPy and JAX arrays in any mix, and does in NumPy whatever follows from the
NumPy ones alone. So a constant sparsity pattern costs nothing at run time.
"""

# ruff: noqa: F401  (these imports are the package's interface)
from jaxlinker.numerics.sparse.arrays import Capacity
from jaxlinker.numerics.sparse.matrix import SparseMatrix
from jaxlinker.numerics.sparse.merging import assigned, combine, stack, sum_duplicates
from jaxlinker.numerics.sparse.products import dense_product, sampled_product, sparse_product
from jaxlinker.numerics.sparse.selection import (
    diagonal,
    from_dense,
    lookup,
    put_rows,
    submatrix,
    take_rows,
)
