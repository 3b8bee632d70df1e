"""A faster way into a small program that is called often, with NumPy arrays in and out.

Entering and leaving XLA takes tens of microseconds. A loop of `linker.cfunc` stays inside, and a
call of it takes one or two. The loop needs a compilation and some idle threads, so a function gets
one only after many calls. Whatever is unusual about a call, such as another shape or a failed
check, sends it the ordinary way, which alone raises errors.
"""

from __future__ import annotations

import ctypes
import logging
import math
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.linker import cfunc, upstream
from jaxlinker.linker.compile import process
from jaxlinker.linker.compile.placement import runs_on_cpu
from jaxlinker.linker.compile.signature import signature
from jaxlinker.linker.compile.stage import trace_stage
from jaxlinker.linker.plan.stages import Stage
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.linker.trace import nans, observe
from jaxlinker.linker.trace.settings import are_strict
from jaxlinker.lowering.checks import PASSED
from jaxlinker.lowering.values import Value

# Ordinary calls before a loop is considered. They lose about half of what a small one takes to
# compile, and a graph of many steps waits longer.
CALLS = 4000
CALLS_FOR_A_STEP = 30
# A slower call gains little, and may have use for more than the loop's one thread.
SMALL_SECONDS = 150e-6
# The loop copies all its inputs and outputs in each call.
SMALL_BYTES = 1 << 16
# Each loop keeps five threads asleep, until its function is collected.
MOST_LOOPS = 16

# The cell that holds an input, a dtype whose arrays it holds as they are to be passed, and a
# function that reads it in any case. An array that has its input's dtype needs no conversion.
Reader = tuple[list[Value], np.dtype | None, Callable[[], Value]]

_TIMED_CALLS = 100
_WORD = 8
_DEVICE, _NANS, _INFS = jax.default_device, jax.debug_nans, jax.debug_infs
_loops: weakref.WeakSet[_RunningLoop] = weakref.WeakSet()
_logger = logging.getLogger("jaxlinker")


def read_all(readers: Sequence[Reader]) -> list[Value]:
    """Return the present values of the inputs."""
    return [
        cell[0] if type(cell[0]) is np.ndarray and cell[0].dtype is dtype else read()
        for cell, dtype, read in readers
    ]


class Shortcut:
    """Runs a graph as ``stateful.run(read_all(readers), to_numpy=True)`` does."""

    def __init__(self, stateful: StatefulGraph, readers: Sequence[Reader]) -> None:
        self.stateful, self.readers = stateful, readers
        self.loop: _RunningLoop | None = None
        steps = len(stateful.linked.traced_program.steps)
        self._wait = self._calls_left = max(CALLS, CALLS_FOR_A_STEP * steps)
        self._seconds = math.inf

    def run(self) -> list[Value]:
        if self.loop is not None and (outputs := self.loop.run()) is not None:
            return outputs
        values = read_all(self.readers)
        self._calls_left -= 1
        if self._calls_left >= _TIMED_CALLS:
            return self.stateful.run(values, True)
        started = time.perf_counter()
        outputs = self.stateful.run(values, True)
        self._seconds = min(self._seconds, time.perf_counter() - started)
        if self._calls_left <= 0:
            self._wait = self._calls_left = 2 * self._wait  # So changing shapes waste few loops.
            is_small, self._seconds = self._seconds <= SMALL_SECONDS, math.inf
            try:
                self.loop = (is_small and _loop_for(self, values, outputs)) or self.loop
            except Exception:  # The call itself has succeeded.
                _logger.info("A function keeps its ordinary calls.", exc_info=True)
        return outputs


def _loop_for(
    owner: Shortcut, values: Sequence[Value], outputs: Sequence[Value]
) -> _RunningLoop | None:
    """Return a loop for calls like this one, if there can be one and it gives the same bits."""
    stateful, arrays = owner.stateful, [*values, *outputs]
    if not all(type(x) is np.ndarray and x.dtype.kind in "biuf" for x in arrays):
        return None
    is_watched = are_strict() or nans.wanted.get() or observe.current.get() is not None
    has_room = len(_loops) < MOST_LOOPS and process.spare_threads() == math.inf
    if is_watched or not (has_room and cfunc.CAN_SWITCH_STACKS and runs_on_cpu(())):
        return None
    with jax.enable_x64(True), jax.core.eval_context(), jax.disable_jit(False):
        stage = stateful.linked.only_stage(signature(values))
        if stage is None or stage.keyed or sum(x.nbytes for x in arrays) > SMALL_BYTES:
            return None
        if any(step.is_python for step in stage.steps) or stateful.findings.fallbacks:
            return None
        inputs = _Block(values)
        function = partial(_on_words, stage, stateful.options.checks, inputs)
        lowered = cfunc.lower_loop(function, inputs.words, ())
        if upstream.beyond_text(lowered) is None:  # It calls Python, whose state is a thread's.
            return None
        loop = _RunningLoop(cfunc.compile_loop(lowered), owner.readers, inputs, _Block(outputs))
    found = loop.run()
    is_same = found is not None and all(a.tobytes() == b.tobytes() for a, b in zip(found, outputs))
    return loop if is_same else None


class _Block:
    """Copies of `arrays` in one vector of float64 `words`. Each of the `views` starts a word."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.starts = np.cumsum([0, *(-(-x.nbytes // _WORD) for x in arrays)]).tolist()
        self.words = np.zeros(max(self.starts[-1], 1))
        self.views = [
            np.ndarray(x.shape, x.dtype, self.words, _WORD * start)
            for x, start in zip(arrays, self.starts)
        ]
        for view, x in zip(self.views, arrays):
            view[...] = x

    def split(self, words: jax.Array) -> list[jax.Array]:
        """Return the arrays in a traced vector with this layout."""
        return [
            words[start:end].view(x.dtype)[: x.size].reshape(x.shape)
            for x, start, end in zip(self.views, self.starts, self.starts[1:])
        ]


def _to_words(x: jax.Array) -> jax.Array:
    return jnp.pad(x.ravel(), (0, -x.size % (_WORD // x.dtype.itemsize))).view("float64")


def _on_words(
    stage: Stage, checks: bool, inputs: _Block, words: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Trace a stage in the form of `lower_loop`. Barriers keep the copies out of its kernels."""
    values = jax.lax.optimization_barrier(inputs.split(words))
    results, info = trace_stage(stage, (), checks, values)
    failed = results.pop() != PASSED if info.has_status else False
    parts = map(_to_words, jax.lax.optimization_barrier(results))
    return jnp.concatenate([*parts, jnp.zeros(1)]), jnp.float64(0), jnp.int64(failed)


class _RunningLoop:
    """A C function from one `_Block` to another."""

    def __init__(
        self, code: cfunc.Loop, readers: Sequence[Reader], inputs: _Block, outputs: _Block
    ) -> None:
        self._function = cfunc.CFunction(code, inputs.words.copy(), (), workers=1)
        self._device = _DEVICE.value
        self._inputs = [
            (cell, read, view, view.shape, view.dtype)
            for (cell, _, read), view in zip(readers, inputs.views)
        ]
        self._outputs = outputs.views
        self._memory = inputs.words, outputs.words, np.zeros(1)
        source, target, scalar = (ctypes.c_void_p(x.ctypes.data) for x in self._memory)
        context, room = ctypes.c_void_p(self._function.context), ctypes.c_int64(outputs.words.size)
        # Arguments that have their C types already need no declared ones, which cost a conversion.
        call = ctypes.CFUNCTYPE(ctypes.c_int64)(self._function.address)
        # Whoever takes the call out of this list has the blocks to itself.
        self._idle = [partial(call, context, source, room, target, scalar)]
        _loops.add(self)

    def run(self) -> list[Value] | None:
        """Return the outputs, or None if the call must go the ordinary way."""
        if process.forked or _DEVICE.value is not self._device or _NANS.value or _INFS.value:
            return None
        if nans.wanted.get() or observe.current.get() is not None:
            return None
        try:
            call = self._idle.pop()
        except IndexError:
            return None
        try:
            for cell, read, view, shape, dtype in self._inputs:
                if type(x := cell[0]) is not np.ndarray or x.dtype is not dtype:
                    if type(x := read()) is not np.ndarray or x.dtype != dtype:
                        return None
                if x.shape != shape:
                    return None
                view[...] = x
            return None if call() else [y.copy() for y in self._outputs]
        finally:
            self._idle.append(call)
