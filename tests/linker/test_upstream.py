"""Each private part of JAX that the linker uses still does its job."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlinker.linker import upstream

X = np.arange(3, dtype="float32")


def test_precision_is_swapped_and_restored():
    with jax.enable_x64(False):
        before = upstream.swap_x64(True)
        wide = jnp.zeros(1).dtype
        upstream.restore_x64(before)
        assert (wide, jnp.zeros(1).dtype) == ("float64", "float32")


@pytest.mark.parametrize("inline", [False, True])
def test_xla_knows_the_options(inline):
    with jax.default_device(jax.devices("cpu")[0]):
        assert jax.jit(jnp.sum, compiler_options=upstream.cpu_options(inline))(X) == 3


def test_started_threads_show():
    jax.devices()
    assert upstream.has_started()


def test_traces_are_forgotten():
    traced = []
    inner = jax.jit(lambda x: traced.append(x.shape) or x)
    for forget in (bool, bool, upstream.forget_traces):
        forget()
        jax.make_jaxpr(lambda x: inner(x))(X)
    assert len(traced) == 2


def test_the_launcher_is_the_bare_function():
    compiled = jax.jit(jnp.sum).lower(X).compile()
    launch = upstream.launcher(compiled)
    assert launch is not compiled and launch(X) == 3


@pytest.mark.parametrize("ordered", [False, True])
def test_only_a_callback_with_effects_is_launched_from_python(ordered):
    seen = []

    def noted(x):
        jax.debug.callback(seen.append, x, ordered=ordered)
        return x

    pure = jax.jit(lambda x: jax.pure_callback(np.negative, jax.typeof(x), x))
    for function, wanted in ((pure, -X), (jax.jit(noted), X)):
        compiled = function.lower(X).compile()
        launch = upstream.launcher(compiled)
        assert (launch is compiled) == (function is not pure)
        np.testing.assert_array_equal([launch(X), launch(X)], [wanted] * 2)
    jax.effects_barrier()
    assert len(seen) == 2


def test_our_devices_are_apart_from_jaxs():
    environment = dict(os.environ)
    shardings = [upstream.inline_cpu(), *(upstream.new_cpu(1) for _ in range(2))]
    clients = [next(iter(s.device_set)).client for s in shardings] + [jax.devices("cpu")[0].client]
    assert len(set(map(id, clients))) == 4 and os.environ == environment
    assert [jax.jit(jnp.sum)(jax.device_put(X, s)) for s in shardings] == [3] * 3


@pytest.mark.parametrize("threads", [None, "3"])
def test_a_new_device_leaves_the_environment_alone(monkeypatch, threads):
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    if threads:
        monkeypatch.setenv("PJRT_NPROC", threads)
    removed, unset = [], os.unsetenv
    monkeypatch.setattr(
        os, "unsetenv", lambda name: removed.append(os.fsdecode(name)) or unset(name)
    )
    upstream.new_cpu(1)
    assert not set(removed) & set(os.environ)
    inherited = "import os; print(os.environ.get('PJRT_NPROC'), end='')"
    assert subprocess.check_output([sys.executable, "-c", inherited], text=True) == str(threads)


def test_what_a_program_holds_besides_its_text():
    def facts(function):
        return upstream.beyond_text(jax.jit(function).lower(X, X))

    assert facts(lambda a, b: a + 1)[0] == jax.devices()[:1]
    assert facts(lambda a, b: a + 1)[2] != facts(lambda a, b: b + 1)[2]
    assert facts(lambda a, b: jax.pure_callback(np.sin, jax.typeof(a), a)) is None
