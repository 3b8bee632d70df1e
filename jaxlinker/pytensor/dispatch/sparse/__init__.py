"""Lowerings of PyTensor's sparse Ops, whose values are `SparseMatrix` pytrees."""

from jaxlinker.pytensor.dispatch.sparse import (  # noqa: F401  (importing registers them)
    arithmetic,
    compressed,
    structure,
    values,
)
