"""Rewrites the body of a Scan as the stock JAX backend does, after marking it as a `LoopBody`."""

from pytensor.compile.mode import Mode
from pytensor.graph import Apply, FunctionGraph
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.inner_graph import rewrite_scan_inner_graph, scan_inner_optimizer

from jaxlinker.pytensor.linker import JaxlinkerLinker
from jaxlinker.pytensor.rewrites.inner import LoopBody


@rewrite_scan_inner_graph.register(JaxlinkerLinker)
def rewrite_body(
    linker: object, op: Scan, node: Apply, inner: FunctionGraph, *, mode: Mode
) -> None:
    inner.attach_feature(LoopBody())
    scan_inner_optimizer(op, mode).rewrite(inner)
