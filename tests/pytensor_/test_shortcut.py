"""A function that is called often gets a loop, and nothing but its speed shows that."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py

import jaxlinker as jl
import jaxlinker.pytensor
from jaxlinker.linker import cfunc
from jaxlinker.linker.compile import process
from jaxlinker.linker.run import shortcut

pytestmark = pytest.mark.skipif(not cfunc.CAN_SWITCH_STACKS, reason="needs the stack switch")
X = np.array([0.5, -1.0, 2.0])


@pytest.fixture(autouse=True)
def at_second_call(monkeypatch):
    for name, value in {"CALLS": 2, "CALLS_FOR_A_STEP": 0, "SMALL_SECONDS": np.inf}.items():
        monkeypatch.setattr(shortcut, name, value)
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    gc.collect()


def hot(inputs, outputs, *arguments, **options):
    f = pytensor.function(inputs, outputs, mode="JAXLINKER", **options)
    f(*arguments), f(*arguments)
    return f


def has_loop(f):
    return f.vm.shortcut.loop is not None


def forbid_ordinary_calls(f, monkeypatch):
    monkeypatch.setattr(f.vm.stateful, "run", None)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float32", "float64"])
def test_values_of_each_dtype_pass_unchanged(dtype, monkeypatch):
    x, scale, empty = pt.matrix(dtype=dtype), pt.scalar(dtype=dtype), pt.vector(dtype=dtype)
    inputs, outputs = [x, scale, empty], [x * scale, x.T[::-1], x.max(), x > scale, empty[::-1]]
    f = hot(inputs, outputs, np.ones((3, 3), dtype), np.ones((), dtype), np.ones(0, dtype))
    forbid_ordinary_calls(f, monkeypatch)
    arguments = np.arange(9).reshape(3, 3).astype(dtype).T, np.array(3, dtype), np.ones(0, dtype)
    wanted = pytensor.function(inputs, outputs, mode="FAST_COMPILE")(*arguments)
    found = f(*arguments)
    f(*(np.zeros_like(x) for x in arguments))  # Results are the caller's own.
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_extreme_floats_keep_their_bits(monkeypatch):
    x = pt.dvector()
    f = hot([x], x * 2, np.ones(4))
    forbid_ordinary_calls(f, monkeypatch)
    extremes = np.array([5e-324, -0.0, np.inf, np.nan])
    assert f(extremes).tobytes() == (extremes * 2).tobytes()


def test_state_and_draws_are_those_of_ordinary_calls(monkeypatch):
    def history():
        rng, total = pytensor.shared(np.random.default_rng(0)), pytensor.shared(np.zeros(3))
        data = pytensor.shared(X.copy())
        next_rng, draw = pt.random.normal(data, rng=rng, return_next_rng=True)
        f = hot([], draw, updates={rng: next_rng, total: total + draw})
        data.get_value(borrow=True)[0] = 100
        return has_loop(f), [f() for _ in range(3)] + [total.get_value()]

    used, found = history()
    monkeypatch.setattr(shortcut, "CALLS", 100)
    also_used, wanted = history()
    assert used and not also_used
    np.testing.assert_array_equal(found, wanted)


def test_unusual_calls_go_the_ordinary_way(monkeypatch):
    x, i = pt.dvector(), pt.lscalar()
    f = hot([x, i], pt.log(x[i]), X, 0)
    assert has_loop(f)
    with pytest.raises(IndexError):
        f(X, 3)
    assert f([1.0], 0) == 0  # It would broadcast to the loop's shape.
    for finding_nans in (jl.debug_nans(), jax.debug_nans(True)):
        with finding_nans, pytest.raises(FloatingPointError):
            f(X, 1)
    with monkeypatch.context() as patches, pytest.raises(RuntimeError, match="forked"):
        patches.setattr(process, "forked", True)
        f(X, 0)
    assert f(X, 2) == pytest.approx(np.log(2))


def test_a_size_among_the_arguments_is_not_frozen():
    n = pt.lscalar()
    f = hot([n], pt.arange(n).sum(), 3)
    assert f(5) == 10


@pytest.mark.filterwarnings("ignore:.*Python")
def test_python_code_runs_once_in_each_call():
    seen = []

    @wrap_py([pt.dvector], [pt.dvector], lambda node, shapes: shapes)
    def noted(x):
        seen.append(x)
        return x

    x = pt.dvector()
    f = hot([x], noted(x), X)
    f(X)
    assert len(seen) == 3 and not has_loop(f)


def test_a_loop_that_gives_other_bits_is_dropped(monkeypatch):
    monkeypatch.setattr(shortcut, "_to_words", lambda x: x * (1 + 1e-15))
    x = pt.dvector()
    assert not has_loop(hot([x], x * 2, X))


def test_threads_share_a_loop():
    x, own = pt.dvector(), threading.local()
    own.x = X
    stateful = pytensor.function([x], x * 2, mode="JAXLINKER").vm.stateful
    shared = shortcut.Shortcut(stateful, [([None], None, lambda: own.x)])
    shared.run(), shared.run()
    assert shared.loop is not None

    def call(k):
        own.x = X + k
        return shared.run()[0]

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(call, range(400)))
    np.testing.assert_array_equal(found, 2 * (X + np.arange(400)[:, None]))


def test_a_function_with_a_loop_is_pickled_and_copied():
    x = pt.dvector()
    f = hot([x], x * 2, X)
    for other in (pickle.loads(pickle.dumps(f)), f.copy()):
        np.testing.assert_array_equal(other(X), X * 2)


def test_loops_are_few_and_end_with_their_functions(monkeypatch):
    monkeypatch.setattr(shortcut, "MOST_LOOPS", len(shortcut._loops) + 1)
    before, x = set(threading.enumerate()), pt.dvector()
    functions = [hot([x], x * k, X) for k in (2, 3)]
    assert list(map(has_loop, functions)) == [True, False]
    threads = set(threading.enumerate()) - before
    del functions
    gc.collect()
    for thread in threads:
        thread.join(60)
    assert threads and not any(thread.is_alive() for thread in threads)
