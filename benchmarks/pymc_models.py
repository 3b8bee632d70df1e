"""Time PyMC models' log density and gradient on jaxlinker, the stock JAX backend and Numba.

    python benchmarks/pymc_models.py [MEASURE...] [--wider] [--only SUBSTR] [--json FILE]

sampler  one step inside a jitted loop, as NumPyro makes it
call     one call from Python, as PyMC's own samplers make it, after as many as a short fit has
start    seconds from the graph to the first result, and peak memory, each in a new process

Contenders must agree. They are interleaved, and scored by their best round.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.sampling.jax import get_jaxified_graph
from pymc_wider import WIDER
from pymc_workloads import WORKLOADS, build

MEASURES = ("sampler", "call", "start")
MODES = {"stock": "JAX", "numba": "NUMBA", "jaxlinker": "JAXLINKER"}
STEPS = 20
WARM_CALLS, WARM_SECONDS = 10_000, 2.0
Run = Callable[[], list[np.ndarray]]
Table = dict[str, dict[str, float]]


def from_python(backend: str, flat: Any, logp: Any, point: np.ndarray) -> Run:
    logp = pm.pytensorf.rewrite_pregrad(logp)
    function = pm.pytensorf.compile([flat], [logp, pt.grad(logp, flat)], mode=MODES[backend])
    function.trust_input = True
    return lambda: [np.asarray(value) for value in function(point)]


def in_jitted_loop(backend: str, flat: Any, logp: Any, point: np.ndarray) -> Run:
    """Uses whichever backend is installed."""
    function = get_jaxified_graph([flat], [logp])
    value_and_grad = jax.value_and_grad(lambda x: function(x)[0])

    def step(x: jax.Array, _: None) -> Any:
        value, grad = value_and_grad(x)
        return x + 1e-300 * grad, value

    loop = jax.jit(lambda x: jax.lax.scan(step, x, length=STEPS))
    return lambda: [np.asarray(value) for value in loop(point)]


PATHS = {"sampler": in_jitted_loop, "call": from_python}


def load(backend: str, path: str) -> None:
    """Import a backend. Ours goes last in a process, since nothing undoes `install`."""
    if backend == "jaxlinker":
        import jaxlinker.pytensor

        if path == "sampler":
            jaxlinker.pytensor.install()


def race(runs: dict[str, Run], rounds: int, seconds: float = 0.02) -> dict[str, float]:
    """Return each contender's best seconds for one run."""
    first, *others = (run() for run in runs.values())
    for other in others:
        for got, wanted in zip(other, first, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-8, equal_nan=False)
    best = dict.fromkeys(runs, np.inf)
    for _ in range(rounds):
        for name, run in runs.items():
            count, started = 0, time.perf_counter()
            while (spent := time.perf_counter() - started) < seconds:
                run()
                count += 1
            best[name] = min(best[name], spent / count)
    return best


def warm_up(run: Run, calls: int) -> None:
    """Compile, and then make so many calls, unless they are slow."""
    run()
    spent = 0.0
    for _ in range(calls):
        started = time.perf_counter()
        run()
        spent += min(time.perf_counter() - started, 0.01)  # A second compilation does not count.
        if spent > WARM_SECONDS:
            break


def steady(names: list[str], paths: list[str], numba: bool, rounds: int) -> dict[str, Table]:
    """Return microseconds for each path, model and backend."""
    graphs = {name: build(name) for name in names}
    runs: dict[str, Any] = {path: {name: {} for name in names} for path in paths}
    for backend in MODES:
        for path in paths:
            if backend != "numba" or (numba and path == "call"):
                load(backend, path)
                for name, graph in graphs.items():
                    runs[path][name][backend] = PATHS[path](backend, *graph)
                    warm_up(runs[path][name][backend], WARM_CALLS if path == "call" else 0)
    scale = {"sampler": 1e6 / STEPS, "call": 1e6}
    return {
        path: {
            name: {backend: scale[path] * t for backend, t in race(contenders, rounds).items()}
            for name, contenders in runs[path].items()
        }
        for path in paths
    }


def first_result(name: str, backend: str, path: str) -> dict[str, float]:
    """Return the seconds to this process's first result, and its peak megabytes after some more."""
    load(backend, path)
    graph = build(name)
    jax.devices()
    started = time.perf_counter()
    run = PATHS[path](backend, *graph)
    run()
    seconds = time.perf_counter() - started
    for _ in range(10):
        run()
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return {"seconds": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit}


def in_new_process(cache: str, *arguments: str) -> dict[str, float]:
    command = [sys.executable, __file__, "--child", *arguments]
    environment = os.environ | {"JAXLINKER_CACHE_DIR": cache}
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def starts(names: list[str]) -> dict[str, Table]:
    """Return the tables of first results and peak memory."""
    tables: dict[str, Table] = {}
    for name in names:
        for path in PATHS:
            with tempfile.TemporaryDirectory() as cache:
                found = {b: in_new_process(cache, name, b, path) for b in ("stock", "jaxlinker")}
                warm = found | {"jaxlinker": in_new_process(cache, name, "jaxlinker", path)}
            rows = {
                "cold, s": (found, "seconds"),
                "warm cache, s": (warm, "seconds"),
                "peak memory, MB": (found, "peak"),
            }
            for title, (results, key) in rows.items():
                row = {backend: result[key] for backend, result in results.items()}
                tables.setdefault(f"{path}, {title}", {})[name] = row
    return tables


def show(title: str, table: Table, as_speedup: bool) -> None:
    """Print a table with our ratio to each peer: a speed-up, or else a share of the peer's cost."""
    backends = list(next(iter(table.values())))
    ratios = {
        f"{peer}/ours" if as_speedup else f"ours/{peer}": {
            name: (row[peer] / row["jaxlinker"]) ** (1 if as_speedup else -1)
            for name, row in table.items()
        }
        for peer in backends[:-1]
    }
    print(f"\n{title:46}", *(f"{column:>11}" for column in (*backends, *ratios)))
    for name, row in table.items():
        cells = (*row.values(), *(column[name] for column in ratios.values()))
        print(f"{name:46}", *(f"{cell:11.2f}" for cell in cells))
    summaries = {"geometric mean": statistics.geometric_mean, "worst": min if as_speedup else max}
    for label, summary in summaries.items():
        cells = tuple(summary(column.values()) for column in ratios.values())
        print(f"{label:{46 + 12 * len(backends)}}", *(f"{cell:11.2f}" for cell in cells))
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measures", nargs="*", choices=MEASURES, help="all three if none is named")
    parser.add_argument("--wider", action="store_true", help="twenty other models instead")
    parser.add_argument("--only", action="append", metavar="SUBSTR", help="may be repeated")
    parser.add_argument("--no-numba", action="store_true", help="it takes minutes to compile")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the tables here")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.child:
        print(json.dumps(first_result(*options.child)))
        return
    known = WIDER if options.wider else WORKLOADS
    names = [name for name in known if any(part in name for part in options.only or [""])]
    if not names:
        parser.error(f"no model was selected; there are: {', '.join(known)}")
    measures = options.measures or MEASURES
    tables: dict[str, Table] = {}
    # First, while this process holds no accelerator memory.
    if "start" in measures:
        for title, table in starts(names).items():
            tables[title] = table
            show(title, table, as_speedup=False)
    if paths := [path for path in PATHS if path in measures]:
        for path, table in steady(names, paths, not options.no_numba, options.rounds).items():
            tables[f"{path}, us"] = table
            show(f"{path}, us", table, as_speedup=True)
    machine = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    print(f"\n{machine['device']}, jax {machine['jax']}")
    if options.json:
        options.json.write_text(json.dumps(machine | {"tables": tables}, indent=1) + "\n")


if __name__ == "__main__":
    main()
