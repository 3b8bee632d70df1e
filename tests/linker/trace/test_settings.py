import jax
import numpy as np
import pytest

import jaxlinker as jl

x, n = jl.tensor("x", "float32", (None, 3)), jl.tensor("n", "int64", (3,))
X, N = np.array([[-1, 0, 2], [3, 4, 5]], "float32"), np.arange(3)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.transfer_guard("disallow_explicit"),
        lambda: jax.debug_nans(True),
        lambda: jax.debug_infs(True),
    ],
)
def test_calls_do_not_depend_on_a_setting(setting, tmp_path):
    total = jl.shared(np.zeros(3), "total")
    logs = jl.log(x @ jl.eye(3, dtype="float32")) + n
    with setting():
        plain = jl.function([x, n], logs[x > 0])  # The NaN and the infinity cross between stages.
        summing = jl.function([x, n], total, updates={total: total + (x + n).sum(0)})
        summing.export(tmp_path / "f", X, N)
        results = [f(X, N) for f in (plain, summing, jl.load(tmp_path / "f")) for _ in range(2)]
        plain.explain(X, N)
    expected = [np.log([2, 3, 4, 5]) + [2, 0, 1, 2]] * 2 + [np.zeros(3), X.sum(0) + 2 * N] * 2
    for result, value in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, value, 1e-6)


def test_jaxs_search_for_nans_looks_at_results_and_names_the_node():
    f = jl.function([x], [x + 1, jl.log(x)])
    f(X)
    with jax.debug_nans(True):
        assert np.isinf(f(abs(X))[1][0, 1])
        with pytest.raises(FloatingPointError, match="(?si)made a NaN.*log"):
            f(X)
    with jax.debug_infs(True):
        assert np.isnan(f(X - 9)[1]).all()
        with pytest.raises(FloatingPointError, match="made an infinity"):
            f(X)


def test_a_traced_call_promotes_as_its_graph_does(strict_jax):
    f = jl.function([x], (x @ jl.eye(3, dtype="float32") + N.astype("int8")).sum())
    assert float(jax.jit(f.jax_fn)(jax.device_put(X))) == 19
