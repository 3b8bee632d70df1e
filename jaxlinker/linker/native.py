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

    Args:
        inputs: The tensors that a call takes, by position or by name.
        outputs: A tensor, or a list, tuple or dict of them. A call returns the same structure.
        updates: The values that shared variables get after each call.
        checks: False leaves out run-time checks.
        fallback: False refuses Ops that would run as Python code.
        pad: False compiles for [each new size](sizes.md), and never for a range of sizes.

    Examples:
        >>> x = jl.tensor("x", "float64", (None,))
        >>> f = jl.function([x], {"total": x.sum()})
        >>> print(f([1, 2])["total"])
        3.0
    """
    _require_inputs(inputs)
    new_values = {}
    for variable, value in dict(updates or {}).items():
        if not isinstance(variable, Shared):
            raise TypeError(f"only a shared variable can be updated, got {variable!r}")
        dtype, shape = variable.type.dtype, variable.type.shape
        fixed = () if set(shape) <= {None} else shape
        new_values[variable] = Conform(dtype, len(shape), fixed)(value)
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
