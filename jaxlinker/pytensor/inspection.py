"""`explain` for PyTensor functions and PyMC models, which lack `jl.Function.explain`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pytensor.tensor as pt

from jaxlinker.linker.explain.explanation import Explanation
from jaxlinker.linker.explain.survey import survey
from jaxlinker.linker.function import Function
from jaxlinker.pytensor.function import link
from jaxlinker.pytensor.linker import VM
from jaxlinker.pytensor.values import to_value

if TYPE_CHECKING:
    from pymc import Model


def explain(function_or_model: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Report how a PyTensor function or a PyMC model is compiled, as `jl.Function.explain` does.

    For a model, the [report](explain.md#pytensor-pymc-and-pytorch) is about the log density and its
    gradient. No shared variable is updated.

    Args:
        function_or_model: A `pytensor.function` that jaxlinker has compiled, such a function from
            `Model.compile_logp`, a `jl.Function`, or a PyMC model.
        *args: The arguments of the function. For a model, a point as a dict; by default, its
            initial point.
        **kwargs: The arguments of the function, by name.

    Returns:
        The report, to print or to save as a picture.

    Examples:
        >>> import pytensor
        >>> import pytensor.tensor as pt
        >>> import jaxlinker.pytensor
        >>> x = pt.dvector("x")
        >>> f = pytensor.function([x], pt.exp(x), mode="JAXLINKER")
        >>> print(jaxlinker.pytensor.explain(f, np.ones(3)))
        1 node in 1 stage, ...
    """
    if isinstance(function_or_model, Function):
        return function_or_model.explain(*args, **kwargs)
    if hasattr(function_or_model, "value_vars"):
        return _explain_model(function_or_model, *args, **kwargs)
    if hasattr(function_or_model, "f"):  # `Model.compile_logp` wraps a function as `f`.
        return _explain_function(function_or_model.f, (), dict(*args, **kwargs))
    return _explain_function(function_or_model, args, kwargs)


def _explain_model(model: Model, point: Mapping[str, object] | None = None) -> Explanation:
    point = model.initial_point(random_seed=0) if point is None else point
    logp: Any = model.logp()
    gradients: Any = pt.grad(logp, model.continuous_value_vars, disconnected_inputs="ignore")
    function = link(model.value_vars, [logp, *gradients])
    return function.explain(*(point[variable.name] for variable in model.value_vars))


def _explain_function(
    function: Any, args: Sequence[object], kwargs: dict[str, object]
) -> Explanation:
    vm = getattr(function, "vm", None)
    if not isinstance(vm, VM):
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
    values = []
    for entry, kind, cell in zip(inputs, vm.jit_fn.types, vm.cells):
        data = cell[0]
        if entry in given:
            data = kind.filter(given[entry], allow_downcast=entry.allow_downcast)
        values.append(to_value(kind, data))
    return Explanation(survey(vm.stateful, values, len(explicit), vm.stateful.history))
