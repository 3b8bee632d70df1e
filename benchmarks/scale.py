"""How time and memory grow with the size of a graph and the number of shapes.

python benchmarks/scale.py [chain] [deep] [shapes] [cache]

Times are CPU seconds, and the disk cache is off except where it is what is measured.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlinker as jl

X = np.ones(8, "float32")
x = jl.tensor("x", "float32", (None,))


def timed(action: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    started = time.process_time()
    return action(*args), time.process_time() - started


def links(start: Any, nodes: int, sin: Callable[[Any], Any] = jl.sin) -> Any:
    y = start
    for _ in range(nodes // 2):
        y = sin(y) + start
    return y


def first_result(nodes: int) -> float:
    return timed(lambda: jl.function([x], links(x, nodes))(X))[1]


def chain() -> None:
    """Time to the first result of a chain, called directly and under ``jax.jit``."""
    first_result(2)
    _, plain = timed(jax.jit(lambda v: links(v, 1000, jnp.sin)), X)
    print(f"chain of  1,000 nodes, plain JAX: {plain:.1f} s")
    for nodes in (1000, 10_000):
        print(f"chain of {nodes:6,} nodes, a call: {first_result(nodes):.1f} s")
    for nodes in (1000, 3000):
        _, traced = timed(jax.jit(jl.function([x], links(x, nodes)).jax_fn), X)
        print(f"chain of {nodes:6,} nodes, jit of jax_fn: {traced:.1f} s")


def deep() -> None:
    """Time to build, link and pickle."""
    for nodes in (10_000, 100_000):
        y, built = timed(links, x, nodes)
        f, linked = timed(jl.function, [x], y)
        _, pickled = timed(pickle.dumps, f)
        print(f"{nodes:7,} nodes: build {built:.2f} s, link {linked:.2f} s, pickle {pickled:.2f} s")


def shapes() -> None:
    """Resident memory, on Linux, while one function meets 2,000 shapes."""
    warnings.simplefilter("ignore", jl.RecompileWarning)
    f = jl.function([x], (x * 2).sum(), pad=False)
    for size in range(1, 2001):
        f(np.ones(size, "float32"))
        if size == 1 or size % 250 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"{size:5} shapes: {pages * os.sysconf('SC_PAGE_SIZE') / 1e6:.0f} MB", flush=True)


def cache() -> None:
    """Time to the first result of 1,000 nodes, in a new process."""
    code = "import scale; scale.first_result(2); print(scale.first_result(1000))"
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "env": {**os.environ, "JAXLINKER_CACHE_DIR": folder},
            "cwd": Path(__file__).parent,
        }
        for state in ("cold", "warm"):
            seconds = float(subprocess.check_output([sys.executable, "-c", code], **options))
            print(f"{state} cache: {seconds:.2f} s")


if __name__ == "__main__":
    os.environ["JAXLINKER_CACHE_DIR"] = ""
    measures = {measure.__name__: measure for measure in (chain, deep, shapes, cache)}
    for name in sys.argv[1:] or measures:
        measures[name]()
