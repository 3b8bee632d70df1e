"""What the linker asks a front end about its graphs. The base class answers for native ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp

from jaxlinker.dispatch.fallback import PythonCode, perform
from jaxlinker.dispatch.host import host_form
from jaxlinker.dispatch.registry import jax_funcify
from jaxlinker.ops.base import Constant, Tensor, as_tensor


class Dialect:
    """The ways of one kind of graph. `cpu_options` are XLA's, for its executables on the CPU."""

    cpu_options: dict[str, Any] = {}

    def factory(self, node: Any) -> Callable[..., Any] | None:
        """Return the registered function that lowers `node`, if there is one."""
        return jax_funcify.find(type(node.op))

    def python_code(self, node: Any, link: Callable[..., Any]) -> PythonCode | None:
        """Return the Python code of a node that has no lowering, if it has any."""
        if not hasattr(node.op, "perform"):
            return None
        gradient = partial(_pullback, node, link) if hasattr(node.op, "pullback") else None
        return PythonCode(lambda inputs: perform(node, [x.copy() for x in inputs]), None, gradient)

    def reference(self, node: Any) -> Callable[[list[Any]], list[Any] | None] | None:
        """Return the node in NumPy, if the front end has that. It may decline, with None.

        It folds known values faster than JAX can, and shows which error bad shapes should raise.
        """
        return host_form(node.op)

    def is_constant(self, variable: Any) -> bool:
        return isinstance(variable, Constant)

    def constant(self, variable: Any) -> Any:
        """Return a constant's value in the form that lowerings take."""
        return variable.data

    def dtype(self, variable: Any) -> str | None:
        """Return the dtype that a dense variable is declared to have, if any."""
        return None if variable.type is None else variable.type.dtype

    def name(self, node: Any) -> str:
        """Return a short name of a node's Op."""
        return str(node.op)

    def source(self, node: Any) -> str | None:
        """Return the place in the user's code that built `node`, starting with ``file:line``."""
        return node.source

    def label(self, variable: Any) -> str | None:
        """Return what the user calls `variable`."""
        return variable.name


def _pullback(
    node: Any,
    link: Callable[..., Any],
    inputs: list[Any],
    outputs: list[Any],
    cotangents: list[Any],
    differentiated: list[bool],
) -> list[Any]:
    cotangents = [jnp.zeros_like(y) if c is None else c for y, c in zip(outputs, cotangents)]
    groups = [[Tensor() for _ in group] for group in (inputs, outputs, cotangents)]
    found = node.op.pullback(*groups)
    kept = {i: as_tensor(g) for i, g in enumerate(found) if differentiated[i] and g is not None}
    gradient = link([v for group in groups for v in group], list(kept.values()))
    results = dict(zip(kept, gradient(*inputs, *outputs, *cotangents)))
    return [results.get(i) for i in range(len(inputs))]


NATIVE = Dialect()
