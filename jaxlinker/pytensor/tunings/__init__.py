"""Rewrites that are for speed only, in the order in which they run.

A mode that excludes "jaxlinker_tuning" skips them all, and "jaxlinker_<name>" one of them.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from pytensor.compile import optdb
from pytensor.graph import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter

from jaxlinker.numerics.cpu.device import on_cpu
from jaxlinker.pytensor.tunings import (
    bounds,
    distances,
    exponentials,
    gaussians,
    layouts,
    masks,
    pairs,
    pieces,
    recurrences,
    sums,
)


class Tuning(NamedTuple):
    """The function `name` of `module`, which changes a graph in place."""

    module: ModuleType
    name: str
    cpu_only: bool = False


# By their place among PyTensor's rewrites and those of `rewrites`.
TUNINGS = {
    # Before PyTensor writes these out, so that their derivatives would pass through a maximum.
    1.9: [Tuning(exponentials, "keep_logsumexp_whole"), Tuning(exponentials, "keep_softmax_whole")],
    # After products are flattened and nodes merged.
    49.19: [
        Tuning(gaussians, "scatter_matrix"),
        Tuning(gaussians, "gaussian_gradient"),
        Tuning(gaussians, "gaussian"),
        Tuning(gaussians, "outer_products"),
        Tuning(distances, "factor_out_scalars"),
    ],
    # After the bodies of Scans are rewritten.
    99.91: [
        Tuning(recurrences, "carry_squares"),
        Tuning(layouts, "drop_unit_axes"),
        Tuning(bounds, "compare_arguments"),
        Tuning(exponentials, "switch_before_function"),
        Tuning(pairs, "pair_rows", cpu_only=True),
        Tuning(layouts, "add_columns"),
        Tuning(layouts, "pick_columns_by_mask", cpu_only=True),
        Tuning(layouts, "transpose_tall_matrices", cpu_only=True),
        Tuning(masks, "skip_logarithms_of_zero_counts", cpu_only=True),
        Tuning(masks, "sum_branches_apart", cpu_only=True),
    ],
    # After kinks are pinned and the branches of switches gated.
    99.96: [
        Tuning(sums, "shorten_reductions"),
        Tuning(sums, "evaluate_on_distinct_rows", cpu_only=True),
        # The two above see through Ops with one output only.
        Tuning(exponentials, "share_logistic_exponentials"),
        Tuning(layouts, "store_designs_by_column", cpu_only=True),
        Tuning(layouts, "cut_large_designs", cpu_only=True),
        Tuning(pieces, "split_sliced_vectors"),
    ],
}


def _register(tuning: Tuning, position: float) -> None:
    function: Callable[[Any], None] = getattr(tuning.module, tuning.name)
    cpu_only = tuning.cpu_only  # The cache takes a digest of this closure, and a module has none.

    @graph_rewriter
    def rewrite(fgraph: FunctionGraph) -> None:
        if not cpu_only or on_cpu():
            function(fgraph)

    tags = "jaxlinker", "jaxlinker_tuning"
    optdb.register(f"jaxlinker_{tuning.name}", rewrite, *tags, position=position)


for _start, _group in TUNINGS.items():
    for _number, _tuning in enumerate(_group):
        _register(_tuning, _start + _number / 10_000)
