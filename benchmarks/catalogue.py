"""Time PyMC on models from a checkout of ricardoV94/pymc-model-catalogue, beside its default.

    python benchmarks/catalogue.py {posterior|audit|gradient} CHECKOUT [MODEL...] [--json FILE]
    python benchmarks/catalogue.py refit

posterior  a whole pm.sample of 4 x (1,000 + 1,000) draws on two cores, each in a new process:
           with empty caches ("cold"), and then again ("warm")
audit      the same with jaxlinker alone, where the "default" to compare with is audit=False
gradient   one log density and gradient with the data frozen, as each contender's sampler calls it
refit      the third to fifth fit of one small regression after pm.set_data. Its "default" is
           the quickest way without jaxlinker: one nutpie compilation, and its with_data.

The default is nutpie on Numba. With no MODEL, all in the checkout's folder `models` are run. A
model is left out if a fit by the default fails, or takes over --seconds.
"""

import argparse
import json
import logging
import os
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.model.transform.optimization import freeze_dims_and_data

BACKENDS = {"default": None, "jaxlinker": "jaxlinker"}
OPTIONS: dict[str, dict[str, Any]] = {name: {"backend": x} for name, x in BACKENDS.items()}
OPTIONS["unaudited"] = OPTIONS["jaxlinker"] | {"audit": False}
QUIET = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 1, "cores": 2}
Tables = dict[str, dict[str, dict[str, float]]]


def build(path: Path) -> pm.Model:
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        return runpy.run_path(str(path))["build_model"]()[0]


def sample_once(path: Path, contender: str) -> dict[str, float]:
    if contender != "default":
        import jaxlinker.pytensor  # noqa: F401
    model = build(path)
    started = time.perf_counter()
    trace = pm.sample(model=model, chains=4, **OPTIONS[contender], **QUIET)
    seconds = time.perf_counter() - started
    sizes = az.ess(trace, var_names=[v.name for v in model.free_RVs])
    least = min(float(sizes[name].min()) for name in sizes.data_vars)
    return {
        "seconds": seconds,
        "effective draws per 1,000 gradients": 1e3 * least / int(trace.sample_stats.n_steps.sum()),
        "divergences": int(trace.sample_stats.diverging.sum()),
    }


def posterior(path: Path, peer: str = "default", seconds: int = 600) -> dict[str, dict[str, float]]:
    rows: dict[str, dict[str, float]] = {}
    for column, contender in zip(BACKENDS, (peer, "jaxlinker")):
        with tempfile.TemporaryDirectory() as cache:
            flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache}".lstrip(",")
            environment = os.environ | {"PYTENSOR_FLAGS": flags, "JAXLINKER_CACHE_DIR": cache}
            for state in ("cold", "warm"):
                command = [sys.executable, __file__, "posterior", str(path), "--child", contender]
                try:
                    limit = seconds if column == "default" else None
                    output = subprocess.check_output(command, env=environment, timeout=limit)
                except subprocess.SubprocessError as error:
                    if column != "default":
                        raise
                    print(path.stem, "is left out:", type(error).__name__, file=sys.stderr)
                    return {}
                found = json.loads(output.splitlines()[-1])
                for title, value in ({f"{state}, s": found.pop("seconds")} | found).items():
                    rows.setdefault(title, {})[column] = value
    return rows


def gradient(path: Path) -> dict[str, dict[str, float]]:
    from pymc_models import STEPS, in_jitted_loop, load, race

    model = freeze_dims_and_data(build(path))
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        start = model.initial_point(random_seed=0)
    [logp], flat = pm.pytensorf.join_nonshared_inputs(start, [model.logp()], model.value_vars)
    point = np.concatenate([np.ravel(start[v.name]) for v in model.value_vars])
    point = point + 0.02 * np.random.default_rng(0).normal(size=point.shape)
    stable = pm.pytensorf.rewrite_pregrad(logp)
    numba = pm.pytensorf.compile([flat], [stable, pt.grad(stable, flat)], mode="NUMBA").vm.jit_fn

    def with_numba() -> list[Any]:
        results = [numba(point) for _ in range(STEPS)]
        return [point, [value for value, _ in results]]

    load("jaxlinker", "sampler")
    runs = {"default": with_numba, "jaxlinker": in_jitted_loop("jaxlinker", flat, logp, point)}
    return {"gradient, us": {name: 1e6 * t / STEPS for name, t in race(runs, 7).items()}}


def refit() -> dict[str, dict[str, float]]:
    import nutpie

    import jaxlinker.pytensor  # noqa: F401

    rng, seconds = np.random.default_rng(0), {}
    for contender, backend in BACKENDS.items():
        with pm.Model() as model:
            x, y = pm.Data("x", np.zeros(300)), pm.Data("y", np.zeros(300))
            level = pm.Normal("level", shape=6)[pm.Data("group", np.zeros(300, "int32"))]
            pm.Normal("outcome", level + pm.Normal("slope") * x, observed=y, shape=x.shape)
            times, compiled = [], None if backend else nutpie.compile_pymc_model(model)
            for _ in range(5):
                new = dict(zip("xy", rng.normal(size=(2, 300)))) | {
                    "group": rng.integers(6, size=300, dtype="int32")
                }
                started = time.perf_counter()
                if compiled is None:
                    pm.set_data(new)
                    pm.sample(500, tune=500, chains=2, backend=backend, **QUIET)
                else:
                    run = {"draws": 500, "tune": 500, "chains": 2, "cores": 2, "seed": 1}
                    nutpie.sample(compiled.with_data(**new), **run, progress_bar=False)
                times.append(time.perf_counter() - started)
        seconds[contender] = float(np.mean(times[2:]))
    return {"refit, s": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["posterior", "audit", "gradient", "refit"])
    parser.add_argument("checkout", type=Path, nargs="?")
    parser.add_argument("models", nargs="*", metavar="MODEL", help="a file's name without .py")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the tables here")
    parser.add_argument("--seconds", type=int, default=600, help="for one process")
    parser.add_argument("--child", choices=OPTIONS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    if options.child:
        print(json.dumps(sample_once(options.checkout, options.child)))
        return
    from pymc_models import show

    tables: Tables = {}
    if options.measure == "refit":
        tables = {title: {"regression": row} for title, row in refit().items()}
    elif options.checkout is None or not (folder := options.checkout / "models").is_dir():
        parser.error("give the path of a checkout, which has a folder `models`")
    else:
        fit = partial(posterior, seconds=options.seconds)
        audit = partial(fit, peer="unaudited")
        measure = {"posterior": fit, "audit": audit, "gradient": gradient}[options.measure]
        for name in options.models or sorted(path.stem for path in folder.glob("[!_]*.py")):
            for title, row in measure(folder / f"{name}.py").items():
                tables.setdefault(title, {})[name] = row
                print(name, title, row, file=sys.stderr)
            if options.json:
                options.json.write_text(json.dumps({"tables": tables}, indent=1) + "\n")
    for title, table in tables.items():
        if title.endswith((", s", ", us")):
            show(title, table, as_speedup=True)


if __name__ == "__main__":
    main()
