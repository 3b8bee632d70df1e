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
from collections.abc import Sequence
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

_TIMED_CALLS = 100
_WORD = 8
_DEVICE, _NANS, _INFS = jax.default_device, jax.debug_nans, jax.debug_infs
_loops: weakref.WeakSet[_RunningLoop] = weakref.WeakSet()
_logger = logging.getLogger("jaxlinker")


class Shortcut:
    """Runs a graph as ``stateful.run(values, to_numpy=True)`` does."""

    def __init__(self, stateful: StatefulGraph) -> None:
        self.stateful = stateful
        self.loop: _RunningLoop | None = None
        steps = len(stateful.linked.traced_program.steps)
        self._wait = self._calls_left = max(CALLS, CALLS_FOR_A_STEP * steps)
        self._seconds = math.inf

    def run(self, values: Sequence[Value]) -> list[Value]:
        if self.loop is not None and (outputs := self.loop.run(values)) is not None:
            return outputs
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
                self.loop = (is_small and _loop_for(self.stateful, values, outputs)) or self.loop
            except Exception:  # The call itself has succeeded.
                _logger.info("A function keeps its ordinary calls.", exc_info=True)
        return outputs


def _loop_for(
    stateful: StatefulGraph, values: Sequence[Value], outputs: Sequence[Value]
) -> _RunningLoop | None:
    """Return a loop for calls like this one, if there can be one and it gives the same bits."""
    arrays = [*values, *outputs]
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
        loop = _RunningLoop(cfunc.compile_loop(lowered), inputs, _Block(outputs))
    found = loop.run(values)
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

    def __init__(self, code: cfunc.Loop, inputs: _Block, outputs: _Block) -> None:
        self._function = cfunc.CFunction(code, inputs.words.copy(), (), workers=1)
        self._device = _DEVICE.value
        self._inputs = [(view, view.shape, view.dtype) for view in inputs.views]
        self._outputs = outputs.views
        self._memory = inputs.words, outputs.words, np.zeros(1)
        source, target, scalar = (ctypes.c_void_p(x.ctypes.data) for x in self._memory)
        context, room = ctypes.c_void_p(self._function.context), ctypes.c_int64(outputs.words.size)
        # Arguments that have their C types already need no declared ones, which cost a conversion.
        call = ctypes.CFUNCTYPE(ctypes.c_int64)(self._function.address)
        # Whoever takes the call out of this list has the blocks to itself.
        self._idle = [partial(call, context, source, room, target, scalar)]
        _loops.add(self)

    def run(self, values: Sequence[Value]) -> list[Value] | None:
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
            for x, (view, shape, dtype) in zip(values, self._inputs):
                if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                    return None
                view[...] = x
            return None if call() else [y.copy() for y in self._outputs]
        finally:
            self._idle.append(call)
