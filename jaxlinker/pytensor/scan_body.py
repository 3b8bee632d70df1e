"""Rewriting the body of a Scan as for the stock backend, but marked as a body."""

from typing import Any

from pytensor.graph import Apply
from pytensor.scan.rewriting.inner_graph import rewrite_scan_inner_graph, scan_inner_optimizer

from jaxlinker.pytensor.linker import JaxlinkerLinker
from jaxlinker.pytensor.rewrites.inner import LoopBody


@rewrite_scan_inner_graph.register(JaxlinkerLinker)
def rewrite_body(linker: Any, op: Any, node: Apply, inner: Any, *, mode: Any) -> None:
    inner.attach_feature(LoopBody())
    scan_inner_optimizer(op, mode).rewrite(inner)
