"""PyMC's predictive samplers, `pm.draw`, and its functions that compute something for each draw.

PyMC still builds and compiles the function of one draw, and labels the results. Each function here
that takes an `original` stands in for that function: upstream.py has the table.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pymc as pm
from pymc.backends.base import MultiTrace
from pymc.pytensorf import PointFunc
from pytensor.compile.executor import Function
from pytensor.graph import Variable

from jaxlinker.lowering.values import Value
from jaxlinker.pymc.draws.blocks import draw_in_blocks
from jaxlinker.pymc.draws.chunks import Chunk, Draws, Point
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


def _chunks(call: _Call, function: Function) -> Iterator[Chunk] | None:
    """Compile for the call's draws, and return their results, or None if they cannot be mapped."""
    points = list(call.trace.points()) if isinstance(call.trace, MultiTrace) else call.trace
    try:
        draws = Draws(function, points, call.new_data)
    except Unmappable:
        return None
    return call.closing.enter_context(closing(draws.chunks()))


def _rows(chunks: Iterator[Chunk]) -> Iterator[Row]:
    return (row for chunk in chunks for row in zip(*chunk))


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
    call = _current.get()
    is_ours = isinstance(function.maker.linker, JaxlinkerLinker)
    if call is None or not is_ours or (chunks := _chunks(call, function)) is None:
        return original(function)
    rows = _rows(chunks)
    return lambda **point: next(rows)


class _ReadAhead(PointFunc):
    """Stands for a function in a loop over the call's points, and has its results from chunks."""

    def __init__(self, function: Function, call: _Call) -> None:
        super().__init__(function)
        self._call = call

    @cached_property
    def _results(self) -> Iterator[Row] | None:
        chunks = _chunks(self._call, self.f)
        return None if chunks is None else _rows(chunks)

    def __call__(self, state: Point) -> Row:
        return super().__call__(state) if self._results is None else next(self._results)


def over_dataset(original: Callable[..., T], fn: PointFunc, *args: object, **options: object) -> T:
    """Call ``apply_function_over_dataset``, the loop of log likelihoods and deterministics."""
    is_plain = type(fn) is PointFunc and isinstance(fn.f, Function) and not fn.f.unpack_single
    is_ours = is_plain and isinstance(fn.f.maker.linker, JaxlinkerLinker)
    with _under_way() as call:
        return original(_ReadAhead(fn.f, call) if is_ours else fn, *args, **options)


def note_points(original: Callable[..., Any], *args: object, **options: object) -> object:
    """Call ``dataset_to_point_list``, for ``apply_function_over_dataset``."""
    points, dims = original(*args, **options)
    if (call := _current.get()) is not None and not call.trace:
        call.trace = points
    return points, dims


def note_function(original: Callable[..., Function], *args: object, **options: object) -> Function:
    """Call ``compile``, for `pm.draw`."""
    function = original(*args, **options)
    if (call := _current.get()) is not None:
        call.function = function
    return function


def note_forward(
    original: Callable[..., tuple[Function, T]],
    outputs: list[Variable],
    *args: object,
    **options: object,
) -> tuple[Function, T]:
    """Call ``compile_forward_sampling_function``."""
    function, resampled = original(outputs, *args, **options)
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
    # In a named model these need not be the variables' own names.
    names = None if given["var_names"] is None else sorted(set(given["var_names"]))
    with _under_way() as call:
        original(**given | {"draws": 0, "var_names": names, "return_inferencedata": False})
        prior = dict(zip(names or call.names, _drawn(call, given["draws"])))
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
        drawn = _drawn(call, given["draws"])
    return drawn if is_list else drawn[0]


def _drawn(call: _Call, count: int) -> list[np.ndarray]:
    """Return the results of so many calls of the call's function, which has no arguments."""
    function, call.trace = call.function, [{}] * count
    assert function is not None
    if (chunks := _chunks(call, function)) is None:
        return [np.stack(values) for values in zip(*(function() for _ in range(count)))]
    results: list[np.ndarray] = []
    done = 0
    for chunk in chunks:
        results = results or [np.empty((count, *y.shape[1:]), y.dtype) for y in chunk]
        for result, rows in zip(results, chunk):
            result[done : done + len(rows)] = rows
        done += len(chunk[0])
    return results
