"""Time the steps of a PyMC workflow other than NUTS, beside PyMC's default backend.

    python benchmarks/workflow.py steps CHECKOUT MODEL...
    python benchmarks/workflow.py discrete CHECKOUT MODEL...
    python benchmarks/workflow.py lengths
    python benchmarks/workflow.py large

steps     500 prior draws; the log likelihood and predictions for 4 x 1,000 draws; 10,000 steps of
          ADVI. They run in this order in a new process with empty caches.
discrete  a whole pm.sample of 2 x (1,000 + 1,000) draws on two cores, likewise
lengths   predictions for four new numbers of rows, after one call that is not timed
large     the time and memory of 4,000 draws of 100,000 rows

CHECKOUT is one of ricardoV94/pymc-model-catalogue. A step that fails or takes two minutes with the
default is left out.
"""

import argparse
import json
import logging
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
from catalogue import BACKENDS, Tables, build
from xarray import DataTree

Steps = dict[str, Callable[[], object]]
Row = dict[str, float]
PATIENCE = 120


def stored_posterior(path: Path, folder: Path) -> None:
    """Store a short fit. Its draws are repeated later, since only their number matters."""
    options = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 1}
    options |= {"chains": 4, "nuts": {"max_treedepth": 6}, "backend": "jaxlinker"}
    trace = pm.sample(50, tune=100, model=build(path), **options)
    (folder / "posterior").write_bytes(pickle.dumps(trace))


def after_a_fit(trace: DataTree, model: pm.Model, backend: str | None) -> Steps:
    options = {"model": model, "backend": backend}
    quiet = options | {"progressbar": False}
    return {
        "prior": lambda: pm.sample_prior_predictive(500, random_seed=1, **options),
        "log likelihood": lambda: pm.compute_log_likelihood(trace.copy(), **quiet),
        "predictive": lambda: pm.sample_posterior_predictive(trace, random_seed=1, **quiet),
        "ADVI": lambda: pm.fit(10_000, random_seed=1, **quiet),
    }


def steps(path: Path, folder: Path, backend: str | None) -> Row:
    def renumbered(group: DataTree) -> DataTree:
        return group.assign_coords(draw=range(1000)) if "draw" in group.dims else group

    trace = pickle.loads((folder / "posterior").read_bytes()).isel(draw=np.arange(1000) % 50)
    return timed(after_a_fit(trace.map_over_datasets(renumbered), build(path), backend), backend)


def discrete(path: Path, folder: Path, backend: str | None) -> Row:
    options = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 1}
    options |= {"model": build(path), "chains": 2, "cores": 2, "backend": backend}
    return timed({"fit": lambda: pm.sample(**options)}, backend)


def regression(likelihood: str, rows: int) -> tuple[pm.Model, DataTree]:
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        x = pm.Data("x", rng.normal(size=(rows, 5)))
        mean, spread = x @ pm.Normal("slopes", shape=5), pm.HalfNormal("spread")
        seen = {"observed": rng.integers(2, size=rows), "shape": x.shape[0]}
        if likelihood == "normal":
            pm.Normal("y", mean, spread, **seen)
        elif likelihood == "bernoulli":
            pm.Bernoulli("y", logit_p=mean, **seen)
        else:
            pm.NegativeBinomial("y", mu=pm.math.exp(mean), alpha=spread, **seen)
    draws = {"slopes": rng.normal(0.3, 0.1, (4, 1000, 5)), "spread": rng.gamma(20, 0.1, (4, 1000))}
    return model, az.from_dict({"posterior": draws})


def lengths(likelihood: Path, folder: Path, backend: str | None) -> Row:
    model, trace = regression(str(likelihood), 500)

    def predict(*counts: int) -> None:
        for rows in counts:
            pm.set_data({"x": np.random.default_rng(rows).normal(size=(rows, 5))}, model=model)
            options = {"predictions": True, "progressbar": False, "backend": backend}
            pm.sample_posterior_predictive(trace, model, **options)

    predict(400)
    return timed({"four predictions": lambda: predict(100, 37, 60, 300)}, backend)


def large(step: Path, folder: Path, backend: str | None) -> Row:
    model, trace = regression("normal", 100_000)
    work = after_a_fit(trace, model, backend)
    work["prior"] = lambda: pm.sample_prior_predictive(4000, model, backend=backend)
    row = timed({"4,000 draws of 100,000 rows": work[str(step)]}, backend)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # As Linux counts.
    return row | {"peak beyond the result, MB": (peak - 4000 * 100_000 * 8) / 1e6}


def timed(work: Steps, backend: str | None) -> Row:
    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    row = {}
    for name, step in work.items():
        signal.alarm(PATIENCE)
        started = time.perf_counter()
        try:
            step()
            row[f"{name}, s"] = time.perf_counter() - started
        except Exception as error:
            print(name, backend, repr(error), file=sys.stderr)
        signal.alarm(0)
    return row


MEASURES = {f.__name__: f for f in (steps, discrete, lengths, large)}
OWN_CASES = {
    "lengths": ["normal", "bernoulli", "negative binomial"],
    "large": ["prior", "log likelihood", "predictive"],
}


def in_new_process(measure: str, case: Path, folder: str, contender: str) -> Row:
    cache = f"{folder}/cache of {contender}".replace(" ", "_")
    flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache}".lstrip(",")
    environment = os.environ | {"PYTENSOR_FLAGS": flags, "JAXLINKER_CACHE_DIR": cache}
    command = [sys.executable, __file__, measure, str(case), "--child", contender, folder]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("checkout", type=Path, nargs="?")
    parser.add_argument("models", nargs="*", metavar="MODEL", help="a file's name without .py")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    if options.child:
        contender, folder = options.child
        if contender != "default":
            import jaxlinker.pytensor  # noqa: F401
        if contender == "setup":
            row = stored_posterior(options.checkout, Path(folder))
        else:
            row = MEASURES[options.measure](options.checkout, Path(folder), BACKENDS[contender])
        print(json.dumps(row))
        return
    from pymc_models import show

    cases = [Path(name) for name in OWN_CASES.get(options.measure, ())]
    if not cases and not options.models:
        parser.error("give the path of a checkout, and some of its models")
    models = "models_discrete" if options.measure == "discrete" else "models"
    tables: Tables = {}
    for case in cases or [options.checkout / models / f"{name}.py" for name in options.models]:
        with tempfile.TemporaryDirectory() as folder:
            if options.measure == "steps":
                in_new_process("steps", case, folder, "setup")
            rows = {name: in_new_process(options.measure, case, folder, name) for name in BACKENDS}
        print(case.stem, rows, file=sys.stderr)
        for title in rows["default"]:
            row = {name: found.get(title, np.inf) for name, found in rows.items()}
            tables.setdefault(title, {})[case.stem] = row
    for title, table in tables.items():
        show(title, table, as_speedup=title.endswith(", s"))


if __name__ == "__main__":
    main()
