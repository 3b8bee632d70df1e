"""Chains that share a call, threads for a large gradient, and the choice of the device.

A CPU device stands in for the GPU, which runs the same code.
"""

import logging
import os
import signal
import threading
from contextlib import closing

import jax
import jax.extend
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from jax.interpreters import mlir

import jaxlinker.pytensor
from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.pymc import cost, devices
from jaxlinker.pymc.calls import posterior_of
from jaxlinker.pymc.devices import Devices
from jaxlinker.pymc.engines.nutpie import mapped
from jaxlinker.pymc.engines.nutpie.plan import Plan
from jaxlinker.pymc.functions import tracing
from jaxlinker.pytensor import get_mode
from tests.cuda import as_on_a_gpu, assert_lowers
from tests.pymc_ import fuzz_models
from tests.pymc_.models import QUIET, assert_posterior, data_set, regression, sample

DATA = data_set(0)


@pytest.fixture
def cuda(monkeypatch):
    """JAX reports a GPU, so that whatever is not sent to the CPU takes the GPU's forms."""
    cpu = jax.devices()[0]
    monkeypatch.setattr(devices, "_local", lambda platform: [cpu])
    with as_on_a_gpu():
        yield


def where(trace):
    return trace.sample_stats.attrs["jaxlinker_device"]


def design(rows, columns):
    x = np.random.default_rng(0).normal(size=(rows, columns))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("w", shape=columns), observed=x[:, 0] > 0)
    return model


def pairs(rows):
    a, b = np.random.default_rng(0).integers(3000, size=(2, rows))
    with pm.Model() as model:
        skill = pm.Normal("skill", shape=3000)
        pm.Bernoulli("won", logit_p=skill[a] - skill[b], observed=a < b)
    return model


def recurrence(steps):
    with pm.Model() as model:
        path = pytensor.scan(
            lambda x, rate: pt.tanh(rate * x) + 0.1,
            outputs_info=[pt.ones(())],
            non_sequences=[pm.Normal("rate")],
            n_steps=steps,
            return_updates=False,
        )
        pm.Normal("y", path, observed=np.zeros(steps))
    return model


@pytest.mark.parametrize(
    ("build", "on_four_cores", "on_sixteen", "takes_gpu"),
    [
        (lambda: regression(DATA), Plan(4), Plan(4), False),
        (lambda: regression(data_set(0, rows=300_000)), Plan(4), Plan(4), False),  # By statistics.
        (lambda: pairs(300_000), Plan(4), Plan(4, 4), True),
        (lambda: design(50_000, 60), Plan(4, 4, 4), Plan(4, 16, 4), True),
        (lambda: recurrence(20_000), Plan(4), Plan(4), False),
    ],
)
def test_the_plan_follows_the_work(build, on_four_cores, on_sixteen, takes_gpu):
    found = posterior_of(build(), get_mode()).logp_and_grad.pure(False).cost
    assert [Plan.of(found, Devices(), 4, 4, n) for n in (4, 16)] == [on_four_cores, on_sixteen]
    assert (Plan.of(found, Devices(gpu="card"), 4, 4, 4).gpu == "card") == takes_gpu


@pytest.mark.parametrize("seed", range(4))
def test_every_plan_gives_the_same_gradient(seed):
    rng = np.random.default_rng(seed)
    with pm.Model() as model:
        fuzz_models.FAMILIES[seed](rng, 600, fuzz_models.predictor(rng, 600, []), [])
    compiled, results = nutpie.compile_pymc_model(model, backend="jaxlinker"), []
    for plan in (Plan(1), Plan(1, 2), Plan(1, 2, 3), Plan(1, sharing=3, gpu=jax.devices()[0])):
        with closing(compiled.open(plan)) as run:
            results.append(np.hstack(run.logp.logp(compiled.posterior.start)))
    np.testing.assert_allclose(results[1:], [results[0]] * 3, rtol=1e-6)


@pytest.fixture
def large_design(monkeypatch):
    monkeypatch.setattr(cost, "_LARGE_SECONDS", 0)
    monkeypatch.setattr(cost.Cost, "is_mostly_reading", True)


def guarded_loop(a):
    def count():  # It would never end for a negative step.
        return jax.lax.while_loop(lambda n: n * jax.lax.stop_gradient(a) < 1, lambda n: n + 1, 0)

    return a + 0 * jax.lax.cond(a > 0.1, count, lambda: 0)


def unmappable(a):
    return a + 0 * _no_batching_rule.bind(jax.lax.stop_gradient(a))


_no_batching_rule = jax.extend.core.Primitive("no_batching_rule")
_no_batching_rule.def_abstract_eval(lambda a: a)
mlir.register_lowering(_no_batching_rule, lambda context, a: [a])


@pytest.mark.parametrize("function", [guarded_loop, unmappable])
def test_what_cannot_be_mapped_runs_for_each_chain(large_design, function):
    with pm.Model():
        pm.Normal("y", pytensor.wrap_jax(function)(pm.Normal("a")), observed=0.0)
        trace = sample(draws=1000, audit=False)
    assert where(trace) == "on the CPU, in a call for each chain"
    assert trace.posterior["a"].var() == pytest.approx(0.5, rel=0.25)


def test_a_finished_fit_holds_no_data_on_the_device():
    with collector_paused():
        before = sum(x.nbytes for x in jax.live_arrays())
        sample(design(5000, 20), draws=5, tune=5, device=Devices(None, jax.devices()[0], True))
        assert sum(x.nbytes for x in jax.live_arrays()) - before < 5000 * 20 * 8


def test_a_jax_without_a_cpu(cuda, monkeypatch):
    def only_a_gpu(platform):
        if platform == "cpu":
            raise ValueError("JAX has no device of the kind 'cpu'")
        return jax.devices()

    monkeypatch.setattr(devices, "_local", only_a_gpu)
    trace = sample(regression(DATA))
    assert "GPU" in where(trace)
    assert_posterior(trace, DATA)


def test_chains_share_calls_and_the_seed_fixes_their_draws(large_design, monkeypatch):
    turns, evaluate = [], mapped.Program.evaluate
    monkeypatch.setattr(mapped.Program, "evaluate", lambda *a: turns.append(1) or evaluate(*a))
    first = sample(regression(DATA), chains=5, discard_tuned_samples=False)
    assert where(first) == "on the CPU, in one call for all chains on 2 threads"
    assert_posterior(first, DATA)
    steps = sum(first[name]["n_steps"].sum() for name in ("sample_stats", "warmup_sample_stats"))
    assert len(turns) < 0.6 * steps
    assert sample(regression(DATA), chains=5).posterior["level"].equals(first.posterior["level"])


def test_a_small_model_is_sampled_as_if_there_were_no_gpu(request, caplog):
    without = sample(regression(DATA))
    request.getfixturevalue("cuda")
    with caplog.at_level(logging.INFO, "pymc"):
        trace = sample(regression(DATA))
    assert "jaxlinker runs on the CPU, in a call for each chain" in caplog.text
    assert trace.posterior["level"].equals(without.posterior["level"])


def test_the_option_overrules_the_choice(cuda, monkeypatch):
    forced = sample(regression(DATA), device="gpu")
    assert where(forced) == "on the GPU (cpu), in one call for all chains"
    assert_posterior(forced, DATA)
    monkeypatch.setattr(cost.Cost, "gpu_seconds", lambda self, evaluations: 0)
    short = {"draws": 5, "tune": 5}
    assert "GPU" in where(sample(regression(DATA), **short))
    assert "CPU" in where(sample(regression(DATA), device="cpu", **short))
    with jax.default_device(jax.devices()[0]):
        assert "CPU" in where(sample(regression(DATA), **short))
    compiled = nutpie.compile_pymc_model(regression(DATA), backend="jaxlinker", device="cpu")
    assert "CPU" in where(nutpie.sample(compiled, progress_bar=False, **short))


def test_a_gpu_that_fails_is_left_unless_it_was_asked_for(cuda, monkeypatch):
    def fail(*args):
        raise MemoryError("the card is full")

    monkeypatch.setattr(cost.Cost, "gpu_seconds", lambda self, evaluations: 0)
    monkeypatch.setattr(mapped.Program, "evaluate", fail)
    with pytest.warns(Warning, match="runs on the CPU.*the card is full"):
        assert_posterior(sample(regression(DATA)), DATA)
    with pytest.raises(MemoryError, match="the card is full"):
        sample(regression(DATA), device="gpu")


@pytest.mark.parametrize(("device", "error"), [("abacus", ValueError), (0, TypeError)])
def test_an_unknown_device(device, error):
    with pytest.raises(error, match=f"device.*{device}"):
        sample(regression(DATA), device=device)


def test_an_interrupt_keeps_the_draws(cuda, monkeypatch):
    sent = threading.Event()

    def interrupt(manager, chains):
        if min(chain.finished_draws for chain in chains) > 600 and not sent.is_set():
            sent.set()
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(pm.sampling.mcmc.NutpieProgressBarManager, "update", interrupt)
    trace = sample(regression(DATA), draws=5_000_000, chains=3, device="gpu")
    assert_posterior(trace.isel(draw=slice(390)), DATA)


def test_the_fits_of_a_batch_share_one_call(cuda, monkeypatch):
    programs, make = [], mapped.Program
    monkeypatch.setattr(mapped, "Program", lambda *args: programs.append(args[3]) or make(*args))
    sets = [data_set(seed) for seed in range(10)]
    options = {"draws": 300, "tune": 100, "chains": 2, "cores": 2, "device": "gpu"}
    traces = jaxlinker.pytensor.sample_many(regression(DATA), sets, **QUIET, **options)
    assert programs == [8]
    for trace, data in zip(traces, sets):
        assert_posterior(trace, data)


@pytest.mark.parametrize("build", [lambda: design(5000, 20), lambda: regression(DATA)])
def test_the_shared_call_lowers_for_cuda_and_takes_its_data_as_arguments(build):
    with as_on_a_gpu():
        posterior = posterior_of(build(), get_mode())
        pure = posterior.logp_and_grad.pure(False)
        with tracing():
            function, constants = mapped.mapped(pure, posterior.start, 2, on_cpu=False)
            stacks = [np.stack([x, x]) for x in pure.arguments]
            inputs = np.tile(posterior.start, (8, 1)), constants, stacks
            assert_lowers(function, *inputs)
            assert len(jax.jit(function).lower(*inputs).as_text()) < 100_000
