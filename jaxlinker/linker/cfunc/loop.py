"""Compiling the loop that a worker runs, for a device with threads of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import serialize_executable

from jaxlinker.linker import upstream
from jaxlinker.linker.cfunc import llvm
from jaxlinker.linker.compile import flushing
from jaxlinker.linker.compile.placement import placed
from jaxlinker.linker.compile.process import collector_paused, require_memory, require_threads
from jaxlinker.linker.compile.waiting import interruptibly

# XLA's threads last as long as the process, so devices are reused. The key is their number.
_idle_devices: dict[int, list[jax.sharding.Sharding]] = {}


def threads_of_a_worker(threads: int) -> int:
    """Return how many threads start for a device that computes on so many, with its worker."""
    return 3 + 2 * threads


@contextmanager
def idle_device(threads: int = 1) -> Iterator[jax.sharding.Sharding]:
    """Reserve a CPU device that nothing is using, and yield its sharding."""
    idle = _idle_devices.setdefault(threads, [])
    try:
        sharding = idle.pop()
    except IndexError:
        require_threads(threads_of_a_worker(threads))
        sharding = upstream.new_cpu(threads)
        flushing.stop_on(sharding)
    try:
        yield sharding
    finally:
        idle.append(sharding)


def lower_loop(
    function: Callable[..., tuple[Array, Array, Array]],
    example: np.ndarray,
    arguments: Sequence[np.ndarray],
    threads: int = 1,
) -> jax.stages.Lowered:
    """Lower the loop around ``function(x, *arguments)``, for float64 vectors `x` like `example`.

    The function returns a vector and a scalar in float64, and a status in int64 that is not
    negative. The vector may end in padding, beyond what a caller asks for.
    """
    llvm.pool_functions()
    next_input = jax.ShapeDtypeStruct(example.shape, "float64"), jax.ShapeDtypeStruct((), bool)
    exchange = jax.ffi.ffi_call(llvm.HANDLER, next_input, has_side_effect=True)

    def serve(worker: Array, first: Array, *arguments: Array) -> Array:
        worker, first, arguments = flushing.stopped((worker, first, arguments))

        def iterate(state: tuple[Array, Array]) -> tuple[Array, Array]:
            x, goes_on = exchange(*function(state[0], *arguments), worker)
            return x, goes_on

        return jax.lax.while_loop(lambda state: state[1], iterate, (first, jnp.bool(True)))[1]

    jitted = jax.jit(serve, compiler_options=upstream.cpu_options(inline=True))
    with idle_device(threads) as sharding, collector_paused():
        inputs = [np.uint64(0), example, *arguments]
        return jitted.lower(*(placed(jax.typeof(x), sharding) for x in inputs))


class Loop:
    """A loop's machine `code`, which is loaded at most once on each device. It can be pickled."""

    def __init__(self, code: bytes, n_inputs: int, threads: int) -> None:
        self.code = code
        self.threads = threads
        self._n_inputs = n_inputs
        self._loaded: dict[jax.sharding.Sharding, jax.stages.Compiled] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Loop, (self.code, self._n_inputs, self.threads)

    def on(self, sharding: jax.sharding.Sharding) -> jax.stages.Compiled:
        """Return the executable for a device that the caller has reserved."""
        if sharding not in self._loaded:
            upstream.bind_lapack()  # Code from the disk was not lowered in this process.
            devices: list[Any] = list(sharding.device_set)
            trees = jax.tree.structure(((0,) * self._n_inputs, {})), jax.tree.structure(0)
            self._loaded[sharding] = serialize_executable.deserialize_and_load(
                self.code, *trees, devices[0].client, devices
            )
        return self._loaded[sharding]


def compile_loop(lowered: jax.stages.Lowered, threads: int = 1) -> Loop:
    """Compile the result of `lower_loop` for as many threads."""
    require_threads(threads_of_a_worker(1))  # A first compilation starts about as many.
    options: dict[str, Any] = upstream.sound_options(lowered, {})
    with upstream.kept_out_of_jax_cache():
        compiled = interruptibly(lambda: lowered.compile(options))
    require_memory(compiled)
    n_inputs = len(jax.tree.leaves(lowered.args_info))
    return Loop(serialize_executable.serialize(compiled)[0], n_inputs, threads)
