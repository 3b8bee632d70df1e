"""Effective draws a second of a whole pm.sample, with four chains and no other option.

    python benchmarks/effective_draws.py posteriordb CHECKOUT [--half {0,1}] [--only NAME...]
    python benchmarks/effective_draws.py large [--scale 1] [--peers PEER...] [--only NAME...]

posteriordb  the PyMC ports in a checkout of twiecki/posteriordb, beside the same call with nutpie's
             diagonal adaptation named. Both are compiled beforehand, in this process.
large        the models of large_models.py on up to four cores, each run in a new process with empty
             caches. Only "jaxlinker" and "stock-gpu" see a GPU.

Effective draws are the bulk ESS at the first percentile of the free parameters. Gradients include
those of tuning and of the pilot. A model is left out of the means if its peer reaches under 100
effective draws, or if a run takes over --seconds.
"""

import argparse
import gc
import json
import logging
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from arviz_stats.base import array_stats
from large_models import MODELS

OURS = {"backend": "jaxlinker"}
CONTENDERS: dict[str, dict[str, Any]] = {
    "jaxlinker": OURS,
    "jaxlinker-cpu": OURS,
    "diagonal": OURS | {"nuts": {"adaptation": "diag"}},
    "default": {"nuts_sampler": "nutpie"},
    "stock-gpu": {"nuts_sampler": "numpyro", "nuts": {"chain_method": "vectorized"}},
}
QUIET = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 1, "chains": 4}
Row = dict[str, float]


def score(model: pm.Model, contender: str, **options: Any) -> Row:
    started = time.perf_counter()
    options |= CONTENDERS[contender] | QUIET
    trace = pm.sample(model=model, discard_tuned_samples=False, **options)
    seconds = time.perf_counter() - started
    draws = [trace.posterior[v.name].values for v in model.free_RVs]
    columns = np.concatenate([x.reshape(*x.shape[:2], -1) for x in draws], axis=2)
    sizes = array_stats.ess(columns, chain_axis=0, draw_axis=1)
    steps = [group["n_steps"].sum() for name, group in trace.children.items() if "stats" in name]
    return {
        "seconds": seconds,
        "effective draws": float(np.nanpercentile(sizes, 1)),
        "gradients": int(sum(steps)) + trace.sample_stats.attrs.get("jaxlinker_pilot_gradients", 0),
        "divergences": int(trace.sample_stats["diverging"].sum()),
    }


def ports(checkout: Path) -> dict[str, tuple[Path, Path]]:
    """Return each model's code and data: those of a reference posterior, if it has one."""
    base, found = checkout / "posterior_database", {}
    for path in sorted((base / "posteriors").glob("*.json")):
        entry = json.loads(path.read_text())
        name = entry["model_name"]
        code, data = (
            base / f"models/pymc/{name}.py",
            base / f"data/data/{entry['data_name']}.json.zip",
        )
        if code.exists() and (entry["reference_posterior_name"] or name not in found):
            found[name] = code, data
    return dict(sorted(found.items()))


def build(code: Path, data: Path) -> pm.Model:
    with zipfile.ZipFile(data) as archive:
        values = json.loads(archive.read(data.stem))
    names = {"pm": pm, "np": np, "pt": pytensor.tensor, "pytensor": pytensor}
    arrays = {key: np.array(x) if isinstance(x, list) else x for key, x in values.items()}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        return runpy.run_path(str(code), names)["make_model"](arrays)


class OutOfTime(BaseException):
    """nutpie would take a `TimeoutError` for its own."""


def posteriordb(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Row]]]:
    import jaxlinker.pytensor  # noqa: F401

    def stop(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, stop)
    for name, files in list(ports(options.checkout).items())[options.half :: 2]:
        if options.only and name not in options.only:
            continue
        try:
            signal.alarm(options.seconds)
            model = build(*files)
            rows = {}
            for contender in ("diagonal", "jaxlinker"):
                score(model, contender, draws=20, tune=60)  # Long enough to reach every audit.
            for contender in ("diagonal", "jaxlinker"):
                gc.collect()  # Or a full pass, which outlasts a small fit, falls into one of them.
                signal.alarm(options.seconds)
                rows[contender] = score(model, contender)
            signal.alarm(0)
            yield name, rows
        except (Exception, OutOfTime) as error:  # Some ports are broken, or lack their data.
            signal.alarm(0)
            print(f"{name}: {type(error).__name__}", file=sys.stderr)


def large(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Row]]]:
    for name in options.only or MODELS:
        rows = {}
        for contender in (*options.peers, "jaxlinker"):
            with tempfile.TemporaryDirectory() as cache:
                flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache}"
                settings = {"PYTENSOR_FLAGS": flags.lstrip(","), "JAXLINKER_CACHE_DIR": cache}
                if contender not in ("jaxlinker", "stock-gpu"):
                    settings["JAX_PLATFORMS"] = "cpu"
                command = [sys.executable, __file__, "large", "--only", name, "--child", contender]
                command += ["--scale", str(options.scale)]
                try:
                    output = subprocess.check_output(
                        command, env=os.environ | settings, timeout=options.seconds
                    )
                    rows[contender] = json.loads(output.splitlines()[-1])
                except subprocess.TimeoutExpired:
                    print(f"{name}: {contender} takes over {options.seconds} s", file=sys.stderr)
        yield name, rows


def in_child(options: argparse.Namespace) -> None:
    if "backend" in CONTENDERS[options.child]:
        import jaxlinker.pytensor  # noqa: F401
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        model = MODELS[options.only[0]](options.scale)
    print(json.dumps(score(model, options.child, cores=min(4, os.cpu_count() or 1))))


def summarise(title: str, table: dict[str, Row]) -> None:
    for peer in dict.fromkeys(
        name for row in table.values() for name in row if name != "jaxlinker"
    ):
        leads = np.array([row[peer] / row["jaxlinker"] for row in table.values() if peer in row])
        mean = np.exp(np.log(leads).mean())
        print(
            f"{title}: {peer} over jaxlinker {mean:.2f}, least {leads.min():.2f}, of {len(leads)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", choices=["posteriordb", "large"])
    parser.add_argument("checkout", type=Path, nargs="?")
    parser.add_argument("--half", type=int, choices=[0, 1], default=0)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows")
    parser.add_argument("--peers", nargs="*", choices=CONTENDERS, default=["default"])
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--seconds", type=int, default=600, help="for one run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the tables here")
    parser.add_argument("--child", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    if options.child:
        return in_child(options)
    if options.models == "posteriordb" and options.checkout is None:
        parser.error("give the path of a checkout")

    times: dict[str, Row] = {}
    gradients: dict[str, Row] = {}
    tables = {"for each effective draw, ms": times, "gradients for each effective draw": gradients}
    for name, rows in {"posteriordb": posteriordb, "large": large}[options.models](options):
        for contender, row in rows.items():
            figures = "  ".join(f"{title} {value:.6g}" for title, value in row.items())
            print(f"{name:42} {contender:14} {figures}", flush=True)
        rows = {c: r for c, r in rows.items() if c == "jaxlinker" or r["effective draws"] >= 100}
        if "jaxlinker" in rows and len(rows) > 1:
            times[name] = {c: 1e3 * r["seconds"] / r["effective draws"] for c, r in rows.items()}
            gradients[name] = {c: r["gradients"] / r["effective draws"] for c, r in rows.items()}
        if options.json:
            options.json.write_text(json.dumps({"tables": tables}, indent=1) + "\n")
    for title, table in tables.items():
        summarise(title, table)


if __name__ == "__main__":
    main()
