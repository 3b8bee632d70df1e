"""All that the linker uses of JAX beyond its documented interface, each with the reason."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax._src import xla_bridge
from jaxlib import xla_client

# ``with jax.enable_x64(True)`` in two halves, which cost a tenth of the context manager.
swap_x64 = jax.enable_x64.swap_local
restore_x64 = jax.enable_x64.set_local

# Older XLA drops optimization barriers on the CPU before it fuses, which is what they should limit.
KEEP_BARRIERS = (
    {"xla_disable_hlo_passes": "cse_barrier_expander"} if jax.__version_info__ < (0, 12) else {}
)


def has_started() -> bool:
    """Whether JAX has started its threads. Every public way to ask would start them."""
    return bool(xla_bridge._backends)  # Without its lock, which a forked child cannot trust.


def launcher(compiled: Any) -> Callable[..., Any]:
    """Return the C++ function behind a compiled one, whose Python wrapper costs a microsecond."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled


@functools.cache
def inline_cpu() -> Any:
    """Return the sharding of a CPU device that computes on the caller's thread.

    JAX's own hands all but trivial programs to another thread, which costs ten microseconds and
    gains nothing if the caller waits. The only public switch is global.
    """
    (device,) = xla_client.make_cpu_client(asynchronous=False, num_devices=1).devices()
    with jax.core.eval_context():
        return jax.device_put(0, device).sharding


def beyond_text(lowered: Any) -> tuple[list[Any], list[Any], Any] | None:
    """Return what a lowered function holds besides its text, or None if that is Python code.

    That is its devices, the constants that it takes as arguments, and how it reads the others.
    """
    lowering, options = lowered._lowering, lowered._lowering.compile_args
    if options["host_callbacks"]:
        return None
    arguments = sorted(options["kept_var_idx"]), options["committed"], options["in_shardings"]
    devices = list(lowering._device_list)
    return devices, list(lowering.const_args), (*arguments, options["out_shardings"])
