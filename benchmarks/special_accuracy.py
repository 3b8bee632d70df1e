"""Errors of the special functions against mpmath, with SciPy's error and time beside them.

From the repository's root: python -m benchmarks.special_accuracy [--points N] [NAME ...]
"""

import argparse
import timeit
from collections.abc import Callable

import jax
import numpy as np

from jaxlinker.numerics import special
from tests.numerics.special_cases import CASES, Draw, as_float32, exactly, relative_error

TIMED_POINTS = 4000


def seconds(call: Callable[[], object]) -> float:
    call()
    return min(timeit.repeat(call, number=1, repeat=9))


def row(name: str, points: int) -> str:
    ours, case = getattr(special, name), CASES[name]
    args = case.sample(Draw(points, seed=1))
    exact = exactly(name, *args)
    many = case.sample(Draw(TIMED_POINTS))
    with jax.enable_x64():
        error = relative_error(np.asarray(ours(*args)), exact)
        resident = jax.device_put(many)
        ratio = seconds(lambda: ours(*resident).block_until_ready())
    ratio /= seconds(lambda: case.scipy(*many))

    narrow = as_float32(args)
    with jax.enable_x64(False):
        single = np.asarray(ours(*narrow))
    # Rounding the arguments moves the answer, so float64 at the rounded points is the reference.
    with jax.enable_x64():
        single_error = relative_error(single, ours(*(arg.astype("float64") for arg in narrow)))

    figures = (
        np.median(error),
        error.max(),
        relative_error(case.scipy(*args), exact).max(),
        np.quantile(single_error, 0.99, method="lower"),
    )
    return f"| `{name}` | {' | '.join(f'{x:.0e}' if x else '0' for x in figures)} | {ratio:.2g} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--points", type=int, default=300)
    options = parser.parse_args()
    print("| Function | Median | Largest | SciPy's largest | float32, 99% | Time over SciPy's |")
    print("|---|---|---|---|---|---|")
    with np.errstate(all="ignore"):
        for name in options.names:
            print(row(name, options.points), flush=True)


if __name__ == "__main__":
    main()
