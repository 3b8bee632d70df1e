"""What compiled code depends on besides its program, and so belongs in its cache key."""

import functools
import os
import platform
import sys
from contextlib import suppress

import jax
import jaxlib


@functools.cache
def processor() -> str:
    """Describe the processor: a home folder may be shared by several kinds."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return f"{platform.node()} {platform.machine()} {platform.processor()}"


def compiler_facts() -> list[object]:
    """Return what decides the machine code of a program, besides the program and its devices."""
    return [
        [sys.version, jax.__version__, jaxlib.__version__, processor(), os.cpu_count()],
        os.environ.get("XLA_FLAGS"),
        [item for item in sorted(jax.config.values.items()) if "optimiz" in item[0]],
    ]
