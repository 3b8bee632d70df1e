"""Explain, export, sharding and the guarantees, through PyTensor and PyMC."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pytensor.typed_list import TypedListType

import jaxlinker as jl
from jaxlinker.linker.compile import process
from jaxlinker.pytensor import explain, link
from tests.linker.meshes import share, spread

x, n = pt.dvector("x"), pt.lscalar("n")
X = np.arange(4.0)


def function(*args, **options):
    return pytensor.function(*args, mode="JAXLINKER", **options)


def regression():
    with pm.Model() as model:
        groups = pm.Data("groups", np.array([0, 1, 1, 0]))
        means = pm.Normal("means", shape=2)
        pm.Normal("y", means[groups], pm.HalfNormal("sigma"), observed=pm.Data("seen", X))
    return model


def test_explain_a_function():
    calls = pytensor.shared(0, "calls")
    f = function([x, n], pt.eye(n) * x[calls], updates={calls: calls + 1})
    f(X, 1), f(X, 2)
    text = str(explain(f, X, n=2))
    for part in ("value 2, for", "IndexError", "'n' went from 1 to 2", "test_inspection.py:"):
        assert part in text
    assert calls.get_value() == 2
    with pytest.raises(TypeError, match=r"expected the arguments \(x, n\)"):
        explain(f, X)
    with pytest.raises(TypeError, match="JAXLINKER"):
        explain(pytensor.function([x], x, mode="FAST_COMPILE"), X)


def test_explain_a_model():
    model = regression()
    logp = model.compile_logp(mode="JAXLINKER")
    for text in map(str, (explain(model), explain(logp, model.initial_point()))):
        assert all(part in text for part in ("sigma_log__", "groups", "IndexError", "flops"))
        assert "raises" not in text and "not reached" not in text


def test_debug_nans():
    f = function([x], pt.exp(x) + pt.log(x - 1).sum())
    with jl.debug_nans(), pytest.raises(FloatingPointError, match="(?si)node log.*inspection.py"):
        f(X + 0.5)


def test_an_exported_model_runs_without_pytensor(tmp_path):
    model = regression()
    point = np.array([0.5, -1.0]), np.array(0.3)
    f = link(model.value_vars, [model.logp(), model.dlogp()])
    f.export(tmp_path / "model", *point)
    code = """if True:
        import sys
        sys.modules.update(pytensor=None, pymc=None, torch=None)
        import jaxlinker as jl
        f = jl.load(sys.argv[1])
        logp, gradient = f([0.5, -1.0], sigma_log__=0.3)
        print(float(logp), *gradient.tolist())
    """
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"])
    np.testing.assert_allclose(list(map(float, output.split())), np.hstack(f(*point)))


def test_export_with_draws_a_batch_and_linear_algebra(tmp_path):
    rng, rows = pytensor.shared(np.random.default_rng(0), "rng"), pt.dmatrix("rows")
    after, noise = pt.random.normal(rng=rng, size=3, return_next_rng=True)
    factor = pt.linalg.cholesky(rows.T @ rows + pt.eye(rows.shape[1]))
    outputs = [(rows - rows.mean(0)).reshape((-1, 10)), pt.ones_like(rows)[1:, :3] + noise, factor]
    f, data = link([rows], outputs, updates={rng: after}), np.arange(100.0).reshape(5, 20) / 100
    f.export(tmp_path / "f", data[:3], symbolic_batch=True)
    loaded = jl.load(tmp_path / "f")
    first = loaded(data)
    for found, expected in zip(first, f(data), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12, strict=True)
    assert not np.isclose(loaded(data)[1], first[1]).any()


def test_export_of_sparse_matrices_and_lists(tmp_path):
    matrix = scipy.sparse.csr_matrix(np.diag(X))
    given, kept = pytensor.sparse.csr_matrix("given", "float64"), pytensor.shared(matrix, "kept")
    items = TypedListType(pt.dvector)("items")
    f = link([given, items], [given * 2.0, pytensor.sparse.dot(kept, items[0]), items])
    assert "csr float64[4, 4]" in str(f.explain(matrix, [X, X[:2]]))
    f.export(tmp_path / "f", matrix, [X, X[:2]])
    doubled, product, same = jl.load(tmp_path / "f")(matrix[::-1].tocoo(), [X + 1, X[2:]])
    np.testing.assert_array_equal(doubled.toarray(), 2 * np.diag(X)[::-1])
    np.testing.assert_array_equal(product, X * (X + 1))
    np.testing.assert_array_equal(same[1], X[2:])


def test_a_models_data_can_be_sharded():
    model = regression()
    f, point = link(model.value_vars, model.logp()), (np.array([0.5, -1.0]), np.array(0.3))
    expected = np.asarray(f(*point))
    f.state = {name: spread(value, "rows") for name, value in f.state.items()}
    np.testing.assert_allclose(f(*point), expected)
    assert share(f.state["seen"]) == (2,) and type(model["seen"].get_value()) is np.ndarray
    pm.set_data({"groups": [0, 1, 1, 2]}, model)
    assert share(f.state["groups"]) == (2,)
    with pytest.raises(IndexError, match="index 2"):
        f(*point)
    assert share(link([x], x * 2)(spread(X, "rows"))) == (2,)


@pytest.mark.parametrize("held", [False, True])
def test_a_large_shared_variable_follows_every_change(held):
    mine = np.ones(100_001)[1:]
    data = pytensor.shared(mine, borrow=held)
    f = function([], data[:2].sum())
    assert f() == 2
    if jax.default_backend() == "cpu":
        (mine if held else data.get_value(borrow=True))[0] = 5
        assert f() == 6
    data.set_value(np.zeros(100_000))
    assert f() == 0 and type(data.get_value(borrow=True)) is np.ndarray


def test_each_thread_can_use_a_copy():
    f = function([x], x * 2)

    def is_right(seed):
        mine = f.copy()
        return all(mine(np.full(100, float(i)))[0] == 2 * i for i in range(seed, 8000, 4))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(4)))


def test_a_failed_call_changes_nothing_and_results_are_the_callers():
    total = pytensor.shared(np.zeros(4))
    f = function([x, n], [x, total + x[n]], updates={total: total + x[n]})
    first = f(X, 1)
    with pytest.raises(IndexError):
        f(X, 9)
    for result in f(X, 2):
        result[:] = -1
    assert [y.sum() for y in (X, *first, total.get_value())] == [6, 6, 4, 12]


@pytest.mark.parametrize("make", [function, link])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_copy_goes_on_with_the_same_draws(make, clone):
    rng, scale = pytensor.shared(np.random.default_rng(0)), pytensor.shared(np.ones(1))
    after, draw = pt.random.normal(rng=rng, return_next_rng=True)
    f = make([], draw * scale[0], updates={rng: after})
    first = float(f())
    g = clone(f)
    draws = [float(h()) for h in (g, g, f, f)]
    assert draws[:2] == draws[2:] and len({first, *draws}) == 3


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_refused():
    def call():
        with pytest.raises(RuntimeError, match="forked after JAX"):
            f(X)

    f = function([x], x * 2)
    f(X)
    child = multiprocessing.get_context("fork").Process(target=call, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0 and not process.forked


@pytest.mark.slow
def test_pymc_samples_in_several_processes():
    options = {"compile_kwargs": {"mode": "JAXLINKER"}, "nuts_sampler": "pymc", "random_seed": 0}
    with pm.Model():
        pm.Normal("y", pm.Normal("mean"), observed=X)
        trace = pm.sample(300, tune=300, chains=2, cores=2, progressbar=False, **options)
    assert abs(trace.posterior["mean"].mean() - X.sum() / 5) < 0.15
