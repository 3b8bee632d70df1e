"""Variables, nodes, graphs and their order. Knows nothing of JAX."""

from jaxlinker.graph.nodes import Apply, Graph, TensorType, Variable
from jaxlinker.graph.order import leaves, toposort
from jaxlinker.graph.protocols import Node, Port

__all__ = ["Apply", "Graph", "Node", "Port", "TensorType", "Variable", "leaves", "toposort"]
