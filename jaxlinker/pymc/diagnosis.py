"""Tracing a failure of sampling back to a model's variables and data, in PyTensor's Python mode."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

import numpy as np
import pymc as pm
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors

from jaxlinker.errors import AuditError, with_context
from jaxlinker.pymc.graphs import value_of
from jaxlinker.pymc.reference import Point
from jaxlinker.pytensor.dialect import users_line

_ROWS_SHOWN = 8
# No rewrite may move a failure, or meet it while it folds constants.
_PLAIN = Mode("py", "None")


def definition(variable: Variable) -> str:
    """Return a variable's name, and the user's line that made it."""
    if (line := users_line(variable)) is None:
        return repr(variable.name)
    path, _, number = line.rpartition(":")
    text = linecache.getline(path, int(number)).strip()
    return f"{variable.name!r}, defined at {line}" + (f"\n    {text}" if text else "")


def _evaluate(model: pm.Model, output: Variable, point: Point) -> np.ndarray:
    inputs = model.value_vars
    function = pm.pytensorf.compile(inputs, output, 0, _PLAIN, on_unused_input="ignore")
    with np.errstate(all="ignore"):
        return np.asarray(function(*(np.asarray(point[v.name], v.dtype) for v in inputs)))


def terms(model: pm.Model) -> list[tuple[Variable, Variable]]:
    """Return each variable or potential with its elementwise log density."""
    variables = [*model.basic_RVs, *model.potentials]
    return list(zip(variables, cast("list[Variable]", model.logp(variables, sum=False))))


@contextmanager
def blaming(model: pm.Model, point: Callable[[], Point] | None) -> Iterator[None]:
    """Add to an error in the block the first variable that raises an error of the same class.

    Log densities and Deterministics are evaluated at ``point()``. Without one, variables are drawn.
    """
    try:
        yield
    except AuditError:
        raise
    except Exception as error:
        with suppress(Exception):
            if culprit := _culprit(model, None if point is None else point(), type(error)):
                with_context(error, f"  in {culprit}")
        raise


def _culprit(model: pm.Model, point: Point | None, kind: type[Exception]) -> str | None:
    if point is None:
        parts = {v: ("the start of", v) for v in model.free_RVs}
    else:
        values = zip(model.deterministics, model.replace_rvs_by_values(model.deterministics))
        parts = {v: ("the log density of", term) for v, term in terms(model)}
        parts |= {v: ("the deterministic", value) for v, value in values}
    for variable in filter(parts.__contains__, model.named_vars.values()):
        role, output = parts[variable]
        try:
            if point is None:
                pm.draw(output, random_seed=0, mode=_PLAIN)
            else:
                _evaluate(model, output, point)
        except Exception as error:
            if type(error) is kind:
                return f"{role} {definition(variable)}"
    return None


def _rows(flags: np.ndarray) -> str:
    if not flags.ndim:
        return ""
    places = [str(row[0] if len(row) == 1 else tuple(row)) for row in np.argwhere(flags).tolist()]
    more = f" and {len(places) - _ROWS_SHOWN} more" if len(places) > _ROWS_SHOWN else ""
    return f" in row{'s' * (len(places) > 1)} {', '.join(places[:_ROWS_SHOWN])}{more}"


def _data_with_nan(model: pm.Model, variable: Variable) -> Iterator[str]:
    observed = model.rvs_to_values[variable] if variable in model.observed_RVs else None
    others = [v for v in model.basic_RVs if v is not variable]
    for source in ancestors([variable, *([] if observed is None else [observed])], others):
        if isinstance(source, SharedVariable | Constant):
            data = source.data if isinstance(source, Constant) else value_of(source)
            if isinstance(data, np.ndarray) and data.dtype.kind == "f" and np.isnan(data).any():
                unnamed = "Its observed values" if source is observed else "Unnamed data"
                label = f"The data {source.name!r}" if source in model.data_vars else unnamed
                yield f"  {label} of shape {data.shape} hold NaN{_rows(np.isnan(data))}."


def describe_bad_start(model: pm.Model, point: Point) -> list[str]:
    """Return lines on each variable whose log density is not finite at `point`."""
    lines = []
    for variable, term in terms(model):
        try:
            values = _evaluate(model, term, point)
        except pm.logprob.utils.ParameterValueError as error:
            fault = f"A parameter breaks the condition {str(error).splitlines()[0]!r}"
        else:
            if np.isfinite(values).all():
                continue
            kinds = " or ".join(np.unique(values[~np.isfinite(values)].astype(str)))
            fault = f"The log density is {kinds}{_rows(~np.isfinite(values))}"
        lines += [f"{fault} for {definition(variable)}", *_data_with_nan(model, variable)]
    return lines


def bad_start(model: pm.Model, point: Point, gradient: Point) -> Exception:
    """Return the error for a model that no chain can start in, given one try and its gradient."""
    lines = describe_bad_start(model, point)
    if not lines:
        for name, slopes in gradient.items():
            variable = model.values_to_rvs[next(v for v in model.value_vars if v.name == name)]
            for word, flags in (("not finite", ~np.isfinite(slopes)), ("zero", slopes == 0)):
                if flags.any():
                    lines.append(f"The gradient is {word}{_rows(flags)} for {definition(variable)}")
        lines.append(
            "nutpie needs a start at which no element of the gradient is zero or infinite."
        )
    return pm.exceptions.SamplingError("\n".join(["No starting point is valid.", *lines]))
