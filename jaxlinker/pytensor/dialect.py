"""The `Dialect` through which the linker reads PyTensor's nodes, without converting them."""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.sparse import SparseTensorType
from pytensor.tensor.type_other import NoneConst
from scipy.sparse import issparse

from jaxlinker.errors import is_users
from jaxlinker.graph import Graph, Node, Port, toposort
from jaxlinker.linker.plan.dialect import Dialect, Reference
from jaxlinker.linker.run.by_hand import lower_by_hand
from jaxlinker.lowering.fallback import PythonCode
from jaxlinker.lowering.registry import Factory, Link, by_hand
from jaxlinker.lowering.values import Value, to_host
from jaxlinker.pickles import pickled_as
from jaxlinker.pytensor import foreign, lookup
from jaxlinker.pytensor.dispatch.wider import Wider
from jaxlinker.pytensor.values import is_dense, to_value, unwrapped

_NAMES_SHOWN, _VARIABLES_SEARCHED = 6, 200


class PyTensorDialect(Dialect):
    def factory(self, node: Node) -> Factory | None:
        return lookup.find(type(node.op))

    def python_code(self, node: Apply, link: Link) -> PythonCode | None:  # type: ignore[override]
        return foreign.python_code(node, link)

    def reference(self, node: Apply) -> Reference | None:  # type: ignore[override]
        if isinstance(node.op, HasInnerGraph | Wider) or not foreign.has_python_code(node.op):
            return None
        variables = [*(v for v in node.inputs if not isinstance(v, Constant)), *node.outputs]
        if not all(is_dense(v.type) for v in variables):
            return None
        return lambda inputs: foreign.run_node(node, to_host(inputs))

    def is_constant(self, variable: Port) -> bool:
        return isinstance(variable, Constant)

    def constant(self, variable: Constant) -> Value:
        # A constant holds the user's own array, and a program may be traced again much later.
        data = variable.data
        data = data.copy("K") if isinstance(data, np.ndarray) else data
        return unwrapped(to_value(variable.type, data.copy() if issparse(data) else data))

    def value(self, variable: Port, data: object) -> Value:
        return to_value(variable.type, data)

    def dtype(self, variable: Port) -> str | None:
        if variable.owner is not None and isinstance(variable.owner.op, Wider):
            variable = variable.owner.inputs[0]
        has_elements = is_dense(variable.type) or isinstance(variable.type, SparseTensorType)
        return variable.type.dtype if has_elements else None

    def source(self, node: Apply) -> str | None:
        # Rewrites and PyMC build most nodes, so the named variables nearby are often the best clue.
        line = users_line(node.outputs[0])
        names = _named_ancestors(node)
        if not names:
            return line
        line = line or "a line that PyTensor did not record"
        return f"{line}\n  computed from {', '.join(names)}"


def users_line(variable: Variable) -> str | None:
    """Return ``path:number`` of the line outside any library that built a variable."""
    for trace in getattr(variable.tag, "trace", None) or ():
        for path, number, *_ in reversed(trace):
            if is_users(path):
                return f"{path}:{number}"
    return None


def _named_ancestors(node: Apply) -> list[str]:
    names: dict[str, None] = {}
    seen, queue = set(node.inputs), deque(node.inputs)
    while queue and len(names) < _NAMES_SHOWN and len(seen) < _VARIABLES_SEARCHED:
        variable = queue.popleft()
        if variable.name and variable is not NoneConst:
            names[variable.name] = None
        elif variable.owner is not None:
            queue.extend(v for v in variable.owner.inputs if v not in seen)
            seen.update(variable.owner.inputs)
    return list(names)


class PyTensorGraph(Graph):
    """A graph of PyTensor's own nodes."""

    def __reduce__(self) -> tuple[Callable[..., Graph], tuple[object, ...]]:
        # Pickling the nodes first, in topological order, keeps pickle's recursion shallow.
        return _unpickle, (toposort(self.outputs, self.inputs), self.inputs, self.outputs)


@pickled_as("sorted nodes")
def _unpickle(nodes: list[Apply], inputs: list[Variable], outputs: list[Variable]) -> PyTensorGraph:
    return PyTensorGraph(inputs, outputs)


PYTENSOR = PyTensorDialect()
by_hand.register(Op, partial(lower_by_hand, PYTENSOR))
