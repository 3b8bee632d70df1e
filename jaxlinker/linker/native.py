"""`function`, which compiles a native graph."""

from collections.abc import Mapping, Sequence

import jax

from jaxlinker.graph import Graph, leaves
from jaxlinker.linker.function import Function, GraphFunction, state_names
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.ops.base import Constant, Shared, Tensor, TensorLike, as_tensor
from jaxlinker.ops.elementwise import Conform


def function(
    inputs: Sequence[Tensor],
    outputs: object,
    *,
    updates: Mapping[Shared, TensorLike] | None = None,
    checks: bool = True,
    fallback: bool = True,
    pad: bool = True,
) -> Function:
    """Compile a native graph.

    `outputs` is a tensor, or a list, tuple or dict of them; a call returns the same structure.
    `updates` gives shared variables their values after each call. ``checks=False`` leaves out
    run-time checks, and ``fallback=False`` refuses Ops that would run as Python code.
    ``pad=False`` compiles for each new size, and never for a range of sizes.
    """
    _require_inputs(inputs)
    new_values = {}
    for variable, value in dict(updates or {}).items():
        if not isinstance(variable, Shared):
            raise TypeError(f"only a shared variable can be updated, got {variable!r}")
        new_values[variable] = Conform(variable.type.dtype, len(variable.type.shape))(value)
    flat, structure = jax.tree.flatten(outputs)
    results = [*map(as_tensor, flat), *new_values.values()]
    found = [v for v in leaves(results, inputs) if isinstance(v, Shared)]
    names = state_names(list(dict.fromkeys([*found, *new_values])))
    stateful = StatefulGraph(
        Graph([*inputs, *names], results),
        cells={name: variable for variable, name in names.items()},
        writes=[names[variable] for variable in new_values],
        checks=checks,
        fallback=fallback,
        pad=pad,
    )
    return GraphFunction(stateful, structure)


def _require_inputs(inputs: Sequence[Tensor]) -> None:
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs must be a list of variables, got {inputs!r}")
    seen = set()
    for variable in inputs:
        plain = isinstance(variable, Tensor) and not isinstance(variable, Constant | Shared)
        if not plain or variable.type is None:
            raise TypeError(f"an input must come from jl.tensor or jl.scalar, got {variable!r}")
        if variable in seen:
            raise ValueError(f"the input {variable!r} is listed twice")
        seen.add(variable)
