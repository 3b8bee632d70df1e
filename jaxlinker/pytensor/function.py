"""`link`: a PyTensor graph as a `jl.Function`."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax
import pytensor
from pytensor.compile.mode import Mode

from jaxlinker.dispatch.values import is_traced
from jaxlinker.graph import TensorType
from jaxlinker.linker.function import Bound, Function, GraphFunction, state_names
from jaxlinker.linker.routine import Routine
from jaxlinker.ops.arguments import coerce
from jaxlinker.pytensor import rewrites
from jaxlinker.pytensor.dialect import PYTENSOR, PyTensorGraph
from jaxlinker.pytensor.linker import JaxlinkerLinker
from jaxlinker.pytensor.values import from_value, is_dense, successor, to_value


class SharedCell:
    """State that lives in a PyTensor shared variable."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable

    def get_value(self) -> Any:
        return to_value(self.variable.type, self.variable.get_value(borrow=True))

    def set_value(self, value: Any) -> None:
        variable = self.variable
        if is_dense(variable.type):
            with jax.enable_x64(True):
                value = _coerce(value, variable, f"shared variable {variable}")
        previous = variable.get_value(borrow=True)
        variable.set_value(successor(variable.type, value, previous), borrow=True)


def _coerce(value: Any, variable: Any, label: str) -> Any:
    declared = variable.type
    if is_dense(declared):
        return coerce(value, TensorType(declared.dtype, getattr(declared, "shape", ())), label)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return value
    try:
        return to_value(declared, declared.filter(value))
    except TypeError as error:
        raise TypeError(f"{label}: {error}") from error


class PyTensorFunction(GraphFunction):
    """Returns JAX arrays for tensors, and PyTensor's own forms for values of other Types."""

    def _coerce(self, value: Any, variable: Any, label: str) -> Any:
        return _coerce(value, variable, label)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        bound = super()._bind(args, kwargs)

        def restructure(outputs: list[Any]) -> Any:
            return bound.restructure(
                [
                    y if is_dense(v.type) or is_traced(y) else from_value(v.type, y)
                    for v, y in zip(bound.routine.graph.outputs, outputs)
                ]
            )

        return bound._replace(restructure=restructure)


class _RewritingOnly(JaxlinkerLinker):
    """Lets ``pytensor.function`` gather shared variables and rewrite, and links nothing."""

    def machine(self, storage_map: dict[Any, Any]) -> Any:
        return SimpleNamespace()


def link(
    inputs: Sequence[Any],
    outputs: Any,
    *,
    updates: Any = None,
    checks: bool = True,
    fallback: bool = True,
) -> Function:
    """Compile a PyTensor graph. The options are those of `jl.function`.

    Its shared variables are the function's state, and keep their values in PyTensor's own cells.
    """
    flat, structure = jax.tree.flatten(outputs)
    # That rewrite would remove zero_grad and its kin, which jax.grad should still obey.
    mode = Mode(_RewritingOnly(), rewrites.QUERY.excluding("local_view_op"))
    maker = pytensor.function(
        inputs, flat, updates=updates, mode=mode, on_unused_input="ignore"
    ).maker
    state = maker.inputs[len(inputs) :]
    names = state_names([entry.variable for entry in state])
    routine = Routine(
        PyTensorGraph(maker.fgraph.inputs, maker.fgraph.outputs),
        cells={name: SharedCell(variable) for variable, name in names.items()},
        writes=[names[entry.variable] for entry in state if entry.update is not None],
        dialect=PYTENSOR,
        checks=checks,
        fallback=fallback,
    )
    return PyTensorFunction(routine, structure)
