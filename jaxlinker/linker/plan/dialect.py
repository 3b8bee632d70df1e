"""What the linker asks a front end about its graphs. The base class answers for native ones."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxlinker.dispatch.host import host_form
from jaxlinker.graph import Node, Port
from jaxlinker.linker.upstream import XlaOptions
from jaxlinker.lowering.fallback import PythonCode, perform
from jaxlinker.lowering.registry import Factory, Link, jax_funcify
from jaxlinker.lowering.values import Value
from jaxlinker.ops.base import Constant, Tensor, as_tensor, placeholder
from jaxlinker.ops.inferred import from_layout
from jaxlinker.pickles import Portable

# Computes a node's outputs in NumPy, or returns None for inputs that it does not handle.
Reference: TypeAlias = Callable[[list[Value]], list[Value] | None]


class Dialect(Portable):
    """How to read one front end's graphs. `cpu_options` are added to XLA's options on the CPU."""

    pickled_as = "native dialect"
    cpu_options: XlaOptions = {}

    def factory(self, node: Node) -> Factory | None:
        """Return the registered function that lowers `node`, if there is one."""
        return jax_funcify.find(type(node.op))

    def python_code(self, node: Node, link: Link) -> PythonCode | None:
        """Return the Python code of a node that has no lowering, if it has any."""
        if not hasattr(node.op, "perform"):
            return None
        gradient = partial(_pullback, node, link) if hasattr(node.op, "pullback") else None
        return PythonCode(lambda inputs: perform(node, [x.copy() for x in inputs]), None, gradient)

    def reference(self, node: Node) -> Reference | None:
        """Return a NumPy implementation of the node, if the front end has one.

        It folds known values faster than JAX can, and shows which error bad shapes should raise.
        """
        return host_form(node.op)

    def is_constant(self, variable: Port) -> bool:
        return isinstance(variable, Constant)

    def constant(self, variable: Any) -> Value:
        """Return a constant's value in the form that lowerings take."""
        return variable.data

    def value(self, variable: Port, data: object) -> Value:
        """Return data for a variable, given in the front end's form, in that of lowerings."""
        return data

    def dtype(self, variable: Port) -> str | None:
        """Return the dtype that a dense variable is declared to have, if any."""
        return None if variable.type is None else variable.type.dtype

    def name(self, node: Node) -> str:
        """Return a short name of a node's Op."""
        return str(node.op)

    def source(self, node: Any) -> str | None:
        """Return the place in the user's code that built `node`, starting with ``file:line``."""
        return node.source

    def label(self, variable: Port) -> str | None:
        """Return what the user calls `variable`."""
        return variable.name


def _placeholder_for(value: Value) -> Tensor:
    return placeholder(from_layout(jax.typeof(value)))


def _pullback(
    node: Node,
    link: Link,
    inputs: list[Value],
    outputs: list[Value],
    cotangents: list[Value],
    differentiated: list[bool],
) -> list[Value]:
    cotangents = [jnp.zeros_like(y) if c is None else c for y, c in zip(outputs, cotangents)]
    groups = [list(map(_placeholder_for, group)) for group in (inputs, outputs, cotangents)]
    found = node.op.pullback(*groups)
    kept = {i: as_tensor(g) for i, g in enumerate(found) if differentiated[i] and g is not None}
    gradient = link([v for group in groups for v in group], list(kept.values()))
    results = dict(zip(kept, gradient(*inputs, *outputs, *cotangents)))
    return [results.get(i) for i in range(len(inputs))]


NATIVE = Dialect()
