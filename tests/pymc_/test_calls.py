"""Every spelling of the backend reaches jaxlinker, with the user's options."""

import os
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from pytensor.compile import optdb
from pytensor.compile.mode import JAX, get_mode
from pytensor.graph.rewriting.basic import graph_rewriter

import jaxlinker.pytensor  # noqa: F401
from tests.pymc_.models import (
    QUIET,
    assert_posterior,
    data_set,
    regression,
    sample,
)

DATA = data_set(0)


@pytest.fixture
def tuned():
    """A list that gets an entry whenever our tunings run."""
    ran = []
    probe = graph_rewriter(lambda fgraph: ran.append(fgraph))
    optdb.register("probe", probe, "jaxlinker", "jaxlinker_tuning", position=99.99)
    stock = JAX.linker
    yield ran
    optdb.remove_tags("probe", "jaxlinker", "jaxlinker_tuning")
    assert JAX.linker is stock
    for tag in ("probe", type(probe).__name__):
        optdb.__db__[tag].discard(probe)
    del optdb.__db__["probe"], optdb.__position__["probe"]
    optdb._names.remove("probe")


@pytest.mark.filterwarnings("ignore:`backend` should be passed")
@pytest.mark.parametrize("sampler", ["nutpie", "numpyro"])
@pytest.mark.parametrize(
    "options",
    [{"nuts": {"backend": "jaxlinker"}}, {"compile_kwargs": {"backend": "jaxlinker"}}, {}],
    ids=["nuts", "compile_kwargs", "config"],
)
@pytest.mark.halved
def test_spellings(tuned, sampler, options):
    with pytensor.config.change_flags(mode="FAST_COMPILE" if options else "JAXLINKER"):
        trace = sample(regression(DATA), backend=None, nuts_sampler=sampler, chains=1, **options)
    assert tuned and trace.posterior.attrs["inference_library"] == sampler
    assert_posterior(trace, DATA)


@pytest.mark.parametrize("sampler", ["nutpie", "numpyro"])
def test_excluding(tuned, sampler):
    options = {"mode": get_mode("JAXLINKER").excluding("jaxlinker_tuning")}
    with (
        regression(DATA | {"group": DATA["group"] + 1}),
        pytest.raises(IndexError, match="in node"),
    ):
        sample(backend=None, nuts_sampler=sampler, compile_kwargs=options)
    assert not tuned


@pytest.mark.parametrize("sampler", ["numpyro", "blackjax"])
@pytest.mark.slow
def test_float32(sampler):
    with pytensor.config.change_flags(floatX="float32"), pm.Model():
        pm.Normal("y", pm.Normal("mu"), 1, observed=[1.0, 2.0, 3.0])
        draws = sample(nuts_sampler=sampler, chains=1).posterior["mu"]
    assert draws.dtype == "float32" and draws.mean() == pytest.approx(1.5, abs=0.15)


def test_draws_keep_their_digits_for_a_user_who_has_64_bits_off():
    import pymc.sampling.jax  # noqa: F401  It turns them on.

    jax.config.update("jax_enable_x64", False)
    with pm.Model():
        pm.Deterministic("time", 1e9 + 10 + pm.Normal("delay"))
        posterior = sample(nuts_sampler="numpyro", chains=1).posterior
    assert float(posterior["time"].mean()) == pytest.approx(1e9 + 10, abs=0.5)
    assert posterior.attrs["inference_library"] == "numpyro"


def simulate(rng, mu, size=None):
    return rng.normal(mu, 1, size=size)


@pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")
def test_smc_with_a_simulator():
    with pm.Model():
        pm.Simulator(
            "y", simulate, pm.Normal("mu"), sum_stat="mean", epsilon=0.3, observed=[1.0] * 20
        )
        draws = pm.sample_smc(150, chains=2, cores=1, backend="jaxlinker", **QUIET).posterior["mu"]
    assert draws.mean() == pytest.approx(0.88, abs=0.15)
    assert not np.array_equal(*draws.values)


def test_pymc_extras():
    pmx = pytest.importorskip("pymc_extras")
    with pytensor.config.change_flags(mode="JAXLINKER"), regression(DATA):
        mode = pmx.find_MAP(progressbar=False).posterior["slope"]
        paths = pmx.fit_pathfinder(num_paths=2, parallel=False, progressbar=False, random_seed=0)
    assert_posterior(paths, DATA, worth=200)
    assert float(mode.squeeze()) == pytest.approx(float(paths.posterior["slope"].mean()), abs=0.02)


def test_the_default_mode_on_two_cores_with_pymc_imported_later(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import jaxlinker.pytensor
import pandas as pd
import pymc as pm, pytensor

if __name__ == "__main__":
    pytensor.config.mode = "JAXLINKER"
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), 1, observed=[1.0, 2.0, 3.0])
        trace = pm.sample(200, tune=100, cores=2, nuts_sampler="pymc", random_seed=0, quiet=True)
    assert abs(trace.posterior["mu"].mean() - 1.5) < 0.15
""")
    subprocess.run([sys.executable, script], check=True, timeout=300)


def test_names_imported_earlier_and_a_sampler_left_running():
    script = """
from nutpie import compile_pymc_model, sample
from pymc.sampling.jax import sample_numpyro_nuts
import pymc as pm, pytensor, pytest
import jaxlinker.pytensor
pytensor.config.mode = "JAXLINKER"
with pm.Model() as model:
    pm.Potential("p", pm.math.constant([0, 0.1])[abs(2 * pm.Normal("k")).astype("int64")])
    with pytest.raises(IndexError):
        sample_numpyro_nuts(100, tune=50, chains=1, progressbar=False, random_seed=0)
    with pytest.raises(IndexError):
        sample(compile_pymc_model(model, backend="jax"), progress_bar=False, seed=0)
with pm.Model() as model:
    pm.Normal("x")
compiled = compile_pymc_model(model, backend="jaxlinker")
running = sample(compiled, draws=10**6, chains=1, blocking=False, progress_bar=False)
running.pause()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_bambi(tuned):
    bambi = pytest.importorskip("bambi")
    model = bambi.Model("y ~ x", pd.DataFrame(DATA))
    for named in ({}, {"inference_method": "pymc"}):
        trace = model.fit(100, 100, chains=1, backend="jaxlinker", **named, **QUIET)
        assert trace.posterior.attrs["inference_library"] == named.get("inference_method", "nutpie")
        assert tuned and trace.posterior["x"].mean() == pytest.approx(2, abs=0.2)


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
@pytest.mark.parametrize("named", [True, False])
def test_jaxs_gradient_in_pymc_extras(tuned, named):
    extras = pytest.importorskip("pymc_extras")
    options = {"compile_kwargs": {"mode": "JAXLINKER"}} if named else {}
    with pytensor.config.change_flags(mode="FAST_COMPILE" if named else "JAXLINKER"), pm.Model():
        level = pm.Normal("level", shape=3)
        # The stock backend cannot select by a mask that depends on a parameter.
        pm.Normal("y", level[level > -9].sum(), observed=4.0)
        found = extras.find_MAP("trust-ncg", gradient_backend="jax", progressbar=False, **options)
    np.testing.assert_allclose(found.posterior["level"].squeeze(), 1, 1e-4)


def test_the_options_of_compile_pymc_model():
    import nutpie

    with pm.Model() as model:
        pm.Deterministic("double", 2 * pm.HalfNormal("scale"))
        pm.Deterministic("half", model["scale"] / 2)
    names = iter(["double", "scale"])
    with pytest.warns(UserWarning, match="ignores.*fastmath"):
        made = nutpie.compile_pymc_model(model, backend="jaxlinker", var_names=names, fastmath=True)
    assert set(made.shapes) == {"scale_log__", "scale", "double"}


@pytest.mark.parametrize("first", ["numpyro", pytest.param("nutpie", marks=pytest.mark.slow)])
def test_several_chains_for_a_user_who_has_asked_for_no_devices(first):
    script = f"""
import warnings, pymc as pm, jaxlinker.pytensor
warnings.filterwarnings("error", ".*not enough devices.*")
with pm.Model():
    pm.Normal("x")
    for sampler in ({first!r}, "blackjax"):
        options = {{"nuts_sampler": sampler, "backend": "jaxlinker", "quiet": True}}
        trace = pm.sample(20, tune=20, chains=3, **options)
        assert len(set(trace.posterior["x"].values[:, -1])) == 3
"""
    plain = {k: x for k, x in os.environ.items() if k not in ("JAX_NUM_CPU_DEVICES", "XLA_FLAGS")}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300, env=plain)
