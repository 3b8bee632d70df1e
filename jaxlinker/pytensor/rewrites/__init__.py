"""Selects the rewrites that run before linking: PyTensor's, and ours, tagged "jaxlinker".

Of PyTensor's, those tagged "jax" are chosen one by one: some import the stock lowerings, which
changes JAX's precision, and some work around limits that our linker does not have.
"""

from pytensor.graph.rewriting.db import RewriteDatabaseQuery

from jaxlinker.pytensor import versions
from jaxlinker.pytensor.rewrites import (  # noqa: F401  (importing registers them)
    inline,
    kinks,
    sparse,
    switch_gradient,
    widths,
    windows,
    workarounds,
)

REQUIRED = ("minimum_compile", "lazy_ifelse", "jaxlinker_sparse_shape", *versions.REQUIRED)
EXCLUDED = (
    # XLA fuses, allocates and calls BLAS itself.
    "cxx_only",
    "BlasOpt",
    "fusion",
    "inplace",
    "local_careduce_fusion",
    "scan_reduce_trace_prealloc",
    # These factor with LAPACK's pivots and tridiagonal routines.
    "reuse_decomposition_multiple_solves",
    "scan_split_non_sequence_decomposition_and_solve",
    # These let an index out of range pass, or shapes that do not broadcast.
    "local_elemwise_alloc",
    "local_adv_idx_to_slice",
    "extract_diag_lift_pass",
    "local_advanced_subtensor_remove_broadcastable_index",
    "local_advanced_inc_subtensor_remove_broadcastable_index",
    "specialize_matmul_to_batched_dot",
    # This wraps an index past the end of a trace, and makes the number of steps follow the index.
    "scan_reduce_nsteps",
    # This reads the wrong row of a slice of length one with a negative step.
    "local_dimshuffle_subtensor",
    # Indexing by a mask can be compiled with fixed shapes, and `nonzero` cannot.
    "bool_idx_to_nonzero",
    # For a mode that asks for the tag "jax".
    "jax_boolean_indexing_set_or_inc",
    "jax_boolean_indexing_sum",
    "jax_shape_parameter_as_tuple",
    "jax_blockwise_unbatched_scalar_inputs",
    "jax_size_parameter_as_tuple",
    "jax_random_vars_rewrites",
    *versions.EXCLUDED,
)
QUERY = RewriteDatabaseQuery(include=["fast_run", "jaxlinker", "scan_save_mem_no_prealloc"])
