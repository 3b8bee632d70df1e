"""Variables, nodes, graphs and their order. Knows nothing of JAX."""

from jaxlinker.graph.nodes import Apply, Graph, TensorType, Variable
from jaxlinker.graph.order import leaves, toposort

__all__ = ["Apply", "Graph", "TensorType", "Variable", "leaves", "toposort"]
