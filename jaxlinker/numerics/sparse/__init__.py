"""CSR and CSC matrices, and their mathematics with the stored structure that SciPy gives.

Every function takes NumPy and JAX arrays in any mix, and does in NumPy whatever follows from the
NumPy ones alone. A constant structure thus costs nothing at run time, whatever the data.
"""

from jaxlinker.numerics.sparse.arrays import Room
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

__all__ = [
    "Room",
    "SparseMatrix",
    "assigned",
    "combine",
    "dense_product",
    "diagonal",
    "from_dense",
    "lookup",
    "put_rows",
    "sampled_product",
    "sparse_product",
    "stack",
    "submatrix",
    "sum_duplicates",
    "take_rows",
]
