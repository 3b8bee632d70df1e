"""PyMC's predictive samplers, `pm.draw`, and its functions that compute something for each draw.

PyMC still builds and compiles the function of one draw, and labels the results. Each function here
that takes an `original` stands in for that function: upstream.py has the table.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pymc as pm
from pymc.backends.arviz import dataset_to_point_list
from pymc.backends.base import MultiTrace
from pymc.pytensorf import PointFunc
from pytensor.compile.executor import Function
from pytensor.graph import Variable

from jaxlinker.lowering.values import Value
from jaxlinker.pymc.draws.blocks import draw_in_blocks
from jaxlinker.pymc.draws.chunks import Draws, Point
from jaxlinker.pymc.draws.program import Unmappable
from jaxlinker.pytensor.linker import JaxlinkerLinker
from jaxlinker.pytensor.mode import ours

T = TypeVar("T")
Row = Sequence[Value]


@dataclass
class _Call:
    """What PyMC has made so far in one call, and what to close when that ends."""

    trace: MultiTrace | Sequence[Point] = ()
    new_data: bool = False
    function: Function | None = None
    names: list[str] = field(default_factory=list)
    closing: ExitStack = field(default_factory=ExitStack)


_current: ContextVar[_Call | None] = ContextVar("call for draws", default=None)


@contextmanager
def _under_way() -> Generator[_Call]:
    token = _current.set(call := _Call())
    try:
        with call.closing:
            yield call
    finally:
        _current.reset(token)


def _arguments(original: Callable[..., object], *args: object, **options: object) -> dict[str, Any]:
    bound = inspect.signature(original).bind(*args, **options)
    bound.apply_defaults()
    return bound.arguments


def _asks_for_us(backend: str | None, compiling: Mapping[str, Any] | None) -> bool:
    return ours(backend or (compiling or {}).get("mode")) is not None


def _rows(
    function: Function, points: Sequence[Point], one: Callable[[Point], Row], new_data: bool = False
) -> Generator[Row]:
    """Yield the outputs at each point. `one` computes those of one, if they cannot be mapped."""
    try:
        chunks = Draws(function, points, new_data).chunks()
    except Unmappable:
        chunks = None
    if chunks is None:
        yield from map(one, points)
        return
    with closing(chunks):
        for chunk in chunks:
            yield from zip(*chunk)


def predict(original: Callable[..., T], *args: object, **options: object) -> T:
    """Call `pm.sample_posterior_predictive`."""
    with _under_way() as call:
        call.new_data = bool(options.get("predictions"))
        return original(*args, **options)


def note_trace(original: Callable[..., T], trace: MultiTrace | list[Point], model: object) -> T:
    """Call ``get_vars_in_point_list``, the one function that is shown all the draws to come."""
    if (call := _current.get()) is not None:
        call.trace = trace
    return original(trace, model)


def read_ahead(original: Callable[..., Callable[..., Row]], function: Function) -> object:
    """Return what PyMC's loop calls for each draw in turn, which has its results from chunks."""
    one, call = original(function), _current.get()
    if call is None or not isinstance(function.maker.linker, JaxlinkerLinker):
        return one
    points = list(call.trace.points()) if isinstance(call.trace, MultiTrace) else call.trace
    rows = _rows(function, points, lambda at: one(**at), call.new_data)
    call.closing.callback(rows.close)
    return lambda **point: next(rows)


class _ReadAhead(PointFunc):
    """Stands for a function of points in a loop, and returns the next of `rows` for each."""

    def __init__(self, function: Function, rows: Generator[Row]) -> None:
        super().__init__(function)
        self.rows = rows

    def __call__(self, state: Point) -> Row:
        return next(self.rows)


def over_dataset(original: Callable[..., T], fn: PointFunc, *args: object, **options: object) -> T:
    """Call ``apply_function_over_dataset``, the loop of log likelihoods and deterministics."""
    is_plain = type(fn) is PointFunc and isinstance(fn.f, Function) and not fn.f.unpack_single
    if not is_plain or not isinstance(fn.f.maker.linker, JaxlinkerLinker):
        return original(fn, *args, **options)
    given = _arguments(original, fn, *args, **options)
    points, _ = dataset_to_point_list(given["dataset"], given["sample_dims"])
    with closing(_rows(fn.f, points, fn)) as rows:
        return original(_ReadAhead(fn.f, rows), *args, **options)


def note_function(original: Callable[..., Function], *args: object, **options: object) -> Function:
    """Call ``compile``, for `pm.draw`."""
    function = original(*args, **options)
    if (call := _current.get()) is not None:
        call.function = function
    return function


def note_forward(
    original: Callable[..., tuple[Function, T]], outputs: list[Variable], **options: object
) -> tuple[Function, T]:
    """Call ``compile_forward_sampling_function``."""
    function, resampled = original(outputs, **options)
    if (call := _current.get()) is not None:
        call.function, call.names = function, [str(v.name) for v in outputs]
    return function, resampled


def sample_prior(original: Callable[..., object], *args: object, **options: object) -> object:
    """Call `pm.sample_prior_predictive` for no draws, and then make them.

    Its own loop would hold every draw twice.
    """
    given = _arguments(original, *args, **options)
    if not _asks_for_us(given["backend"], given["compile_kwargs"]) or given["draws"] < 1:
        return original(*args, **options)
    with _under_way() as call:
        original(**given | {"draws": 0, "return_inferencedata": False})
    prior = dict(zip(call.names, _drawn(call.function, given["draws"])))
    if not given["return_inferencedata"]:
        return prior
    labels: dict[str, Any] = {"model": pm.modelcontext(given["model"])}
    return pm.to_inference_data(prior=prior, **labels | (given["idata_kwargs"] or {}))


def draw(original: Callable[..., object], *args: object, **options: object) -> object:
    """Call `pm.draw` for no draws, and then make them."""
    given = _arguments(original, *args, **options)
    compiling, variables = given.pop("kwargs"), given.pop("vars")
    if (single := draw_in_blocks(variables, compiling, **given)) is not None:
        return single
    if not _asks_for_us(given["backend"], compiling) or given["draws"] <= 1:
        return original(*args, **options)
    is_list = isinstance(variables, list | tuple)
    with _under_way() as call:
        original(variables if is_list else [variables], **given | {"draws": 0}, **compiling)
    drawn = _drawn(call.function, given["draws"])
    return drawn if is_list else drawn[0]


def _drawn(function: Function | None, count: int) -> list[np.ndarray]:
    """Return the results of so many calls of a function without arguments."""
    assert function is not None
    try:
        chunks = Draws(function, [{}] * count).chunks()
    except Unmappable:
        chunks = None
    if chunks is None:
        return [np.stack(values) for values in zip(*(function() for _ in range(count)))]
    results: list[np.ndarray] = []
    done = 0
    with closing(chunks):
        for chunk in chunks:
            results = results or [np.empty((count, *y.shape[1:]), y.dtype) for y in chunk]
            for result, rows in zip(results, chunk):
                result[done : done + len(rows)] = rows
            done += len(chunk[0])
    return results
