"""What padding costs: a padded call beside the exact program, and memory over many sizes.

    python benchmarks/sizes.py [call] [memory] [sentences]

call       Each graph takes turns among 12 lengths near the one named, so that none gets an exact
           program. The peer has ``pad=False``. Times are the best of 5 interleaved rounds.
memory     Resident memory as one function meets 2,000 lengths.
sentences  MiniLM on 200 sentences of 5 to 128 tokens beside eager PyTorch, after 200 others.
           It needs the extra `torch` and `transformers`.
"""

import argparse
import os
import resource
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

os.environ["JAXLINKER_CACHE_DIR"] = ""

import numpy as np

import jaxlinker as jl

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(16, 16))
GRAPHS: dict[str, Callable[[jl.Tensor], jl.Tensor]] = {
    "elementwise": lambda x: jl.tanh(x) * x + 1,
    "likelihood": lambda x: jl.logaddexp(0, x @ WEIGHTS[0]).sum(),
    "layer": lambda x: jl.tanh(x @ WEIGHTS),
    "covariance": lambda x: (x - x.mean(0)).T @ (x - x.mean(0)),
    "differences": lambda x: (x[1:] - x[:-1]).cumsum(0),
    "sort": lambda x: jl.sort(x[:, 0]),
    "recurrence": lambda x: jl.scan(lambda h, row: (jl.tanh(h + row), h.sum()), x[0], x)[1],
}


def seconds(f: Callable[..., object], arguments: Sequence[object]) -> float:
    start = time.perf_counter()
    for x in arguments:
        f(x)
    return time.perf_counter() - start


def call() -> None:
    x, ratios = jl.tensor("x", "float64", (None, 16)), []
    for name, graph in GRAPHS.items():
        for length in (100, 2_000, 40_000):
            exact, padded = (jl.function([x], graph(x), pad=pad) for pad in (False, True))
            arrays = [RNG.normal(size=(length + i * length // 50, 16)) for i in range(14)]
            for rows in arrays:
                np.testing.assert_allclose(padded(rows), exact(rows), 1e-9, 1e-9)
            rounds = [[seconds(f, arrays[2:]) for f in (exact, padded)] for _ in range(5)]
            base, ours = np.min(rounds, axis=0)
            ratios.append(ours / base)
            print(f"{name:12} {length:6} rows  exact {base / 12e-6:8.0f} us  {ratios[-1]:5.2f}x")
    print(f"padded time over exact: {statistics.geometric_mean(ratios):.2f}x in the geometric mean")


def memory() -> None:
    x = jl.tensor("x", "float64", (None, 16))
    f = jl.function([x], GRAPHS["layer"](x))
    for count, length in enumerate(RNG.permutation(2000) + 2, 1):
        f(np.ones((length, 16)))
        if count in (1, 250, 500, 1000, 2000):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"{count:5} lengths  {pages * resource.getpagesize() / 1e6:4.0f} MB")


def sentences() -> None:
    import torch
    import transformers

    import jaxlinker.torch

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    warm, *rounds = (
        [torch.randint(1000, 9000, (1, n)) for n in RNG.integers(5, 129, 200)] for _ in range(4)
    )
    with torch.no_grad():
        start = time.perf_counter()
        f = jaxlinker.torch.compile(model, (warm[0],))
        seconds(f, warm)
        print(f"the first 200, with compilation: {time.perf_counter() - start:.1f} s")
        np.testing.assert_allclose(f(warm[-1])[0], model(warm[-1])[0], atol=1e-4)
        for batch in rounds:
            eager, ours = seconds(model, batch), seconds(f, batch)
            print(f"eager {eager:.2f} s, jaxlinker {ours:.2f} s: {eager / ours:.2f}x eager speed")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (call, memory, sentences)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=list(parts))
    warnings.simplefilter("ignore", jl.RecompileWarning)
    for name in parser.parse_args().parts:
        parts[name]()
