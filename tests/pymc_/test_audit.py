"""The audit finds faults that are planted, under every sampler, and leaves sound models alone."""

import logging
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import optdb
from pytensor.compile.mode import get_mode
from pytensor.graph import Apply, Op
from pytensor.graph.rewriting.basic import graph_rewriter

import jaxlinker as jl
from jaxlinker.linker.cache import store
from jaxlinker.pymc.audit import Audit
from jaxlinker.pymc.graphs import ModelGraph
from jaxlinker.pytensor import sample_many
from jaxlinker.pytensor.mode import installed
from tests.pymc_.models import QUIET, sample

pytestmark = pytest.mark.filterwarnings("error::jaxlinker.AuditWarning")


class Link(Op):
    """The identity, which `planted` faults replace. Its lowering adds `error`."""

    __props__ = ("error",)

    def __init__(self, error=0.0):
        self.error = error

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0].copy()

    def infer_shape(self, *graph_node_and_shapes):
        return graph_node_and_shapes[-1]

    def pullback(self, inputs, outputs, cotangents):
        return cotangents


@jl.jax_funcify.register(Link)
def lower_link(op, **kwargs):
    return lambda x: x + op.error


@contextmanager
def planted(wrong):
    """Add a tuning that puts ``wrong(x)`` in the place of each ``Link()(x)``."""

    @graph_rewriter
    def tuning(fgraph):
        for node in fgraph.toposort():
            if isinstance(node.op, Link):
                fgraph.replace(node.outputs[0], wrong(node.inputs[0]))

    optdb.register("planted", tuning, "jaxlinker", "jaxlinker_tuning", position=0.15)
    try:
        yield
    finally:
        optdb.remove_tags("planted", "jaxlinker", "jaxlinker_tuning")
        for tag in ("planted", type(tuning).__name__):
            optdb.__db__[tag].discard(tuning)
        del optdb.__db__["planted"], optdb.__position__["planted"]
        optdb._names.remove("planted")


def shifted(x):
    return x + 3


def shifted_near_the_posterior(x):
    return pt.switch(x > 4, x + 3, x)


def level_of_ten(error=0.0):
    with pm.Model() as model:
        seen = pm.Data("seen", np.full(4, 10.0))
        pm.Normal("outcome", Link(error)(pm.Normal("level", 0, 20)), observed=seen)
    return model


def with_nutpie_alone(model, **options):
    compiled = nutpie.compile_pymc_model(model, backend="jaxlinker", **options)
    return nutpie.sample(compiled, draws=200, tune=200, chains=1, seed=0, progress_bar=False)


def with_steps(kind, chains=1, cores=1):
    def fit(model, **options):
        steps = pm.sampling.mcmc.STEP_METHODS
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pm.sampling.mcmc, "STEP_METHODS", type(steps)([kind]))
            patch.setattr(kind, "competence", staticmethod(lambda *args: 3))
            return sample(model, chains=chains, cores=cores, tune=400, **options)

    return fit


def with_smc(model, **options):
    return pm.sample_smc(200, model=model, chains=1, backend="jaxlinker", **QUIET | options)


def with_many(model, **options):
    options = QUIET | {"draws": 200, "tune": 200, "chains": 1, "cores": 2} | options
    return sample_many(model, [{"seen": np.full(4, 10.0)}] * 2, **options)[1]


def with_named(sampler, **usual):
    return lambda model, **options: sample(model, nuts_sampler=sampler, **usual | options)


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


SAMPLERS = [
    pytest.param(with_named("nutpie"), id="nutpie"),
    pytest.param(with_nutpie_alone, id="nutpie.sample"),
    pytest.param(with_many, id="sample_many"),
    pytest.param(with_named("pymc", chains=1), id="pymc"),
    pytest.param(with_steps(pm.Metropolis), id="metropolis"),
    pytest.param(with_smc, id="smc"),
    slow(with_named("numpyro", chains=1), id="numpyro"),
    slow(with_named("blackjax"), id="blackjax"),
    slow(with_steps(pm.Slice), id="slice"),
    slow(with_steps(pm.DEMetropolisZ), id="demetropolisz"),
    slow(with_steps(pm.DEMetropolis, chains=4), id="population"),
]


def mean_of(trace):
    return float(trace.posterior["level"].mean())


@pytest.mark.parametrize("fit", SAMPLERS)
@pytest.mark.parametrize("wrong", [slow(shifted, id="start"), shifted_near_the_posterior])
def test_a_wrong_tuning_is_left_out(fit, wrong):
    with planted(wrong), pytest.warns(jl.AuditWarning, match="(?s)'outcome'.*without its tunings"):
        assert mean_of(fit(level_of_ten())) == pytest.approx(10, abs=0.5)


@pytest.mark.parametrize("fit", SAMPLERS)
@pytest.mark.slow
def test_the_keyword_turns_it_off(fit):
    with planted(shifted):
        assert mean_of(fit(level_of_ten(), audit=False)) == pytest.approx(7, abs=0.5)


def test_the_keyword_of_the_plain_call():
    assert mean_of(sample(level_of_ten(3.0), audit=False)) == pytest.approx(7, abs=0.3)


@pytest.mark.parametrize("fit", [SAMPLERS[0], *(slow(*p.values, id=p.id) for p in SAMPLERS[1:])])
def test_a_wrong_lowering_raises_and_names_the_variable(fit):
    message = "(?s)Python mode gives.*log density of 'outcome', defined at .*test_audit.py"
    with pytest.warns(jl.AuditWarning), pytest.raises(jl.AuditError, match=message) as caught:
        fit(level_of_ten(0.01))
    assert "of 'level'" not in str(caught.value)


def test_a_jax_sampler_is_audited_before_it_runs():
    with planted(shifted), pytest.raises(jl.AuditWarning, match="At the start"):
        sample(level_of_ten(), nuts_sampler="numpyro", draws=10**6)


@pytest.mark.parametrize("sampler", ["nutpie", "pymc"])
def test_a_long_run_ends_early(sampler):
    with planted(shifted_near_the_posterior), pytest.raises(jl.AuditWarning, match="At draw 50"):
        sample(level_of_ten(), nuts_sampler=sampler, chains=1, draws=10**6)


def test_a_start_that_is_wrongly_refused():
    with planted(lambda x: x * np.nan), pytest.warns(jl.AuditWarning, match="At the start"):
        assert mean_of(sample(level_of_ten())) == pytest.approx(10, abs=0.3)


def test_a_gibbs_step():
    with pm.Model() as model:
        hit = pm.Bernoulli("hit", 0.5)
        pm.Normal("outcome", Link()(3.0 * hit.astype("float64")), 0.5, observed=3.0)
    with planted(shifted), pytest.warns(jl.AuditWarning, match="'outcome'"):
        assert sample(model, chains=1).posterior["hit"].mean() > 0.99


def test_a_step_that_is_passed_in_with_no_backend():
    with level_of_ten(3.0):
        step = pm.Metropolis(compile_kwargs={"mode": "JAXLINKER"})
        with pytest.warns(jl.AuditWarning), pytest.raises(jl.AuditError, match="audit=False"):
            sample(step=step, backend=None, chains=1)
        found = sample(step=[step], backend=None, chains=1, audit=False)
    assert mean_of(found) == pytest.approx(7, abs=0.5)


def test_the_other_samplers_need_neither_nutpie_nor_pyarrow():
    script = (
        "import sys; sys.modules.update(nutpie=None, pyarrow=None); import jaxlinker.pymc.calls"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_wrong_stored_value():
    with pm.Model() as model:
        pm.Deterministic("copy", Link()(pm.Normal("level", shape=2)))
        pm.Deterministic("noise", pm.Normal.dist(model["level"]))
    with planted(shifted), pytest.warns(jl.AuditWarning, match="(?s)stored value.*'copy'"):
        posterior = sample(model).posterior
    np.testing.assert_array_equal(posterior["copy"], posterior["level"])


@pytest.mark.slow
def test_nutpies_own_backend_after_install():
    with installed(get_mode("JAXLINKER").provided_optimizer), planted(shifted):
        compiled = nutpie.compile_pymc_model(level_of_ten(), backend="jax")
        with pytest.raises(jl.AuditError, match="'outcome'"):
            nutpie.sample(compiled, draws=100, tune=100, chains=1, progress_bar=False)


def test_a_stale_entry_is_dropped_from_the_disk(empty_cache, monkeypatch):
    def fit(centre):
        with pm.Model():
            pm.Normal("level", centre, 0.1)
            return mean_of(sample())

    with monkeypatch.context() as patch:  # Every model's programs are then filed as the first's.
        patch.setattr(ModelGraph, "digest", "0")
        assert fit(1.0) == pytest.approx(1, abs=0.05)
        store.clear_memory()
        (other := empty_cache / "0" / "notes.txt").parent.mkdir(exist_ok=True)
        other.write_text("not ours")
        with pytest.warns(jl.AuditWarning, match="dropped its caches"):
            assert fit(5.0) == pytest.approx(5, abs=0.05)
        store.clear_memory()
        assert fit(5.0) == pytest.approx(5, abs=0.05)
    assert other.exists()


def cancelling():
    pm.Potential("p", (pm.Normal("x") + 1e12) - 1e12)


def unstable():
    pm.Potential("p", pt.log(1 - pt.sigmoid(pm.Normal("x") + 60)))


def near_one():
    share = 0.5 * (1 + pt.erf(pm.Normal("x") / 10 + np.linspace(5, 6, 50)))
    pm.Potential("p", pt.sqrt(1 - share).sum())


def ill_conditioned():
    grid = np.linspace(0, 1, 40)[:, None]
    covariance = pm.gp.cov.ExpQuad(1, pm.LogNormal("x"))(grid) + 1e-11 * np.eye(40)
    pm.MvNormal("y", 0, covariance, observed=np.cos(9 * grid[:, 0]))


def eigenvectors():
    matrix = pt.as_tensor([[2.0, 1, 0], [1, 3, -1], [0, -1, 5]]) + pm.LogNormal("x")
    pm.Normal("y", pt.linalg.eigh(matrix)[1] @ np.arange(3.0), observed=[1.0, -2.0, 0.5])


def single_precision():
    with pytensor.config.change_flags(floatX="float32"):
        counts = np.random.default_rng(0).poisson(3000, 5000)
        pm.Poisson("y", 3000 * pt.exp(pm.Normal("x") / 100), observed=counts)


def recurrent():
    steps = pytensor.scan(
        lambda y, x: pt.tanh(x * y) + 1,
        outputs_info=pt.zeros(()),
        non_sequences=pm.Normal("x"),
        n_steps=9,
        return_updates=False,
    )
    pm.Normal("y", steps, observed=np.ones(9))


HARD = [cancelling, unstable, near_one, ill_conditioned, eigenvectors, single_precision, recurrent]


@pytest.mark.parametrize("build", HARD)
def test_the_references_own_rounding_is_allowed_for(build):
    with pm.Model() as model:
        build()
    graph = ModelGraph(model, [model.logp()])
    digest = graph.digest
    graph.reference.evaluate(model.initial_point(), {})
    assert ModelGraph(model, graph.outputs).digest == digest  # Or no refit would find its program.
    compiled = model.compile_logp(mode="JAXLINKER")
    audit = Audit(model, get_mode("JAXLINKER"), graph, {})
    for x in np.random.default_rng(0).normal(size=5):
        point = {model.value_vars[0].name: np.array(x, model.value_vars[0].dtype)}
        audit.check(compiled(point), point, "a point")
    if build is not ill_conditioned and build is not eigenvectors:
        with pytest.raises(jl.AuditError):
            audit.check(1.5 * compiled(point) - 1, point, "a point")


class OnlyInJax(Link):
    def perform(self, node, inputs, outputs):
        raise NotImplementedError


def test_a_model_without_a_reference_is_sampled_and_the_log_says_so(caplog):
    with pm.Model(), caplog.at_level(logging.INFO, "jaxlinker"):
        pm.Normal("outcome", OnlyInJax()(pm.Normal("level", 0, 20)), observed=[10.0] * 4)
        assert mean_of(sample()) == pytest.approx(10, abs=0.3)
    assert "cannot be audited" in caplog.text


class OneCallerAtATime(Op):
    itypes = otypes = [pt.dscalar]

    def __init__(self):
        self.callers, self.most = 0, 0

    def perform(self, node, inputs, outputs):
        self.callers += 1
        time.sleep(0.001)
        self.most = max(self.most, self.callers)
        self.callers -= 1
        outputs[0][0] = inputs[0].copy()

    def pullback(self, inputs, outputs, cotangents):
        return cotangents


@pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")
def test_the_audit_does_not_enter_python_code_beside_a_chain():
    with pm.Model():
        pm.Normal("outcome", (op := OneCallerAtATime())(pm.Normal("level")), observed=1.0)
        sample(chains=1)
    assert op.most == 1


@pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")
def test_chains_take_turns_at_an_op_that_holds_a_pytensor_function():
    (op := OneCallerAtATime()).function = pytensor.function([], pt.ones(()), mode="FAST_COMPILE")
    with pm.Model():
        pm.Normal("outcome", op(pm.Normal("level")), observed=1.0)
        sample(draws=30, tune=30)
    assert op.most == 1
