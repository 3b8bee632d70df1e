"""Rewrites that are for speed only, in the order in which they run.

A mode that excludes "jaxlinker_tuning" skips them all, and "jaxlinker_<name>" one of them.
benchmarks/tunings.py measures what each gains.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from pytensor.compile import optdb
from pytensor.graph import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter

from jaxlinker.numerics.cpu.device import on_cpu
from jaxlinker.pytensor.tunings import (
    distances,
    exponentials,
    gathered_products,
    gaussians,
    kernel_matrices,
    layouts,
    masks,
    parameter_slices,
    sums,
    weighted_data,
)


class Tuning(NamedTuple):
    """The function `name` of `module`, which changes a graph in place."""

    module: ModuleType
    name: str
    cpu_only: bool = False


# The keys are positions in PyTensor's `optdb`, which also holds the rewrites of `rewrites`.
TUNINGS = {
    # Before PyTensor expands these Ops, after which their derivatives would pass through a maximum.
    1.9: [Tuning(exponentials, "keep_logsumexp_whole"), Tuning(exponentials, "keep_softmax_whole")],
    # After products are flattened and nodes merged.
    49.19: [
        Tuning(gaussians, "scatter_matrix"),
        Tuning(gaussians, "gaussian_gradient"),
        Tuning(gaussians, "gaussian"),
        Tuning(distances, "factor_out_scalars"),
    ],
    # After the bodies of Scans are rewritten.
    99.91: [
        Tuning(layouts, "drop_unit_axes"),
        Tuning(exponentials, "compare_arguments"),
        Tuning(exponentials, "switch_before_function"),
        Tuning(gathered_products, "pair_rows", cpu_only=True),
        Tuning(layouts, "pick_columns_by_mask", cpu_only=True),
        Tuning(layouts, "transpose_tall_matrices", cpu_only=True),
        Tuning(masks, "skip_logarithms_of_zero_counts", cpu_only=True),
        Tuning(masks, "sum_branches_apart", cpu_only=True),
    ],
    # After `rewrites.kinks` and `rewrites.switch_gradient` have made JAX's gradients PyTensor's.
    99.96: [
        Tuning(sums, "shorten_reductions"),
        # This comes after `shorten_reductions`, which cannot analyse an Op with several outputs.
        Tuning(exponentials, "share_logistic_exponentials"),
        Tuning(kernel_matrices, "compute_distinct_entries", cpu_only=True),
        Tuning(layouts, "store_designs_by_column", cpu_only=True),
        Tuning(weighted_data, "stack_weighted_data", cpu_only=True),
        Tuning(parameter_slices, "split_sliced_vectors"),
    ],
}


def _register(tuning: Tuning, position: float) -> None:
    function: Callable[[FunctionGraph], None] = getattr(tuning.module, tuning.name)
    # The disk cache hashes what `rewrite` closes over, and cannot hash the module in `tuning`.
    cpu_only = tuning.cpu_only

    @graph_rewriter
    def rewrite(fgraph: FunctionGraph) -> None:
        if not cpu_only or on_cpu():
            function(fgraph)

    tags = "jaxlinker", "jaxlinker_tuning"
    optdb.register(f"jaxlinker_{tuning.name}", rewrite, *tags, position=position)


for _start, _group in TUNINGS.items():
    for _number, _tuning in enumerate(_group):
        _register(_tuning, _start + _number / 10_000)
