"""Attention over a long sequence: jaxlinker beside eager PyTorch, alone and with its gradient.

    python benchmarks/torch_attention.py [--lengths 1024 4096] [--cpu-time]

There are 8 heads of 64. Times are medians of interleaved calls. Memory is how far one call raises
the resident set (Linux). torch.compile calls eager's kernel, so it has no row.
"""

import argparse
import ctypes
import itertools
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import torch
import torch.nn.functional as F

import jaxlinker.torch


def resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def added_memory(call: Callable[[], Any]) -> float:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts a new high-water mark.
    before = resident("VmRSS")
    jax.block_until_ready(call())
    return resident("VmHWM") - before


def runners(length: int, causal: bool, gradient: bool) -> dict[str, Callable[[], Any]]:
    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_causal=causal)

    args = tuple(torch.randn(3, 1, 8, length, 64))
    f = jaxlinker.torch.compile(attend, args)
    if not gradient:
        return {"eager": lambda: attend(*args), "jaxlinker": lambda: f(*args)}
    arrays = [jax.numpy.asarray(x.numpy()) for x in args]
    leaves = [x.clone().requires_grad_() for x in args]
    both = jax.jit(jax.value_and_grad(lambda *x: (f.jax_fn(*x) ** 2).sum(), (0, 1, 2)))
    return {
        "eager": lambda: torch.autograd.grad((attend(*leaves) ** 2).sum(), leaves),
        "jaxlinker": lambda: both(*arrays),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 4096])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(f"torch {torch.__version__}, jax {jax.__version__}, {torch.get_num_threads()} threads")
    for length, causal, gradient in itertools.product(options.lengths, *[[True, False]] * 2):
        calls = runners(length, causal, gradient)
        samples: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(1 + options.rounds):
            for name, call in calls.items():
                start = clock()
                jax.block_until_ready(call())
                samples[name].append(clock() - start)
        medians = {name: statistics.median(values[1:]) for name, values in samples.items()}
        label = f"{length} {'causal' if causal else 'full'}{' + gradient' * gradient}"
        for name, median in medians.items():
            print(
                f"{label:23} {name:10} {1e3 * median:8.1f} ms"
                f"  {median / medians['eager']:5.2f}x eager's time"
                f"  +{added_memory(calls[name]):.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
