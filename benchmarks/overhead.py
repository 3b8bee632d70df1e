"""What one call of a tiny graph costs, beside a bare ``jax.jit``. NumPy goes in and comes out.

python benchmarks/overhead.py
"""

import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxlinker as jl

X = np.ones(8, "float32")
GRAPHS: dict[str, Callable[[Any], list[Any]]] = {
    "one output": lambda x: [x * 2 + 1],
    "four outputs": lambda x: [x * 2 + 1, x.sum(), x.max(), x - 1],
}


def race(calls: list[Callable[[], Any]], rounds: int = 300, count: int = 10) -> list[float]:
    """Return each call's best microseconds, taking turns so that drift hits all alike."""
    best = [np.inf] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            started = time.perf_counter()
            for _ in range(count):
                call()
            best[i] = min(best[i], (time.perf_counter() - started) / count * 1e6)
    return best


def contenders(graph: Callable[[Any], list[Any]]) -> dict[str, Callable[[], Any]]:
    x = jl.tensor("x", "float32", (None,))
    functions = {"jax.jit": jax.jit(graph), "jl.function": jl.function([x], graph(x))}
    if importlib.util.find_spec("pytensor"):
        import pytensor

        import jaxlinker.pytensor  # noqa: F401

        y = pytensor.tensor.fvector("y")
        functions["mode JAXLINKER"] = pytensor.function(
            [y], graph(y), mode="JAXLINKER", trust_input=True
        )
    return {name: lambda f=f: list(map(np.asarray, f(X))) for name, f in functions.items()}


def main() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for title, graph in GRAPHS.items():
        calls = contenders(graph)
        times = race(list(calls.values()))
        for name, spent in zip(calls, times):
            print(f"{title:14}{name:16}{spent:7.1f} us {spent / times[0]:6.2f}x")


if __name__ == "__main__":
    main()
