"""Lowerings of ``pytensor.tensor.linalg``, for single matrices: Blockwise maps them."""

from jaxlinker.pytensor.dispatch.linalg import (  # noqa: F401  (importing registers them)
    decomposition,
    equations,
    functions,
    gaussian,
    solvers,
    spectra,
)
