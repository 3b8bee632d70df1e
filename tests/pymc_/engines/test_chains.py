"""PyMC's own samplers on several cores: in this process, or in workers that skip the script."""

import itertools
import logging
import multiprocessing
import subprocess
import sys
import textwrap
import threading
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.step_methods.compound import BlockedStep
from pymc.step_methods.state import equal_dataclass_values
from pytensor.compile.ops import wrap_py

import jaxlinker.pytensor  # noqa: F401
from jaxlinker.pymc.engines import chains, workers

pytestmark = pytest.mark.filterwarnings("ignore:.*Python code")
OPTIONS = {"backend": "jaxlinker", "random_seed": 1, "compute_convergence_checks": False}
OPTIONS |= {"chains": 2, "cores": 2, "progressbar": False}


def mixed():
    with pm.Model() as model:
        count, flags = pm.Poisson("count", 3), pm.Bernoulli("flags", 0.5, shape=3)
        kind = pm.Categorical("kind", [0.2, 0.3, 0.5])
        mean = pm.Deterministic("mean", pm.Normal("level") + count + flags.sum() + kind)
        pm.Normal("y", mean, observed=[4.0, 6.0])
    return model


def simulated():
    with pm.Model() as model:
        draw = lambda rng, level, size: rng.normal(level, size=size)  # noqa: E731
        pm.Simulator("y", draw, pm.Normal("level"), observed=np.ones(3))
    return model


def sample(model, **options):
    return pm.sample(model=model, **{"draws": 40, "tune": 120} | OPTIONS | options)


def smc(model, **options):
    return pm.sample_smc(60, model=model, **OPTIONS | options)


def assert_same_draws(found, wanted):
    assert found.posterior.to_dataset().equals(wanted.posterior.to_dataset())


@pytest.fixture
def started(monkeypatch):
    """The names of the processes that have been started."""
    names, start = [], multiprocessing.process.BaseProcess.start
    monkeypatch.setattr(
        multiprocessing.process.BaseProcess, "start", lambda x: names.append(x.name) or start(x)
    )
    return names


@pytest.fixture
def short(monkeypatch):
    """No chain repays a worker, however busy the machine is."""
    monkeypatch.setattr(workers, "START_SECONDS", np.inf)


@pytest.fixture
def long(monkeypatch):
    monkeypatch.setattr(workers, "START_SECONDS", 0)
    monkeypatch.setattr(chains, "TRIAL_SECONDS", 0)


@pytest.mark.parametrize("fit", [sample, pytest.param(smc, marks=pytest.mark.slow)])
def test_short_chains_run_here_and_give_the_draws_of_one_core(fit, short, started):
    assert_same_draws(fit(mixed()), fit(mixed(), cores=1))
    assert not started


@pytest.mark.slow
@pytest.mark.parametrize("build", [mixed, simulated])
@pytest.mark.parametrize("fit", [sample, smc])
def test_long_chains_give_the_same_draws_in_workers(fit, build, long, started, monkeypatch, caplog):
    model, options = build(), {}
    if (fit, build) == (sample, simulated):  # No seed of PyMC's reaches the simulator of a step.
        options["step"] = pm.Metropolis(model=model, compile_kwargs={"mode": "JAXLINKER"})
    found = fit(model, **options)
    assert len(started) == 2 and "run in turn" not in caplog.text
    monkeypatch.setattr(workers, "START_SECONDS", np.inf)
    assert_same_draws(found, fit(model, **options))


def test_workers_are_for_chains_that_repay_their_start():
    start = workers.START_SECONDS
    assert workers.save_time(2 * start, 2, 2) and workers.save_time(start / 2, 4, 4)
    assert not workers.save_time(start / 2, 2, 2) and not workers.save_time(100 * start, 4, 1)


def with_python_code(function):
    with pm.Model() as model:
        level = pm.Normal("level")
        pm.Potential("p", wrap_py([pt.dscalar], [pt.dscalar])(function)(level))
    return model


def test_a_model_that_cannot_be_pickled_runs_here(long, started, caplog):
    lock = threading.Lock()

    def locked(x):
        with lock:
            return np.array(-(x**2))

    with caplog.at_level(logging.WARNING, "jaxlinker"):
        assert sample(with_python_code(locked)).posterior["level"].shape == (2, 40)
    assert not started and "run in turn" in caplog.text


def test_ctrl_c_ends_all_chains_and_leaves_the_step_as_it_was(short, monkeypatch):
    recorded = itertools.count(1)

    def interrupt(stats):
        if next(recorded) == 130:
            raise KeyboardInterrupt

    monkeypatch.setattr(chains, "log_warning_stats", interrupt)
    with mixed() as model:
        step = pm.Metropolis(compile_kwargs={"mode": "JAXLINKER"})
    before = step.sampling_state
    assert sample(model, step=step).posterior["level"].shape == (1, 10)
    assert equal_dataclass_values(step.sampling_state, before)


def test_chains_with_a_callback_advance_together(short, monkeypatch):
    asked = []

    def no_workers(**options):
        asked.append(options["cores"])
        raise OSError

    monkeypatch.setattr(chains, "ParallelSampler", no_workers)
    sample(mixed(), callback=lambda trace, draw: None)
    assert asked == [2]


def test_a_users_step_that_runs_here_is_tuned_for_each_chain():
    class Counting(BlockedStep):
        stats_dtypes_shapes = {}

        def __init__(self, vars):
            self.vars, self.tune, self.count, self.lock = vars, True, 0, threading.Lock()
            self.rng = np.random.default_rng(0)

        def reset_tuning(self):
            self.count = 0

        def step(self, point):
            self.count += self.tune
            return {"level": np.array(float(self.count))}, []

    with pm.Model() as model:
        pm.Normal("level")
        options = {"backend": "jaxlinker", "quiet": True, "discard_tuned_samples": False}
        trace = pm.sample(1, tune=3, step=Counting(model.value_vars), chains=2, cores=2, **options)
    assert trace.warmup_posterior["level"].values.tolist() == [[1, 2, 3]] * 2


def test_a_population_does_not_fork(started):
    with pm.Model() as model:
        pm.Normal("level")
        steps = [pm.DEMetropolis(compile_kwargs={"mode": "JAXLINKER"}) for _ in "12"]
    assert_same_draws(*(sample(model, chains=4, cores=n + 1, step=x) for n, x in enumerate(steps)))
    assert not started


@pytest.mark.slow
def test_pathfinder_starts_workers_only_if_asked(started):
    extras = pytest.importorskip("pymc_extras")
    with pm.Model():
        pm.Normal("y", pm.Normal("level", 0, 100, shape=2), observed=[[3.0, 3.0]] * 25)
        options = {"compile_kwargs": {"mode": "JAXLINKER"}, "progressbar": False}
        fit = partial(extras.fit_pathfinder, num_paths=2, cores=2, random_seed=0, **options)
        trace = fit()
        assert abs(trace.posterior["level"].mean() - 3) < 0.1 and not started
        assert_same_draws(fit(mp_ctx="spawn"), trace)
    assert len(started) == 2


def test_stored_values_are_compiled_once_and_not_by_the_default_mode(monkeypatch):
    traces = []
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        found = sample(mixed(), cores=1, callback=lambda trace, draw: traces.append(trace))
    (function,) = {trace.fn for trace in traces}
    assert type(function.maker.linker).__name__ == "JaxlinkerLinker"
    draws = found.posterior
    wanted = draws["level"] + draws["count"] + draws["flags"].sum("flags_dim_0") + draws["kind"]
    np.testing.assert_allclose(draws["mean"], wanted)


def test_other_backends_keep_their_context():
    choose = pm.sampling.parallel._initialize_multiprocessing_context
    assert not isinstance(choose(None, mode="NUMBA"), workers.Workers)
    assert workers.are_optional(choose("fork", mode="JAXLINKER"))
    own = multiprocessing.get_context("spawn")
    assert choose(own, mode="JAXLINKER") is own


def run_flat(folder, body):
    """Return what a script with no ``__main__`` guard prints."""
    (folder / "library.py").write_text("centre = 0.0\ndef logp(x): return -((x - centre) ** 2)\n")
    head = "import library, numpy as np, pymc as pm, pytensor.tensor as pt, jaxlinker.pytensor\n"
    head += f"from pytensor.compile.ops import wrap_py\noptions = {OPTIONS}\nprint('top')\n"
    (folder / "flat.py").write_text(head + textwrap.dedent(body))
    done = subprocess.run([sys.executable, folder / "flat.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


def test_a_worker_does_not_import_the_script(tmp_path):
    body = """
        from jaxlinker.pymc.engines.workers import Workers
        worker = Workers(True).Process(name="worker", target=print, args=["work"], daemon=True)
        worker.start()
        worker.join()
    """
    assert run_flat(tmp_path, body)[0] == ["top", "work"]


@pytest.mark.slow
def test_the_step_of_a_flat_script_runs_in_workers_on_the_device_asked_for(tmp_path):
    body = """
        import jax, os

        class Noting(pm.Metropolis):
            def stop_tuning(self):
                os.write(1, f"{jax.config.jax_platforms},{os.getpid() != parent} ".encode())

        parent = os.getpid()
        os.environ.pop("JAX_PLATFORMS", None)
        with pm.Model():
            pm.Poisson("count", 3)
            step = Noting(compile_kwargs={"mode": "JAXLINKER"})
            pm.sample(5, tune=5, step=step, device="cpu", **options)
    """
    assert sorted(run_flat(tmp_path, body)[0]) == ["cpu,True", "cpu,True", "top"]


@pytest.mark.slow
@pytest.mark.parametrize("fit", ["pm.sample(200, tune=100,", "pm.sample_smc(200,"])
def test_what_the_script_has_set_in_a_module_is_not_lost(fit, tmp_path):
    body = f"""
        library.centre = 5.0
        with pm.Model():
            logp = wrap_py([pt.dscalar], [pt.dscalar])(lambda x: np.array(library.logp(x)))
            pm.Potential("p", logp(pm.Normal("level", 0, 10)))
            trace = {fit} mp_ctx="spawn", **options)
        print(round(float(trace.posterior["level"].mean())))
    """
    printed, logged = run_flat(tmp_path, body)
    assert printed == ["top", "5"] and "run in turn" in logged
