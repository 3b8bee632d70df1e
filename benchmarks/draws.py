"""Time the samplers beside NumPy's: python benchmarks/draws.py [--size N] [--clock cpu] [NAME...]

Each case runs with one set of parameters for all draws, and with parameters that vary. The first
call for a sampler and shapes includes its compilation.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlinker.numerics import random

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
CASES: list[Any] = [
    ("gamma", 0.01),
    ("gamma", 0.5),
    ("gamma", 1.0),
    ("gamma", 3.0),
    ("gamma", 1e4),
    ("beta", 0.5, 0.5),
    ("beta", 1.0, 1.0),
    ("beta", 2.0, 5.0),
    ("dirichlet", [1.0] * 4),
    ("dirichlet", [0.3, 1.0, 2.0, 8.0]),
    ("dirichlet", [2.0] * 50),
    ("poisson", 0.1),
    ("poisson", 4.0),
    ("poisson", 10.0),
    ("poisson", 2e6),
    ("binomial", 1, 0.3),
    ("binomial", 20, 0.3),
    ("binomial", 50, 0.2),
    ("binomial", 10_000, 0.6),
]


def best_time(call: Callable[[], object], clock: Callable[[], float], repeats: int) -> float:
    times = []
    for _ in range(5):
        start = clock()
        for _ in range(repeats):
            jax.block_until_ready(call())
        times.append((clock() - start) / repeats)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="distributions to time (default: all)")
    parser.add_argument("--size", type=int, default=1_000_000, help="numbers drawn in one call")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    measure = partial(best_time, clock=CLOCKS[args.clock], repeats=max(1, 200_000 // args.size))
    rng, key = np.random.default_rng(0), jax.random.key(0)
    compiled = {name: jax.jit(getattr(random, name), static_argnames="shape") for name, *_ in CASES}

    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {args.size} numbers a call")
    print(f"{'case':44}{'NumPy, ns':>10}{'ours, ns':>10}{'ratio':>7}{'first, s':>10}")
    ratios = []
    for name, *fixed in CASES:
        if args.names and name not in args.names:
            continue
        shape = (args.size // np.size(fixed[0]),)
        variants = {"": [np.asarray(value) for value in fixed]}
        if name != "dirichlet":  # NumPy's takes one vector only.
            variants[", varying"] = [*fixed[:-1], fixed[-1] * rng.uniform(0.5, 1.5, shape)]
        for suffix, params in variants.items():
            theirs = measure(partial(getattr(rng, name), *params, size=shape))
            ours = partial(compiled[name], key, *jax.device_put(params), shape=shape)
            first = time.perf_counter()
            jax.block_until_ready(ours())
            first = time.perf_counter() - first
            seconds = measure(ours)
            ratios.append(seconds / theirs)
            label = f"{name}({str(fixed)[1:-1][:22]}){suffix}"
            each = 1e9 / args.size
            times = f"{theirs * each:10.1f}{seconds * each:10.1f}"
            print(f"{label:44}{times}{ratios[-1]:7.2f}{first:10.2f}")
    print(f"geometric mean {np.exp(np.mean(np.log(ratios))):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
