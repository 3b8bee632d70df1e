"""All that the linker uses of JAX beyond its documented interface, each with the reason."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax._src import pjit, xla_bridge
from jax._src.interpreters import partial_eval
from jaxlib import xla_client

# ``with jax.enable_x64(True)`` in two halves, which cost a tenth of the context manager.
swap_x64 = jax.enable_x64.swap_local
restore_x64 = jax.enable_x64.set_local


def cpu_options(inline: bool) -> dict[str, str]:
    """Return XLA's options for one CPU program. `inline` is for the device of `inline_cpu`."""
    if jax.__version_info__ < (0, 12):
        # This pass drops optimization barriers before the fusion that they should limit.
        return {"xla_disable_hlo_passes": "cse_barrier_expander"}
    # The default order lets small kernels run side by side, and waking a thread costs more.
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if inline else {}


def has_started() -> bool:
    """Whether JAX has started its threads. Every public way to ask would start them."""
    return bool(xla_bridge._backends)  # Without its lock, which a forked child cannot trust.


def forget_traces() -> None:
    """Empty the caches in which JAX keeps a trace of each ``jax.numpy`` function for each shape.

    One of them has no bound. ``jax.clear_caches`` would also drop everyone's compiled code.
    """
    partial_eval.trace_to_jaxpr.cache_clear()
    pjit._infer_params_cached.cache_clear()


def launcher(compiled: Any) -> Callable[..., Any]:
    """Return the C++ function behind a compiled one, whose Python wrapper costs a microsecond."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled


@functools.cache
def inline_cpu() -> Any:
    """Return the sharding of a CPU device that computes on the caller's thread.

    JAX's own hands all but trivial programs to another thread, which costs ten microseconds and
    gains nothing if the caller waits. The only public switch is global.
    """
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    with jax.core.eval_context():
        return jax.device_put(0, client.devices()[0]).sharding


def beyond_text(lowered: Any) -> tuple[list[Any], list[Any], Any] | None:
    """Return what a lowered function holds besides its text, or None if that is Python code.

    That is its devices, the constants that it takes as arguments, and all else that decides its
    code: which arguments it reads, their placement, and XLA's options.
    """
    lowering, options = lowered._lowering, lowered._lowering.compile_args
    if options["host_callbacks"]:
        return None
    arguments = sorted(options["kept_var_idx"]), options["committed"], options["in_shardings"]
    devices = list(lowering._device_list)
    return (
        devices,
        list(lowering.const_args),
        (*arguments, options["out_shardings"], lowering._compiler_options_kvs),
    )
