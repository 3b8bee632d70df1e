"""Compiling the loop that a worker runs, for a device that has a single thread."""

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

# A device starts four threads and its worker one. A first compilation starts about as many.
THREADS_OF_A_WORKER = 5
# XLA's threads last as long as the process, so devices are reused.
_idle_devices: list[jax.sharding.Sharding] = []


@contextmanager
def idle_device() -> Iterator[jax.sharding.Sharding]:
    """Reserve a device that no worker is using, and yield its sharding."""
    try:
        sharding = _idle_devices.pop()
    except IndexError:
        require_threads(THREADS_OF_A_WORKER)
        sharding = upstream.new_single_threaded_cpu()
        flushing.stop_on(sharding)
    try:
        yield sharding
    finally:
        _idle_devices.append(sharding)


def lower_loop(
    function: Callable[..., tuple[Array, Array, Array]],
    example: np.ndarray,
    arguments: Sequence[np.ndarray],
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
    with idle_device() as sharding, collector_paused():
        inputs = [np.uint64(0), example, *arguments]
        return jitted.lower(*(placed(jax.typeof(x), sharding) for x in inputs))


class Loop:
    """A loop's machine `code`, which is loaded at most once on each device. It can be pickled."""

    def __init__(self, code: bytes, n_inputs: int) -> None:
        self.code = code
        self._n_inputs = n_inputs
        self._loaded: dict[jax.sharding.Sharding, jax.stages.Compiled] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Loop, (self.code, self._n_inputs)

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


def compile_loop(lowered: jax.stages.Lowered) -> Loop:
    """Compile the result of `lower_loop`."""
    require_threads(THREADS_OF_A_WORKER)
    options: dict[str, Any] = upstream.sound_options(lowered, {})
    with upstream.kept_out_of_jax_cache():
        compiled = lowered.compile(options)
    require_memory(compiled)
    return Loop(
        serialize_executable.serialize(compiled)[0], len(jax.tree.leaves(lowered.args_info))
    )
