import jax
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.testing import check_lowering

pytestmark = pytest.mark.usefixtures("strict_jax")

X = np.array([0.5, -1.5, 2.0, 3.0])
x, i = jl.tensor("x", "float64", (None,)), jl.scalar("i", "int64")


def test_scan_with_captured_values():
    def build(x, rate):
        return jl.scan(lambda total, v: (total * rate + v, {"seen": total}), 0, x, reverse=True)

    def reference(x, rate):
        totals = [0.0]
        for v in x[::-1]:
            totals.append(totals[-1] * rate + v)
        return totals[-1], np.array(totals[-2::-1])

    check_lowering(build, reference, X, 0.5)


def test_scan_with_symbolic_length():
    f = jl.function([i], jl.scan(lambda c, _: (2 * c, c), 1, length=i)[1])
    assert [f(n).tolist() for n in (3, 0, 2)] == [[1, 2, 4], [], [1, 2]]


def test_scan_with_a_growing_window():
    check_lowering(
        lambda x: jl.scan(lambda c, n: (c, x[:n].mean()), None, jl.arange(1, x.shape[0]))[1],
        lambda x: np.array([x[:n].mean() for n in range(1, len(x))]),
        X,
    )


def test_scan_with_shapes_from_data():
    f = jl.function([x], jl.scan(lambda c, v: (c, jl.sort(x[x >= v])[0]), None, x)[1])
    for values in (X, -X):
        np.testing.assert_array_equal(f(values), values)


def test_scan_refuses_a_carry_that_would_lose_data():
    with pytest.raises(TypeError, match="starts as int64, but a step returns float64"):
        jl.function([x, i], jl.scan(lambda c, v: (c + v, None), i, x))(X, 0)


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_cond(sign):
    check_lowering(
        lambda c, x: jl.cond(c > 0, jl.exp, lambda v: -v * c, x),
        lambda c, x: np.exp(x) if c > 0 else -x * c,
        sign,
        X,
    )


def test_cond_with_unequal_shapes():
    f = jl.function([x], jl.cond(x[0] > 0, lambda: x, lambda: x[1:]))
    assert [f(v).shape for v in (X, -X, X)] == [(4,), (3,), (4,)]


@pytest.mark.parametrize("read", [lambda: x[i], lambda: x[7], lambda: x[x > i].max()])
def test_a_branch_fails_only_when_taken(read):
    f = jl.function([x, i], jl.cond(x[0] > 0, lambda: x[0], read))
    assert f(X, 7) == 0.5
    with pytest.raises((IndexError, ValueError), match="index 7|zero-size"):
        f(-X, 7)


def test_bounded_while_loop_has_a_gradient():
    def root(a):
        return jl.while_loop(lambda g: abs(g * g - a) > 1e-13, lambda g: (g + a / g) / 2, 1, 50)

    check_lowering(root, np.sqrt, 2.0)


def test_a_failed_check_ends_a_loop():
    f = jl.function([x], jl.while_loop(lambda n: x[n] != 3, lambda n: n + 1, 0))
    assert f(X) == 3
    with pytest.raises(IndexError, match="index 4"):
        f(-X)
    with jax.enable_x64(True):
        assert jax.vmap(f.jax_fn)(np.stack([X, X[::-1]])).tolist() == [3, 0]


def test_a_loop_reports_its_first_failure():
    steps = jl.scan(lambda c, n: (c, x[n]), None, jl.stack([i, 9, 5]))[1]
    with pytest.raises(IndexError, match="index 9"):
        jl.function([x, i], steps)(X, 0)


def test_checks_can_be_left_out():
    checked = jl.check(x, x > 0, "x {must} be positive", ValueError)
    with pytest.raises(ValueError, match="x {must} be positive"):
        jl.function([x], checked)(X)
    np.testing.assert_array_equal(jl.function([x], checked, checks=False)(X), X)
