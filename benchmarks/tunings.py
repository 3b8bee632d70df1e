"""Measure what each tuning of PyTensor graphs gains, by turning it off alone.

    taskset -c 0 python benchmarks/tunings.py [FILE...] [--own] [--gradient pytensor]

A FILE defines `build_model`, which returns a PyMC model and its initial point, as the files of
ricardoV94/pymc-model-catalogue do. Or it defines `MODELS`, a dict of functions that take a scale
for their data, here 1, and return a model. --own adds the models of pymc_models.py.

One pass of the rewrites finds the tunings that change a model's graph, and only those are timed.
The log density and its gradient run in a jitted loop, with the data frozen. Rounds with and
without a tuning alternate, and each side is scored by its least processor time. The gain is the
time without the tuning over the time with it. `taskset` gives XLA one core, as a chain has.
"""

import argparse
import logging
import os
import runpy
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.model.transform.optimization import freeze_dims_and_data
from pymc_wider import WIDER
from pymc_workloads import WORKLOADS, build
from pytensor.compile import optdb
from pytensor.compile.mode import get_mode
from pytensor.graph import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.tensor import TensorVariable

import jaxlinker.pytensor

# The vector of all parameters, the log density as a function of it, and a point.
Density = tuple[TensorVariable, TensorVariable, np.ndarray]
# Evaluates the log density and its gradient so many times, and returns the last of each.
Loop = Callable[[int], tuple[jax.Array, jax.Array]]

SECONDS_PER_ROUND = 0.01
CLEAR_GAIN = 1.15


def flattened(model: pm.Model, start: dict[str, np.ndarray]) -> Density:
    model = freeze_dims_and_data(model)
    [logp], flat = pm.pytensorf.join_nonshared_inputs(start, [model.logp()], model.value_vars)
    point = np.concatenate([np.ravel(start[v.name]) for v in model.value_vars])
    return flat, logp, point + 0.02 * np.random.default_rng(0).normal(size=point.shape)


def at_full_scale(make: Callable[[float], pm.Model]) -> Density:
    model = make(1)
    return flattened(model, model.initial_point(random_seed=0))


def densities(files: list[Path], own: bool) -> Iterator[tuple[str, Callable[[], Density]]]:
    """Yield each model's name, and a function that builds its log density."""
    if own:
        for name in WORKLOADS | WIDER:
            yield name, partial(build, name)
    for path in files:
        names = runpy.run_path(str(path))
        if "build_model" in names:
            yield path.stem, lambda names=names: flattened(*names["build_model"]())
        for name, make in names.get("MODELS", {}).items():
            yield f"{path.stem}.{name}", partial(at_full_scale, make)


def record_changes(changed: set[str]) -> list[str]:
    """Make each tuning add its name to `changed` when it changes a graph. Return all the names."""

    def recording(name: str, apply: Callable[[FunctionGraph], None], fgraph: FunctionGraph) -> None:
        before = set(fgraph.apply_nodes)
        apply(fgraph)
        if fgraph.apply_nodes != before:
            changed.add(name)

    names = []
    for rewriter in optdb.__db__["jaxlinker_tuning"]:
        names.append(rewriter.name.removeprefix("jaxlinker_"))
        rewriter.apply = partial(recording, names[-1], rewriter.apply)
    return names


def rewritten(density: Density, gradient: str, *excluded: str) -> FunctionGraph:
    flat, logp, _ = density
    outputs = [logp]
    if gradient == "pytensor":
        logp = pm.pytensorf.rewrite_pregrad(logp)
        outputs = [logp, pt.grad(logp, flat)]
    fgraph = FunctionGraph([flat], outputs, clone=True)
    mode = get_mode("JAXLINKER").excluding(*(f"jaxlinker_{name}" for name in excluded))
    mode.optimizer.rewrite(fgraph)
    return fgraph


def jitted_loop(fgraph: FunctionGraph, point: np.ndarray) -> Loop:
    function = jax_funcify(fgraph)
    has_gradient = len(fgraph.outputs) == 2
    value_and_grad = function if has_gradient else jax.value_and_grad(lambda x: function(x)[0])

    def step(_: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        value, grad = value_and_grad(carry[0])
        return carry[0] + 1e-300 * grad, value, grad

    loop = jax.jit(lambda x, count: jax.lax.fori_loop(0, count, step, (x, x.sum(), x))[1:])
    return lambda count: jax.block_until_ready(loop(point, count))


def processor_seconds(loop: Loop, count: int) -> float:
    started = time.process_time()
    loop(count)
    return time.process_time() - started


def race(tuned: Loop, untuned: Loop, rounds: int) -> tuple[float, float]:
    """Return the least microseconds for one gradient of each loop. The two must agree."""
    for got, wanted in zip(tuned(1), untuned(1), strict=True):
        scale = np.abs(wanted).max()
        np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-7 * scale, equal_nan=False)
    count = 1
    while processor_seconds(untuned, count) < SECONDS_PER_ROUND:
        count *= 2
    times = [[processor_seconds(loop, count) for loop in (tuned, untuned)] for _ in range(rounds)]
    with_it, without_it = 1e6 * np.min(times, axis=0) / count
    return with_it, without_it


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--own", action="store_true", help="add the models of pymc_models.py")
    parser.add_argument("--only", nargs="+", metavar="MODEL", help="skip the other models")
    parser.add_argument("--tunings", nargs="+", metavar="NAME", help="time only these")
    parser.add_argument("--gradient", choices=["jax", "pytensor"], default="jax")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--enough",
        type=int,
        metavar="N",
        help=f"stop timing a tuning once N models have gained {CLEAR_GAIN}x",
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    os.environ["JAXLINKER_CACHE_DIR"] = ""  # A graph from the disk cache skips the rewrites.
    jaxlinker.pytensor.install()

    changed: set[str] = set()
    known = record_changes(changed)
    if unknown := set(options.tunings or ()) - set(known):
        parser.error(f"there is no tuning {', '.join(sorted(unknown))}")
    tunings = options.tunings or known
    gains: dict[str, dict[str, float]] = defaultdict(dict)
    applied = dict.fromkeys(tunings, 0)

    def needs_timing(tuning: str) -> bool:
        clear = sum(gain >= CLEAR_GAIN for gain in gains[tuning].values())
        return options.enough is None or clear < options.enough

    def measure(model: str, density: Density) -> None:
        changed.clear()
        fgraph = rewritten(density, options.gradient)
        applying = [tuning for tuning in tunings if tuning in changed]
        print(f"{model}: {' '.join(applying)}", flush=True)
        for tuning in applying:
            applied[tuning] += 1
        to_time = list(filter(needs_timing, applying))
        if not to_time:
            return
        tuned = jitted_loop(fgraph, density[2])
        for tuning in to_time:
            untuned = jitted_loop(rewritten(density, options.gradient, tuning), density[2])
            with_it, without_it = race(tuned, untuned, options.rounds)
            gain = gains[tuning][model] = without_it / with_it
            print(f"    {tuning} {gain:.2f}x: {with_it:.2f} us for {without_it:.2f}", flush=True)

    for model, make in densities(options.files, options.own):
        if options.only and model not in options.only:
            continue
        try:
            with pytensor.config.change_flags(mode="FAST_COMPILE"):
                density = make()
            measure(model, density)
        except Exception as error:  # One model, say with no gradient, must not end a long run.
            print(f"{model} FAILS: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
        jax.clear_caches()

    print("\n| Tuning | Models changed | Timed | Best gains | Worst |\n|---|---|---|---|---|")
    for tuning in tunings:
        ranked = sorted(gains[tuning].items(), key=lambda item: -item[1])
        cells = [f"{model} {gain:.2f}x" for model, gain in ranked]
        best, worst = ", ".join(cells[:3]), "".join(cells[-1:])
        print(f"| {tuning} | {applied[tuning]} | {len(ranked)} | {best} | {worst} |")


if __name__ == "__main__":
    main()
