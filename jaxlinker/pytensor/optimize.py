"""SciPy's optimisers run as Python code, and so do the graphs inside them."""

from pytensor.compile.mode import Mode
from pytensor.graph import Apply, FunctionGraph, Op
from pytensor.tensor.optimize import rewrite_optimize_inner_graph

from jaxlinker.pytensor.linker import JaxlinkerLinker


@rewrite_optimize_inner_graph.register(JaxlinkerLinker)
def rewrite_objective(
    linker: JaxlinkerLinker, op: Op, node: Apply, inner: FunctionGraph, *, mode: Mode
) -> None:
    """Rewrite no further than PyTensor can still differentiate, which ``jax.grad`` asks of it."""
    Mode("py", "fast_compile").including("stabilize").optimizer.rewrite(inner)
