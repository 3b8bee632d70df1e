"""`explain`, for what was compiled through PyTensor or PyMC and so is no `jl.Function`."""

from __future__ import annotations

from typing import Any

import pytensor.tensor as pt

from jaxlinker.linker.explain.explanation import Explanation
from jaxlinker.linker.explain.survey import survey
from jaxlinker.linker.function import Function
from jaxlinker.pytensor.function import link
from jaxlinker.pytensor.linker import Machine
from jaxlinker.pytensor.values import to_value


def explain(function_or_model: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Return `jl.Function.explain` of a PyTensor function with its arguments, or of a PyMC model.

    Of a model it explains the log density and its gradient, at the point given (a dict) or else at
    the initial one. Nothing is updated.
    """
    if isinstance(function_or_model, Function):
        return function_or_model.explain(*args, **kwargs)
    if hasattr(function_or_model, "value_vars"):
        return _of_model(function_or_model, *args, **kwargs)
    if hasattr(function_or_model, "f"):  # What a model's compile_logp returns takes a point.
        return _of_function(function_or_model.f, (), dict(*args, **kwargs))
    return _of_function(function_or_model, args, kwargs)


def _of_model(model: Any, point: dict[str, Any] | None = None) -> Explanation:
    point = model.initial_point(random_seed=0) if point is None else point
    logp = model.logp()
    gradients = pt.grad(logp, model.continuous_value_vars, disconnected_inputs="ignore")
    return link(model.value_vars, [logp, *gradients]).explain(
        *(point[variable.name] for variable in model.value_vars)
    )


def _of_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
    machine = getattr(function, "vm", None)
    if not isinstance(machine, Machine):
        raise TypeError(
            'expected a PyMC model, or a PyTensor function compiled with mode="JAXLINKER", '
            f"got a {type(function).__name__} that jaxlinker did not link"
        )
    inputs = function.maker.inputs
    explicit = [entry for entry in inputs if not entry.implicit]
    given = dict(zip(explicit, args))
    given |= {entry: kwargs[entry.name] for entry in explicit[len(args) :] if entry.name in kwargs}
    missing = [str(entry.variable) for entry in explicit if entry not in given]
    if missing or len(given) != len(args) + len(kwargs):
        names = ", ".join(str(entry.variable) for entry in explicit)
        raise TypeError(f"expected the arguments ({names}), got {len(args) + len(kwargs)}")
    values = [
        to_value(
            kind, kind.filter(given[e], allow_downcast=e.allow_downcast) if e in given else cell[0]
        )
        for e, kind, cell in zip(inputs, machine.jit_fn.types, machine.cells)
    ]
    stateful = machine.stateful
    return Explanation(survey(stateful, values, len(explicit), stateful.history))
