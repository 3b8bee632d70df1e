"""Tells the body of a Scan from a whole graph, since the same rewrites run on both."""

from pytensor.graph import FunctionGraph
from pytensor.graph.features import Feature

from jaxlinker.pickles import Portable


class LoopBody(Portable, Feature):
    """Marks a graph whose inputs and outputs are intermediate values of another."""

    def on_attach(self, fgraph: FunctionGraph) -> None:
        vars(fgraph)["is_loop_body"] = True


def is_loop_body(fgraph: FunctionGraph) -> bool:
    return getattr(fgraph, "is_loop_body", False)
