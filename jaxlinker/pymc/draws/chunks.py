"""Calling a compiled PyTensor function for many draws: in chunks, on all cores."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from pytensor.compile import SharedVariable
from pytensor.compile.executor import Function
from pytensor.link.basic import Container
from pytensor.tensor.random.type import RandomType

from jaxlinker.linker.compile.process import spare_threads
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.lowering.values import Value
from jaxlinker.numerics.cpu.device import on_cpu
from jaxlinker.pymc.devices import available_cores
from jaxlinker.pymc.draws.program import Unmappable, over_draws, rows_that_fit
from jaxlinker.pytensor import generators
from jaxlinker.pytensor.cache.linked import reused
from jaxlinker.pytensor.dialect import PYTENSOR
from jaxlinker.pytensor.inplace import updated_inputs
from jaxlinker.pytensor.values import is_dense

Point = Mapping[str, object]
# For each output, its values in some draws.
Chunk = Sequence[np.ndarray]

# How long a chunk should take, so that the progress bar moves and Ctrl-C is soon heard. A draw that
# alone takes twice as long gets all cores for its operations, and needs its memory only once.
_CHUNK_SECONDS = 0.05


class _Computed(NamedTuple):
    """The results of a chunk, how many rows there was room for, and the seconds for each draw."""

    results: Chunk
    room: int
    seconds: float


class Draws:
    """The calls of a function at each of `points`, which hold its arguments by name.

    Each draw has its own key for each generator that the function updates, so no result depends on
    how the draws are split up. Raises `Unmappable` if the calls must be made one by one.
    """

    def __init__(self, function: Function, points: Sequence[Point]) -> None:
        fgraph, vm = function.maker.fgraph, function.vm
        updates = updated_inputs(fgraph)
        outputs = [y for i, y in enumerate(fgraph.outputs) if i not in updates]
        arguments = {i: v for i, v in enumerate(fgraph.inputs) if not isinstance(v, SharedVariable)}
        if (
            vm.stateful.findings.fallbacks  # Python code gains nothing, and may not be thread-safe.
            or vm.in_place.needed
            or not (points and outputs and (arguments or updates))
            or not all(is_dense(v.type) for v in [*outputs, *arguments.values()])
            or not all(isinstance(fgraph.inputs[i].type, RandomType) for i in updates.values())
        ):
            raise Unmappable
        self._total = len(points)
        self._columns: dict[int, tuple[Value, str]] = {
            i: (_column(function.input_storage[i], points), v.type.dtype)
            for i, v in arguments.items()
        } | {i: (_keys(vm.cells[i][0], len(points)), "uint32") for i in updates.values()}
        varying = frozenset(self._columns)
        self._values = [None if i in varying else read() for i, (*_, read) in enumerate(vm.readers)]
        self._rows = rows_that_fit(sum(x.nbytes for x in self._stacked(0, 1).values()))

        def link() -> StatefulGraph:
            graph = over_draws(fgraph.inputs, outputs, varying)
            return StatefulGraph(graph, dialect=PYTENSOR, pad=function.maker.linker.pad)

        self._graph = reused(fgraph, link, varying, function.maker.linker.pad)
        self._device = jax.default_device.value
        self._first = self._compute(0, 1)

    def chunks(self) -> Generator[Chunk]:
        """Yield the results in order. Only a few chunks are ever waiting, until this is closed."""
        yield self._first.results
        done, total = 1, self._total
        if done == total:
            return
        latest = self._compute(done, 1)  # The time of the first was that of compiling.
        yield latest.results
        done += 1
        threads = available_cores() if on_cpu() and latest.seconds < 2 * _CHUNK_SECONDS else 1
        threads = max(int(min(threads, spare_threads())), 1)
        waiting: deque[Future[_Computed]] = deque()
        pool = ThreadPoolExecutor(threads, "jaxlinker draws")
        try:
            while done < total or waiting:
                while done < total and len(waiting) <= threads:
                    count = int(_CHUNK_SECONDS / latest.seconds) if on_cpu() else latest.room
                    count = min(max(count, 1), latest.room, total - done)
                    waiting.append(pool.submit(self._compute, done, count))
                    done += count
                latest = waiting.popleft().result()
                yield latest.results
        finally:
            pool.shutdown(cancel_futures=True)

    def _compute(self, start: int, count: int) -> _Computed:
        values, began = [*self._values], time.perf_counter()
        for i, rows in self._stacked(start, count).items():
            # The rows past the count must be valid too, since an accelerator computes them.
            values[i] = rows.take(np.arange(self._rows), axis=0, mode="clip")
        with jax.default_device(self._device):
            results = self._graph.run([np.array(count), *values], to_numpy=True)
        seconds = (time.perf_counter() - began) / count
        return _Computed([y[:count] for y in results], len(results[0]), seconds)

    def _stacked(self, start: int, count: int) -> dict[int, np.ndarray]:
        """Return the rows of the inputs that vary, by their positions."""
        columns = self._columns.items()
        return {i: np.asarray(x[start : start + count]).astype(kind) for i, (x, kind) in columns}


def _column(container: Container, points: Sequence[Point]) -> list[Value]:
    """Return an argument's values, if they are all alike and the function would take them.

    Otherwise its own calls convert them, or say what is wrong.
    """
    try:
        values: list[Value] = [point[container.name] for point in points]
        container.type.filter(values[0], container.strict, container.allow_downcast)
    except (KeyError, TypeError, ValueError):
        raise Unmappable from None
    forms = {(type(x), getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in values}
    is_plain = type(values[0]) in (np.ndarray, int, float) or isinstance(values[0], np.generic)
    if len(forms) > 1 or not is_plain or not container.allow_downcast:
        raise Unmappable
    return values


def _keys(generator: np.random.Generator, count: int) -> np.ndarray:
    """Return a key for each draw. The first is that of a single call."""
    others = copy.deepcopy(generator).integers(2**32, size=(count - 1, 2), dtype="uint32")
    return np.vstack([generators.to_key(generator), others])
