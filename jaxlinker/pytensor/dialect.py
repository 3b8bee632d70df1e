"""What the linker needs to know about PyTensor's nodes, which it links as they are."""

from __future__ import annotations

import os
import sysconfig
from collections import deque
from collections.abc import Callable
from typing import Any

from pytensor.graph import Constant
from pytensor.graph.op import HasInnerGraph
from pytensor.sparse import SparseTensorType
from pytensor.tensor.type_other import NoneConst

from jaxlinker.dispatch.fallback import PythonCode
from jaxlinker.dispatch.values import to_host
from jaxlinker.graph import Graph, toposort
from jaxlinker.linker.dialect import Dialect
from jaxlinker.pytensor import foreign, lookup
from jaxlinker.pytensor.values import is_dense, to_value

_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_SYSTEM_FOLDERS = tuple(
    folder + os.sep
    for folder in (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)))
)
_NAMES_SHOWN, _VARIABLES_SEARCHED = 6, 200


class PyTensorDialect(Dialect):
    def factory(self, node: Any) -> Callable[..., Any] | None:
        return lookup.find(type(node.op))

    def python_code(self, node: Any, link: Callable[..., Any]) -> PythonCode | None:
        return foreign.python_code(node, link)

    def reference(self, node: Any) -> Callable[[list[Any]], list[Any]] | None:
        plain = all(is_dense(v.type) or isinstance(v, Constant) for v in node.inputs)
        plain = plain and all(is_dense(v.type) for v in node.outputs)
        if plain and foreign.has_python_code(node.op) and not isinstance(node.op, HasInnerGraph):
            return lambda inputs: foreign.run_node(node, to_host(inputs))
        return None

    def is_constant(self, variable: Any) -> bool:
        return isinstance(variable, Constant)

    def constant(self, variable: Any) -> Any:
        return to_value(variable.type, variable.data)

    def dtype(self, variable: Any) -> str | None:
        has_elements = is_dense(variable.type) or isinstance(variable.type, SparseTensorType)
        return variable.type.dtype if has_elements else None

    def source(self, node: Any) -> str | None:
        # Rewrites and PyMC build most nodes, so the named variables nearby are often the best clue.
        line, names = _users_line(node), _named_ancestors(node)
        origin = f"\n  computed from {', '.join(names)}" if names else ""
        return (line or "a line that PyTensor did not record") + origin if line or names else None


def _users_line(node: Any) -> str | None:
    for trace in getattr(node.outputs[0].tag, "trace", None) or ():
        for path, number, *_ in reversed(trace):
            if not (path.startswith(_SYSTEM_FOLDERS) or any(name in path for name in _LIBRARIES)):
                return f"{path}:{number}"
    return None


def _named_ancestors(node: Any) -> list[str]:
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

    def __reduce__(self) -> tuple[Any, ...]:
        # With the nodes first and in order, pickle never has to recurse far.
        return _unpickle, (toposort(self.outputs, self.inputs), self.inputs, self.outputs)


def _unpickle(nodes: list[Any], inputs: list[Any], outputs: list[Any]) -> PyTensorGraph:
    return PyTensorGraph(inputs, outputs)


PYTENSOR = PyTensorDialect()
