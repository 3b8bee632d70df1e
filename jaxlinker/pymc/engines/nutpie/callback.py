"""A C function that calls Python, for a graph that no compiled loop can hold."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from jaxlinker.linker.cfunc import SIGNATURE
from jaxlinker.pymc.errors import FATAL, OK, status_of_error
from jaxlinker.pymc.functions import ModelFunction


def _vector(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_double * size).from_address(address)))


class PythonCallback:
    """Direct calls of `function`, with the interface of a `CFunction`.

    Its arrays must have these `shapes`. `generator` returns that of the calling chain.
    """

    context = 0

    def __init__(
        self,
        function: ModelFunction,
        shapes: Sequence[tuple[int, ...]],
        generator: Callable[[], np.random.Generator],
        workers: int,
    ) -> None:
        self._function = function
        self._shapes = shapes
        self._generator = generator
        self._workers = workers
        self._permits = threading.Semaphore(workers)
        self._pointer = SIGNATURE(self._call)
        self.address = ctypes.cast(self._pointer, ctypes.c_void_p).value or 0
        self.error: BaseException | None = None

    def _call(self, context: int, position: int, count: int, vector: int, scalar: int) -> int:
        try:
            with self._permits:
                size = self._function.layout.size
                outputs = _vector(vector, count), _vector(scalar, 1)
                return self._evaluate(_vector(position, size), *outputs)
        except BaseException as error:  # ctypes would only print it, even if it is Ctrl-C.
            self.error = self.error or error
            return FATAL

    def _evaluate(self, position: np.ndarray, vector: np.ndarray, scalar: np.ndarray) -> int:
        function, generator = self._function, self._generator()
        try:
            arrays = function.evaluate(position, generator)
        except Exception as error:
            if not function.is_density:
                raise
            status = status_of_error(
                error, position, lambda: function.unchecked_logp(position, generator)
            )
            if status == FATAL:
                raise
            return status
        if function.is_density:
            scalar[0] = arrays.pop(0)
        else:
            self._require_shapes(arrays)
        np.concatenate([array.ravel() for array in arrays], out=vector)
        return OK

    def _require_shapes(self, arrays: Sequence[np.ndarray]) -> None:
        for variable, array, shape in zip(self._function.graph.outputs, arrays, self._shapes):
            if array.shape != shape:
                raise ValueError(
                    f"{variable.name!r} has the shape {shape} in one draw, and {array.shape} "
                    "in another. To leave it out of the trace, pass `var_names`."
                )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep all chains out of the function for a block."""
        with ExitStack() as permits:
            for _ in range(self._workers):
                permits.enter_context(self._permits)
            yield

    def close(self) -> None:
        """Do nothing: nothing runs between calls."""
