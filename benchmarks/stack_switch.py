"""nutpie's sampling time with the stack switch of `linker/cfunc`, beside that with locks alone.

    python benchmarks/stack_switch.py

Windows and processors other than x86-64 always use the locks. Compilation is left out. Both ways
give the same draws, so they do the same work.
"""

import time

import numpy as np
import nutpie
import pymc as pm

import jaxlinker.pytensor  # noqa: F401

ROUNDS = 3


def logistic_regression(rows: int) -> pm.Model:
    rng = np.random.default_rng(0)
    design = rng.normal(size=(rows, 5))
    with pm.Model() as model:
        logit = design @ pm.Normal("slopes", shape=5)
        pm.Bernoulli("y", logit_p=logit, observed=rng.logistic(design[:, 0]) > 0)
    return model


def microseconds_for_a_gradient(compiled: object) -> float:
    """Return the wall time of two chains on two cores, over the gradients of one."""
    started = time.perf_counter()
    trace = nutpie.sample(compiled, draws=5000, chains=2, cores=2, seed=0, progress_bar=False)
    seconds = time.perf_counter() - started
    steps = trace.sample_stats["n_steps"].sum() + trace.warmup_sample_stats["n_steps"].sum()
    return 2e6 * seconds / int(steps)


def main() -> None:
    print("| Rows | Stack switch, µs | Locks, µs | Ratio |\n|---|---|---|---|")
    for rows in (100, 1_000, 10_000):
        model = logistic_regression(rows)
        ways = [
            nutpie.compile_pymc_model(model, backend="jaxlinker", switch_stacks=on, audit=False)
            for on in (True, False)
        ]
        times = [[microseconds_for_a_gradient(way) for way in ways] for _ in range(ROUNDS)]
        switching, locking = np.min(times, axis=0)
        print(f"| {rows:,} | {switching:.1f} | {locking:.1f} | {locking / switching:.2f}x |")


if __name__ == "__main__":
    main()
