import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.linker.compile import process
from jaxlinker.linker.compile.stage import CompiledStage
from jaxlinker.linker.run import linked
from jaxlinker.ops.base import Shared

x, i = jl.tensor("x", "float64", (None,)), jl.scalar("i", "int64")


@pytest.fixture
def switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_8000_calls_from_4_threads(switching_often):
    f = jl.function([x, i], [x * 2, x[i], x[x >= 0]])  # The last needs a revision, and stages.
    g = jl.function([x], x * 2)

    def is_right(call):
        given = np.full(3 + call % 2, float(call))
        if call % 8 > 1:
            return np.array_equal(g(given), given * 2)
        if call % 80 == 0:
            with pytest.raises(IndexError, match=f"index {call + 9} "):
                f(given, call + 9)
        return all(map(np.array_equal, f(given, 1), [given * 2, call, given]))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(is_right, range(8000))) == 8000


def test_updates_from_threads_take_turns(switching_often):
    count = jl.shared(0)
    f = jl.function([], count, updates={count: count + 1})
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: int(f()), range(400))) == list(range(400))


@pytest.mark.parametrize(
    ("owner", "method", "nth"), [(CompiledStage, "run", 1), (Shared, "set_value", 2)]
)
def test_an_interrupted_call_changes_no_state(monkeypatch, owner, method, nth):
    original, calls = getattr(owner, method), []

    def interrupted(*args):
        calls.append(result := original(*args))
        if len(calls) == nth:
            raise KeyboardInterrupt
        return result

    a, b = jl.shared(0.0, "a"), jl.shared(0.0, "b")
    f = jl.function([x], a + b, updates={a: a + x[0], b: b + x[1]})
    monkeypatch.setattr(owner, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        f([1.0, 2.0])
    assert not jax.config.jax_enable_x64
    assert [float(f([1.0, 2.0])) for _ in range(2)] == [0, 3]


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("to_numpy", [False, True])
def test_inputs_and_earlier_outputs_never_change(size, staged, to_numpy):
    outputs = [x, jl.index_put(x, ([0],), 5.0), jl.constant(np.ones(2))]
    f = jl.function([x], [*outputs, jl.unique(x[:2])] if staged else outputs)
    call = (lambda x: f._stateful.run([x], True)) if to_numpy else f
    given = np.ones(size)
    first = call(given)
    assert (given == 1).all()
    given[:] = 2
    for result in call(given):
        if to_numpy:
            result[...] = 7
    assert (given == 2).all() and (np.asarray(call(given)[2]) == 1).all()
    assert [np.asarray(y).sum() for y in first[:3]] == [size, size + 4, 2]


def test_state_shares_no_memory_with_the_caller():
    given = np.ones(100_000)
    kept = jl.shared(given, "kept")
    f = jl.function([x], kept, updates={kept: x})
    given[:] = 2
    first, held = f(given), f.state["kept"]
    given[:] = 3
    assert [np.asarray(y).max() for y in (first, f(given), held)] == [1, 2, 2]


def test_results_of_every_kind_reach_numpy():
    dtypes = "bool int8 uint16 int32 int64 float16 bfloat16 float32 float64 complex64".split()
    outputs = [y for d in dtypes for y in (x.astype(d), x[i].astype(d), x[:0].astype(d))]
    f, given = jl.function([x, i], [*outputs, x / 0 * 0, -x]), np.array([0.0, 1.0, 2.0])
    for found, expected in zip(
        f._stateful.run([given, np.array(1)], True), f(given, 1), strict=True
    ):
        assert type(found) is np.ndarray and (found.dtype, found.shape) == (
            expected.dtype,
            expected.shape,
        )
        assert found.tobytes() == np.asarray(expected).tobytes()
    with pytest.raises(IndexError, match="index -4"):
        f._stateful.run([given, np.array(-4)], True)


def test_old_stages_are_freed(monkeypatch):
    monkeypatch.setattr(linked, "CACHED_STAGES", 3)
    f = jl.function([x], x + 1, pad=False)
    alive, build = weakref.WeakSet(), CompiledStage.__init__
    monkeypatch.setattr(CompiledStage, "__init__", lambda s, *a: alive.add(s) or build(s, *a))
    for size in range(9):
        f(np.ones(size))
    gc.collect()
    assert len(alive) == 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_works_before_jax_starts_and_is_refused_after():
    code = """if True:
        import os, signal, sys, numpy as np, jaxlinker as jl
        x = jl.tensor("x", "float64", (None,))
        f = jl.function([x], x * 2)
        for _ in range(2):
            if os.fork() == 0:
                signal.alarm(100)
                for call in (f, jl.function([x], x + 1)):
                    try:
                        print(call(np.ones(1)), flush=True)
                    except RuntimeError as error:
                        print(error, flush=True)
                os._exit(0)
            os.wait()
            f(np.ones(1))
    """
    command = [sys.executable, "-Wignore", "-c", code]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines[:2] == ["[2.]", "[2.]"] and len(lines) == 4
    assert all("forked after JAX had started" in line and "spawn" in line for line in lines[2:])


def chain(nodes):
    y = x
    for _ in range(nodes // 2):
        y = jl.sin(y) + x
    return y


@pytest.mark.parametrize("nodes", [10_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_deep_graphs_build_link_and_pickle(nodes):
    clone = pickle.loads(pickle.dumps(jl.function([x], chain(nodes))))
    assert len(clone._stateful.linked.program.steps) == nodes


def test_a_long_chain_is_cut_and_keeps_its_values_and_gradient():
    f, given = jl.function([x], chain(300)), np.array([0.5, 2.0])
    value, slope = given, np.ones(2)
    for _ in range(150):
        value, slope = np.sin(value) + given, np.cos(value) * slope + 1
    np.testing.assert_allclose(f(given), value)
    with jax.enable_x64(True):
        assert "optimization_barrier" in str(jax.make_jaxpr(f.jax_fn)(given))
        assert "barrier" not in str(jax.make_jaxpr(jl.function([x], chain(100)).jax_fn)(given))
        batched = jax.jit(jax.vmap(jax.grad(lambda v: f.jax_fn(v).sum())))
        np.testing.assert_allclose(batched(given[None])[0], slope)


@pytest.mark.parametrize("output", [jl.eye(i), jl.eye(i).sum(), jl.eye(10**9), jl.ones((i, i, i))])
def test_an_impossible_size_is_refused(output):
    with pytest.raises(MemoryError, match=r"(?s)float64\[1000000000, 1000000000.* EB.*in node"):
        jl.function([i], output)(10**9)


def test_more_than_the_machine_has_is_refused(monkeypatch):
    monkeypatch.setattr(process, "host_memory", lambda: 10**6)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(MemoryError, match="needs 8 MB"):
        jl.function([i], jl.eye(i))(1000)


CLEAN = np.arange(6.0).reshape(2, 3)
FORMS = {
    "list": lambda: CLEAN.tolist(),
    "tuples of ints": lambda: ((0, 1, 2), (3, 4, 5)),
    "list of arrays": lambda: list(CLEAN),
    "Fortran order": lambda: np.asfortranarray(CLEAN),
    "strided": lambda: np.repeat(CLEAN, 2, 1)[:, ::2],
    "reversed": lambda: CLEAN[::-1].copy()[::-1],
    "read-only": lambda: np.broadcast_to(CLEAN, (2, 3)),
    "big-endian": lambda: CLEAN.astype(">f8"),
    "big-endian ints": lambda: CLEAN.astype(">i4"),
    "unaligned": lambda: np.frombuffer(b"\0" + CLEAN.tobytes(), offset=1).reshape(2, 3),
    "float32": lambda: CLEAN.astype("float32"),
    "JAX": lambda: jax.numpy.asarray(CLEAN, "float32"),
    "DataFrame": lambda: pytest.importorskip("pandas").DataFrame(CLEAN, index=[9, 4]),
    "nullable": lambda: pytest.importorskip("pandas").DataFrame(CLEAN).astype("Float64"),
}


@pytest.fixture(scope="module")
def scaled():
    m = jl.tensor("m", "float64", (None, None))
    f = jl.function([m, i], m * i + np.arange(3))
    f(CLEAN, np.array(2))  # So that the path for arguments seen before is open.
    return f


@pytest.mark.parametrize("form", FORMS)
def test_arguments_as_people_bring_them(scaled, form):
    for factor in (2, np.int8(2), np.array(2), 2.0):
        np.testing.assert_array_equal(
            scaled(FORMS[form](), factor), CLEAN * 2 + [0, 1, 2], strict=True
        )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.ma.masked_less(CLEAN, 1), np.array(2)), r"\('m'\) is a masked array"),
        ((list(np.ma.masked_less(CLEAN, 1)), 2), r"\('m'\) is a masked array"),
        ((CLEAN + 1j, 2), r"\('m'\) has dtype complex128.*lose data"),
        ((CLEAN.astype(int) + 2**60 + 1, 2), r"\('m'\) holds the int64"),
        ((CLEAN, np.array(2.5)), r"\('i'\) has dtype float64.*lose data"),
        ((CLEAN, 2**63), r"\('i'\) holds the uint64"),
        ((CLEAN, None), r"\('i'\) is a NoneType"),
        (([[1.0], [1.0, 2.0]], 2), r"\('m'\) is not an array"),
    ],
)
def test_what_would_lose_data_is_refused_by_name(scaled, args, message):
    with pytest.raises(TypeError, match=message):
        scaled(*args)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_copy_has_state_of_its_own(clone):
    total = jl.shared(np.array(2**40), "total")
    f = jl.function([i], {"total": total}, updates={total: total + i})
    f(np.array(1))
    g = clone(f)
    assert [int(h(np.array(1))["total"]) - 2**40 for h in (g, g, f)] == [1, 2, 1]
