"""Calling a compiled PyTensor function for many draws: in chunks, on all cores."""

from __future__ import annotations

import copy
import threading
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from typing import NamedTuple, cast

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.compile.executor import Function
from pytensor.graph import Variable
from pytensor.link.basic import Container
from threadpoolctl import threadpool_limits

from jaxlinker.linker import upstream
from jaxlinker.linker.compile.process import spare_threads
from jaxlinker.linker.compile.transfer import aligned_zeros
from jaxlinker.linker.plan.lower import Chunked
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.lowering.values import Value
from jaxlinker.numerics.cpu.device import on_cpu
from jaxlinker.pymc.devices import available_cores
from jaxlinker.pymc.draws.program import Unmappable, over_draws, rows_that_fit
from jaxlinker.pytensor import generators
from jaxlinker.pytensor.cache.linked import reused
from jaxlinker.pytensor.dialect import PYTENSOR
from jaxlinker.pytensor.inplace import updated_inputs
from jaxlinker.pytensor.linker import VM
from jaxlinker.pytensor.values import is_dense

Point = Mapping[str, object]
# For each output, its values in some draws.
Chunk = Sequence[np.ndarray]

# A chunk should take as long as several calls for one draw, since each call first computes what all
# draws share. Within these seconds the progress bar moves, and Ctrl-C is soon heard.
_SINGLE_CALLS, _SHORTEST, _LONGEST = 8, 0.05, 1.0
# More would only wait for the thread that stores the results.
_MOST_THREADS = 16
# Padding copies the data for each chunk. With more, the draws take longer than a compilation.
_PADDED_BYTES = 1 << 22


class _OneBlasThread:
    """Keeps BLAS, which the whole process shares, to one thread in blocks that may overlap."""

    def __init__(self) -> None:
        self._lock, self._blocks, self._limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                self._limit.enter_context(threadpool_limits(1, "blas"))
            self._blocks += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._limit.close()


_one_blas_thread = _OneBlasThread()


class _Computed(NamedTuple):
    """The results of a chunk, how many rows there was room for, and the seconds for each draw."""

    results: Chunk
    room: int
    seconds: float


class Draws:
    """The calls of a function at each of `points`, which hold its arguments by name.

    Each draw has its own key for each generator that the function updates, so no result depends on
    how the draws are split up. Raises `Unmappable` if the calls must be made one by one. With
    `new_data`, later calls are expected to have other numbers of rows.
    """

    def __init__(self, function: Function, points: Sequence[Point], new_data: bool = False) -> None:
        fgraph, vm = function.maker.fgraph, cast(VM, function.vm)
        updates = updated_inputs(fgraph)
        outputs = [y for i, y in enumerate(fgraph.outputs) if i not in updates]
        if (
            vm.stateful.findings.fallbacks  # Python code gains nothing, and may not be thread-safe.
            or vm.in_place.needed
            or not (points and outputs and all(is_dense(y.type) for y in outputs))
        ):
            raise Unmappable
        self._total = len(points)
        self._common: dict[Variable, Value] = {}
        self._columns: dict[Variable, _Column] = {}
        advanced: dict[Container, np.random.Generator] = {}
        for i, (v, container) in enumerate(zip(fgraph.inputs, function.input_storage)):
            if i in updates.values():
                self._columns[v], advanced[container] = _keys(container.value, len(points))
            elif isinstance(v, SharedVariable):
                self._common |= {v: vm.readers[i][-1]()} if fgraph.clients[v] else {}
            elif (column := _column(container, points)) and fgraph.clients[v]:
                self._columns[v] = column
        if not self._columns:
            raise Unmappable
        self._rows = rows_that_fit(sum(x.rows(0, 1, 1).nbytes for x in self._columns.values()))
        data_bytes = sum(getattr(x, "nbytes", 0) for x in self._common.values())
        pad = function.maker.linker.pad and data_bytes <= _PADDED_BYTES

        def link() -> StatefulGraph:
            graph = over_draws([*self._columns], [*self._common], outputs)
            padding = Chunked(_number_of_rows(self._common) if new_data else None)
            return StatefulGraph(graph, dialect=PYTENSOR, pad=pad and padding)

        varying = tuple(v in self._columns for v in fgraph.inputs)
        self._graph = reused(fgraph, link, varying, len(outputs), pad, new_data)
        self._first = self._compute(0, 1)
        for container, generator in advanced.items():
            container.value = generator

    def chunks(self) -> Generator[Chunk]:
        """Yield the results in order. Only a few chunks are ever waiting, until this is closed."""
        yield self._first.results
        # Large draws run one at a time, with all cores for their operations.
        threads = min(available_cores(), _MOST_THREADS) if on_cpu() and self._first.room > 1 else 1
        threads = max(int(min(threads, spare_threads())), 1)
        pool = ThreadPoolExecutor(threads, "jaxlinker draws", upstream.thread_settings())
        with _one_blas_thread if threads > 1 else nullcontext(), pool:
            yield from self._later_chunks(pool, threads)

    def _later_chunks(self, pool: ThreadPoolExecutor, threads: int) -> Generator[Chunk]:
        done, seconds = 1, 0.0  # The time of the first chunk was that of compiling.
        latest, waiting = self._first, deque[Future[_Computed]]()
        try:
            while done < self._total or waiting:
                while done < self._total and len(waiting) < threads + 1:
                    count = int(seconds / latest.seconds) if on_cpu() else latest.room
                    count = min(max(count, 1), latest.room, self._total - done)
                    waiting.append(pool.submit(self._compute, done, count))
                    done += count
                latest = waiting.popleft().result()
                seconds = seconds or min(max(_SINGLE_CALLS * latest.seconds, _SHORTEST), _LONGEST)
                yield latest.results
        finally:
            for future in waiting:
                future.cancel()

    def _compute(self, start: int, count: int) -> _Computed:
        began = time.perf_counter()
        rows = [column.rows(start, count, self._rows) for column in self._columns.values()]
        results = self._graph.run([np.array(count), *rows, *self._common.values()], True)
        seconds = (time.perf_counter() - began) / count
        return _Computed([y[:count] for y in results], len(results[0]), seconds)


class _Column(NamedTuple):
    """An input's value in each draw."""

    values: Sequence[Value] | np.ndarray
    dtype: str

    def rows(self, start: int, count: int, length: int) -> np.ndarray:
        """Return `count` rows, and the last again up to `length`: an accelerator computes all."""
        rows = aligned_zeros((length, *np.shape(self.values[0])), np.dtype(self.dtype))
        for i in range(count):
            rows[i] = self.values[start + i]
        rows[count:] = rows[count - 1]
        return rows


def _column(container: Container, points: Sequence[Point]) -> _Column:
    """Return an argument's values, if they are all alike and the function would take them.

    Otherwise its own calls convert them, or say what is wrong.
    """
    try:
        values: list[Value] = [point[str(container.name)] for point in points]
        container.type.filter(values[0], container.strict, container.allow_downcast)
    except (KeyError, TypeError, ValueError):
        raise Unmappable from None
    forms = {(type(x), getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in values}
    is_plain = type(values[0]) in (np.ndarray, int, float) or isinstance(values[0], np.generic)
    if len(forms) > 1 or not (is_plain and is_dense(container.type) and container.allow_downcast):
        raise Unmappable
    return _Column(values, container.type.dtype)


def _number_of_rows(data: Mapping[Variable, Value]) -> int | None:
    """Return the longest first axis among the data, if it is long enough to be padded."""
    longest = max((len(x) for v, x in data.items() if is_dense(v.type) and x.ndim), default=0)
    return longest if longest > 1 else None


def _keys(state: object, count: int) -> tuple[_Column, np.random.Generator]:
    """Return a key for each draw, and the generator after them. The first is a single call's."""
    if not isinstance(state, np.random.Generator):  # Each call reads what the last has written.
        raise Unmappable
    generator = copy.deepcopy(state)
    keys = generator.integers(2**32, size=(count, 2), dtype="uint32")
    keys[0] = generators.to_key(state)
    return _Column(keys, "uint32"), generator
