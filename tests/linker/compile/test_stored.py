"""A stored executable serves wherever a new one does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import jaxlinker as jl
from jaxlinker.linker.cache import folder
from jaxlinker.linker.cache.jax_cache import restoring_jax_cache
from jaxlinker.linker.compile import process, stored


@pytest.fixture(autouse=True)
def cache(empty_cache, monkeypatch):
    monkeypatch.setattr(folder, "MIN_SECONDS", 0)
    with restoring_jax_cache():
        jax.config.update("jax_compilation_cache_dir", None)
        reset_cache()
        yield


def compiled(function, *arguments):
    return stored.compile_lowered(jax.jit(lambda *xs: function(*xs)).lower(*arguments))


def test_results_have_the_types_of_a_new_executable(monkeypatch):
    def function(key, x):
        return jax.random.split(key), jnp.sin(x), jnp.asarray(2.0)

    arguments = jax.random.key(0), jnp.ones(3)
    cold = compiled(function, *arguments)(*arguments)
    monkeypatch.setattr(jax.stages.Lowered, "compile", None)
    warm = compiled(function, *arguments)(*arguments)
    assert list(map(jax.typeof, warm)) == list(map(jax.typeof, cold))
    np.testing.assert_array_equal(warm[1], cold[1])


def test_state_can_be_carried_by_a_loop():
    x, rows = jl.tensor("x", "float32", (None, 3)), np.ones((2, 3), "float32")
    for _ in range(2):
        total = jl.shared(np.zeros(3, "float32"), "total")
        last, running = jl.scan(lambda carry, row: (carry + row, carry.sum()), total, x)
        step = jl.function([x], running, updates={total: last})
        step(rows)
        assert jax.jit(step.apply)(step.state, rows)[1]["total"].tolist() == [4, 4, 4]


def test_a_loaded_file_has_a_gradient_at_a_stored_result(tmp_path):
    x = jl.tensor("x", "float32", (3,))
    jl.function([x], x * x).export(tmp_path / "square.jlx", np.ones(3, "float32"))
    for _ in range(2):
        square = jl.load(tmp_path / "square.jlx")
        at = square(np.arange(3, dtype="float32"))
        assert jax.grad(lambda x, f=square: f.jax_fn(x).sum())(at).tolist() == [0, 2, 8]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other devices report their own lack")
def test_a_process_with_less_memory_refuses_it(monkeypatch):
    compiled(jnp.sin, np.ones(100, "float32"))
    monkeypatch.setattr(jax.stages.Lowered, "compile", None)
    monkeypatch.setattr(process, "host_memory", lambda: 100)
    with pytest.raises(MemoryError, match="this call needs"):
        compiled(jnp.sin, np.ones(100, "float32"))


def test_code_from_jaxs_cache_is_not_stored_again(tmp_path):
    x = np.ones(3, "float32")
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compiled(jnp.sin, x)
    jax.config.update("jax_compilation_cache_dir", None)  # JAX goes on using the folder.
    for _ in range(2):
        np.testing.assert_allclose(compiled(jnp.sin, x)(x), np.sin(x), rtol=1e-6)


def test_a_callback_has_the_callers_precision_on_any_thread():
    def function(x):
        return jax.pure_callback(lambda x: x + 1e-12, jax.typeof(x), (x @ x)[0, 0] + x)

    x = np.eye(300)  # So large that JAX hands the call to another thread.
    with jax.enable_x64(True):
        np.testing.assert_array_equal(compiled(function, x)(x), x + 1 + 1e-12)
