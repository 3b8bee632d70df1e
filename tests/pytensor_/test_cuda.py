"""The models of the tests and of the benchmarks, with their gradients, lower for CUDA."""

import importlib
from pathlib import Path

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from jaxlinker.pytensor import link
from tests.cuda import as_on_a_gpu, assert_lowers
from tests.pymc_ import fuzz_models, models
from tests.pymc_.engines import test_nutpie
from tests.pytensor_ import test_pymc
from tests.pytensor_.dispatch import test_linalg
from tests.pytensor_.tunings import test_rows, test_tunings

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    workloads = importlib.import_module("pymc_workloads")


def random_model(family):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        family(rng, 300, fuzz_models.predictor(rng, 300, []), [])
    return model


MODELS = {
    "groups": test_pymc.groups,
    "schools": test_nutpie.schools,
    "regression": lambda: models.regression(models.data_set(0)),
    **{f.__name__: lambda f=f: random_model(f) for f in fuzz_models.FAMILIES},
}
COSTS = test_tunings.COSTS | {name: cost for name, (cost, _) in test_rows.CASES.items()}
SQUARE, TALL, WIDE = (np.ones(shape, "float32") for shape in ((12, 12), (12, 9), (9, 12)))
MATRICES = {
    "tall": (test_linalg.factors, TALL),
    "wide": (test_linalg.factors, WIDE),
    "systems": (test_linalg.systems, SQUARE, TALL),
    "spectra": (test_linalg.spectra, SQUARE, SQUARE),
    "functions": (lambda a: [pt.linalg.expm(a), pt.linalg.inv(a), pt.linalg.det(a)], SQUARE),
    "vectors": (lambda a: pt.linalg.svd(a, full_matrices=False), TALL),
}


def cases(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def check(inputs, cost, values):
    with as_on_a_gpu(), jax.enable_x64(True):
        f = link(inputs, cost, fallback=False)
        assert_lowers(jax.value_and_grad(lambda values: f.jax_fn(*values)), values)


@pytest.mark.parametrize("name", cases(MODELS, "regression", "counted"))
def test_a_model(name):
    model = MODELS[name]()
    point = model.initial_point()
    check(model.value_vars, model.logp(), [point[v.name] for v in model.value_vars])


@pytest.mark.parametrize("name", cases(workloads.WORKLOADS, "latent_process"))
def test_a_model_of_the_benchmarks(name):
    flat, log_density, point = workloads.build(name)
    check([flat], log_density, [point])


@pytest.mark.parametrize("name", cases(COSTS, "volatility"))
def test_a_cost_that_is_tuned(name):
    p = pt.tensor("p", shape=test_rows.POINT.shape)
    check([p], COSTS[name](p), [test_rows.POINT])


@pytest.mark.parametrize("name", cases(MATRICES, "wide"))
def test_linear_algebra_in_float32(name):
    build, *values = MATRICES[name]
    inputs, outputs = test_linalg.symbolic(build, values)
    check(inputs, sum(pt.sin(y).sum() for y in outputs if y.dtype.startswith("float")), values)
