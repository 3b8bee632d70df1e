"""The disk cache of rewritten graphs, and JAX's own cache on the samplers' path."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode, get_mode, optdb
from pytensor.compile.ops import wrap_py
from pytensor.graph.rewriting.basic import (
    PatternNodeRewriter,
    SequentialGraphRewriter,
    in2out,
    node_rewriter,
)
from pytensor.graph.rewriting.db import SequenceDB
from pytensor.raise_op import Assert

import jaxlinker.pytensor
from jaxlinker.linker.cache import folder, jax_cache
from jaxlinker.pytensor.cache import rewritten
from jaxlinker.pytensor.mode import undoing_install

X, Y = np.array([0.1, 0.2, 0.4]), np.array([1.0, 3.0, 2.0])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLINKER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(folder, "MIN_SECONDS", 0)
    monkeypatch.setattr(rewritten, "MIN_NODES", 0)
    return tmp_path


@pytest.fixture
def compile(monkeypatch):
    """Returns a function, and whether its graph was rewritten."""
    passes, apply = [], SequentialGraphRewriter.apply
    monkeypatch.setattr(SequentialGraphRewriter, "apply", lambda *a: passes.append(a) or apply(*a))

    def compile(inputs, outputs, mode="JAXLINKER", **options):
        passes.clear()
        return pytensor.function(inputs, outputs, mode, **options), bool(passes)

    return compile


def model(data=Y, decay=0.5, inner=pt.tanh, axis=0, swap=False):
    x, y = pt.dvector("x"), pt.dvector("y")
    layer = OpFromGraph([x], [inner(x)])
    trace = pytensor.scan(
        lambda now, past: now + decay * past, layer(x) * data, y, return_updates=False
    )
    cost = (trace.cumsum(axis) ** 2).sum() + pt.exp(pt.constant(data)).sum()
    return [y, x] if swap else [x, y], [cost, *pt.grad(cost, [x, y]), x, cost]


def agree(compile, inputs, outputs):
    f, rewrote = compile(inputs, outputs)
    expected = pytensor.function(inputs, outputs, "FAST_COMPILE")(X, Y)
    for got, wanted in zip(f(X, Y), expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-12, strict=True)
    return rewrote


@pytest.mark.parametrize(
    "change",
    [{"data": Y + [0, 0, 1e-6]}, {"decay": 0.25}, {"inner": pt.sin}, {"axis": 1}, {"swap": True}],
    ids=lambda change: next(iter(change)),
)
def test_only_an_equal_graph_is_found(compile, change):
    assert agree(compile, *model())
    assert agree(compile, *model(**change))
    assert not agree(compile, *model())
    assert not agree(compile, *model(**change))


def test_equal_graphs_may_share_their_constants_otherwise(compile):
    x, y = pt.dvector("x"), pt.dvector("y")
    one, twin, other = pt.constant(Y), pt.constant(Y.copy()), pt.constant(X)
    assert agree(compile, [x, y], [x**one, y**one, x**other])
    assert not agree(compile, [x, y], [x**one, y**twin, x**other])


def test_state_and_generators_are_the_new_graphs_own(compile):
    def counter(start, seed):
        total = pytensor.shared(np.float64(start))
        rng = pytensor.shared(np.random.default_rng(seed))
        next_rng, draw = pt.random.normal(rng=rng, return_next_rng=True)
        f, rewrote = compile([], [total * 2, draw], updates={total: total + 1, rng: next_rng})
        return np.array([f(), f()]), rewrote

    (first, cold), (second, warm), (third, _) = counter(1, 0), counter(5, 1), counter(5, 0)
    assert cold and not warm
    assert first[:, 0].tolist() == [2, 4] and second[:, 0].tolist() == [10, 12]
    assert (first[:, 1] == third[:, 1]).all() and (first[:, 1] != second[:, 1]).all()


def test_a_mode_without_checks_does_not_lend_its_graph(compile):
    x = pt.dvector("x")
    checked = Assert("too large")(x, x.sum() < 1)
    unchecked = get_mode("JAXLINKER").including("local_remove_all_assert")
    for _ in range(2):
        np.testing.assert_array_equal(compile([x], checked, unchecked)[0](Y), Y)
        with pytest.raises(AssertionError, match="too large"):
            compile([x], checked)[0](Y)


def test_flags_tell_graphs_apart(compile):
    graph = model()
    compile(*graph)
    with pytensor.config.change_flags(floatX="float32"):
        assert compile(*graph)[1]


def test_an_error_names_the_line_that_built_this_graph(compile):
    x, i = pt.dvector("x"), pt.lscalar("i")
    first = x[i]
    second, line = x[i], sys._getframe().f_lineno
    compile([x, i], first)
    f, rewrote = compile([x, i], second)
    assert not rewrote
    with pytest.raises(IndexError, match=rf"test_rewritten.py:{line}\b"):
        f(X, 3)


class Scaled(pytensor.graph.Op):
    itypes = otypes = [pt.dvector]
    factor = 2

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] * Scaled.factor


@wrap_py([pt.dvector], [pt.dvector])
def scaled(x):
    return x * Scaled.factor


@pytest.mark.parametrize("op", [Scaled(), scaled], ids=["class", "function"])
def test_a_users_op_is_folded_anew(compile, monkeypatch, op):
    x = pt.dvector("x")
    for factor in (2, 3):
        monkeypatch.setattr(Scaled, "factor", factor)
        f, _ = compile([x], x + op(pt.constant(Y)))
        np.testing.assert_array_equal(f(X), X + factor * Y)


def with_rewrite(rewrite):
    """Return our mode with one more rewrite, which has the same name each time."""
    database = SequenceDB()
    database.register("mine", in2out(rewrite, name="mine"), "fast_run", position=0)
    database.register("rest", optdb, "fast_run", position=1)
    return Mode("jaxlinker", "fast_run", database)


def test_a_users_rewrite_is_run_anew(compile, monkeypatch):
    x = pt.dvector("x")
    mode = with_rewrite(node_rewriter([pt.sin])(lambda _, node: [node.inputs[0] * Scaled.factor]))
    for factor in (2, 3):
        monkeypatch.setattr(Scaled, "factor", factor)
        np.testing.assert_array_equal(compile([x], pt.sin(x), mode)[0](X), X * factor)


def test_a_users_pattern_counts_by_all_that_it_says(compile):
    x, y = pt.dvector("x"), pt.dvector("y")
    cases = [
        ((pt.sub, "x", "y"), X - Y),
        ((pt.sub, "y", "x"), Y - X),
        ((pt.sub, (pt.sub, "y", "x"), "x"), Y - 2 * X),
        ((pt.sub, "y", (pt.sub, "x", "x")), Y),
        ((pt.mul, "x", 2.0), 2 * X),
        ((pt.mul, "x", 3.0), 3 * X),
    ]
    for is_new in (True, False):
        for pattern, expected in cases:
            mode = with_rewrite(PatternNodeRewriter((pt.arctan2, "x", "y"), pattern, name="mine"))
            f, rewrote = compile([x, y], pt.arctan2(x, y), mode)
            np.testing.assert_allclose(f(X, Y), expected)
            assert rewrote == is_new


def test_a_damaged_entry_is_replaced(compile, cache):
    compile(*model())
    (entry,) = cache.glob("*/*.graph")
    entry.write_bytes(entry.read_bytes()[:-5])
    assert agree(compile, *model())
    assert not agree(compile, *model())


def test_other_modes_keep_nothing(compile, cache):
    compile(*model(), "FAST_COMPILE")
    assert not list(cache.iterdir())


def test_a_new_process_neither_rewrites_nor_compiles_for_a_sampler():
    pytest.importorskip("pymc")
    code = """if True:
        import sys, jax, numpy as np, pymc as pm, pytensor, jaxlinker.pytensor
        from pymc.sampling.jax import get_jaxified_graph
        jaxlinker.linker.cache.folder.MIN_SECONDS = 0
        jaxlinker.pytensor.install()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        with pm.Model() as model:
            pm.Poisson("y", pm.Exponential("rate", 1), observed=[1, 4, 2])
        logp, events = model.logp(), []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        if sys.argv[1] == "warm":
            pytensor.graph.rewriting.basic.SequentialGraphRewriter.apply = None
        f = get_jaxified_graph(model.value_vars, [logp])
        assert np.isclose(jax.jit(jax.grad(lambda x: f(x)[0]))(0.0), 4)
        assert any("cache_misses" in name for name in events) == (sys.argv[1] == "cold")
    """
    for run in ("cold", "warm"):
        subprocess.run([sys.executable, "-c", code, run], check=True)


def test_only_our_folders_of_jaxs_cache_are_bounded(cache, tmp_path, monkeypatch):
    def entry(folder, age):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"jit_{age}-cache"
        path.write_bytes(bytes(10_000))
        os.utime(path, (100 - age, 100 - age))
        return path

    monkeypatch.setattr(jax_cache, "JAX_FOLDER_BYTES", 15_000)
    other, theirs = cache / f"jax-{'0' * 16}", tmp_path / "theirs"
    newer, older, kept = entry(other, 1), entry(other, 2), [entry(theirs, 3), entry(theirs, 4)]
    with undoing_install():
        jaxlinker.pytensor.install()
        assert newer.exists() and not older.exists()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        older = entry(other, 2)
        jax.jit(lambda x: x * 3)(1.0)
        assert not older.exists()
    with undoing_install():
        jaxlinker.pytensor.install()
        jax.config.update("jax_compilation_cache_dir", str(theirs))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.jit(lambda x: x * 4)(1.0)
        assert jax.config.jax_compilation_cache_max_size == -1
    assert all(path.exists() for path in kept) and len(list(theirs.iterdir())) > 2


def test_install_respects_the_switch_and_a_folder_of_the_users(cache, monkeypatch):
    def folder_after_install():
        with undoing_install():
            jaxlinker.pytensor.install()
            return jax.config.jax_compilation_cache_dir

    assert os.path.dirname(folder_after_install()) == str(cache)
    assert jax.config.jax_compilation_cache_dir is None
    with undoing_install():
        jax.config.update("jax_compilation_cache_dir", "mine")
        assert folder_after_install() == "mine"
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)
        assert folder_after_install() is None
    (cache / "file").touch()
    for unusable in ("", str(cache / "file")):
        monkeypatch.setenv("JAXLINKER_CACHE_DIR", unusable)
        assert folder_after_install() is None


def test_the_results_of_a_graph_without_inputs_are_not_stored(compile, cache):
    f, _ = compile([], pt.exp(pt.constant(Y)).cumsum())
    assert not list(cache.rglob("*.graph"))
    np.testing.assert_allclose(f(), np.exp(Y).cumsum())
    compile(*model())
    assert list(cache.rglob("*.graph"))
