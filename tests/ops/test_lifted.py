import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg

import jaxlinker as jl
from jaxlinker.testing import check_lowering

A = np.random.default_rng(0).normal(size=(3, 3))
x, n = jl.tensor("x", "float64", (None, 3)), jl.scalar("n", "int64")


def test_a_function_of_scipy():
    check_lowering(jl.lift(jax.scipy.linalg.expm), scipy.linalg.expm, A)


def test_arguments_and_results_keep_their_structure():
    @jl.lift
    def summary(parts, *, axis, scale=None):
        joined = jnp.concatenate(parts["rows"], axis) * scale
        return {"joined": joined, "ends": (joined.min(), joined.max())}

    found = jl.function([x, n], summary({"rows": [x, A]}, axis=0, scale=n))(A, 2)
    np.testing.assert_array_equal(found["joined"], np.vstack([A, A]) * 2)
    assert tuple(map(float, found["ends"])) == (2 * A.min(), 2 * A.max())


def test_a_named_result():
    result = jl.lift(jnp.linalg.slogdet)(x)
    assert float(jl.function([x], result.sign)(A)) == np.linalg.slogdet(A).sign


def test_a_size_from_an_argument_or_from_data():
    rows, columns = jl.lift(jnp.nonzero)(x > 0)
    f = jl.function([x, n], [jl.lift(jnp.linspace)(0, 1, n), rows, columns], fallback=False)
    for values, count in (A, 3), (-A, 5):
        expected = [np.linspace(0, 1, count), *np.nonzero(values > 0)]
        jax.tree.map(np.testing.assert_allclose, f(values, count), expected)


def test_arrays_are_copied_and_keep_64_bits():
    given = pd.Series([1 + 1e-12, 2, 3])
    f = jl.function([x], jl.lift(jnp.multiply)(x, given))
    given[:] = 0
    np.testing.assert_array_equal(f(A), A * [1 + 1e-12, 2, 3], strict=True)


def test_random_keys():
    normal, key = jl.lift(jax.random.normal), jax.random.key(7)
    f = jl.function([n], [normal(jl.lift(jax.random.key)(n), (3,)), normal(key, (3,))])
    with jax.enable_x64(True):
        np.testing.assert_array_equal(f(7), [jax.random.normal(key, (3,))] * 2)


def test_static_arguments_of_jax():
    factor = jl.lift(jax.scipy.linalg.cho_factor)(x.T @ x)
    outputs = [jl.lift(jax.scipy.linalg.cho_solve)(factor, x.T), jl.lift(jnp.diff)(x, n)]
    solved, differences = jl.function([x, n], outputs)(A, 2)
    np.testing.assert_allclose(solved, np.linalg.inv(A))
    np.testing.assert_allclose(differences, np.diff(A, 2))


def test_the_number_of_results_on_a_length_of_none():
    assert len(jl.lift(jax.lax.top_k)(x.T, 13)) == 2 and len(jl.lift(jnp.split)(x, 5)) == 5
    with pytest.raises(TypeError, match="number of results"):
        jl.lift(jnp.unstack)(x)


def test_a_misspelt_name_raises_at_once():
    with pytest.raises(AttributeError, match="expp"):
        jl.lift(lambda v: jnp.expp(v))(x)


def test_a_check_inside():
    @jl.lift
    def root(v):
        jl.require(v >= 0, ValueError, "negative")
        return jnp.sqrt(v)

    with pytest.raises(ValueError, match="negative\n  in node root"):
        jl.function([x], root(x))(A)


@jl.lift
def running(v, axis):
    return jnp.cumsum(v, axis)


def test_it_is_pickled_and_exported(tmp_path):
    f = pickle.loads(
        pickle.dumps(
            jl.function([x], running(jl.lift(jnp.flip)(jl.lift(jax.nn.relu)(x), 1), axis=0))
        )
    )
    f.export(tmp_path / "f.jlx", A, symbolic_batch=True)
    np.testing.assert_allclose(
        jl.load(tmp_path / "f.jlx")(A[:2]), np.maximum(A, 0)[:2, ::-1].cumsum(0)
    )


@pytest.mark.parametrize(
    "misuse",
    [
        jnp.exp,
        jnp.sum,
        jnp.asarray,
        jax.lax.exp,
        jax.nn.softmax,
        jax.scipy.special.erf,
        lambda x: jnp.add(x, 1),
        lambda x: jnp.concatenate([x, x]),
        lambda x: jnp.where(x > 0, x, 0),
    ],
)
def test_a_tensor_in_a_jax_function_names_lift(misuse):
    with pytest.raises((TypeError, jl.UnsupportedOpError), match=r"jl\.lift") as caught:
        misuse(x)
    assert "static_argnums" not in str(caught.value)


def test_a_jax_array_still_defers_to_a_tensor():
    np.testing.assert_array_equal(jl.function([x], jnp.ones(3) - x)(A), 1 - A)
