"""`jl.grad` against formulas and central differences."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinker as jl
from tests.linker.pad.padding import padding_early, poisoned

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")

X = np.array([0.5, -1.5, 2.0, 0.75])
x, i = jl.tensor("x", "float64", (None,)), jl.scalar("i", "int64")


class Sine(jl.Op):
    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = np.sin(inputs[0])

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] * Sine()(inputs[0] + np.pi / 2).astype(inputs[0].dtype)]


class Positives(jl.Op):
    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = inputs[0][inputs[0] > 0]

    def pullback(self, inputs, outputs, cotangents):
        return [jl.index_put(inputs[0] * 0, (inputs[0] > 0,), cotangents[0])]


class Softsign(jl.Op):
    pass


jl.jax_funcify.register(Softsign)(lambda op: lambda x: x / (1 + abs(x)))


def root(a, max_steps=None):
    return jl.while_loop(lambda g: abs(g * g - a) > 1e-14, lambda g: (g + a / g) / 2, 1, max_steps)


def growing(c):
    return jl.concatenate([c, c[-1:] * c[:1]])


COMPILED = {
    "arithmetic": lambda: (jl.tanh(x) * x[::-1]).sum() / x.size,
    "own_op": lambda: (Softsign()(x) ** 2).sum(),
    "lifted": lambda: jl.lift(jax.scipy.stats.norm.logcdf)(x, scale=2.0).sum(),
    "mask": lambda: ((x[x > 0] - jl.arange(x.size)[x > 0]) ** 3).mean(),
    "scan": lambda: jl.scan(lambda c, v: (jl.sin(c * v + 1), c * v), 0.0, x)[1].sum(),
    "cond": lambda: jl.cond(x[0] > 0, lambda: jl.log(x[0]) * x[1], lambda: jl.sqrt(-x[0])),
    "bounded_while": lambda: root((x**2).sum(), 30),
    "while": lambda: root((x**2).sum()),
    "inner_gradient": lambda: jl.scan(lambda c, v: (c - jl.grad(jl.cos(c * v), c), None), 1.0, x)[
        0
    ],
}
STEPWISE = {
    "python": lambda: (Sine()(x) ** 2).sum(),
    "python_with_shapes_from_data": lambda: (Positives()(x) ** 3).sum(),
    "sorted_selection": lambda: (jl.sort(x[x > 0]).cumsum() ** 3).sum(),
    "unique": lambda: (jl.unique(x) ** 3).cumsum().sum(),
    "unequal_branches": lambda: (jl.cond(x[0] > 0, lambda: x[1:], lambda: x) ** 3).sum(),
    "growing_scan": lambda: jl.scan(lambda c, _: (growing(c), None), x, length=2)[0].sum(),
    "growing_while": lambda: jl.while_loop(lambda c: c.size < 6, growing, x).sum(),
}


def differences(f, at, step=1e-5):
    ends = [[float(f(at + sign * step * e)) for sign in (1, -1)] for e in np.eye(len(at))]
    return np.array([(high - low) / (2 * step) for high, low in ends])


@pytest.mark.parametrize("name", [*COMPILED, *STEPWISE])
def test_first_and_second_derivatives(name):
    y = (COMPILED | STEPWISE)[name]()
    slope = jl.grad(y, x)
    f, g = jl.function([x], y), jl.function([x], slope)
    np.testing.assert_allclose(g(X), differences(f, X), 1e-6, 1e-8)
    curvature = jl.function([x], jl.grad(slope @ X, x))
    np.testing.assert_allclose(curvature(X), differences(lambda v: np.dot(g(v), X), X), 1e-6, 1e-7)


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.halved
def test_with_changing_sizes_jit_explain_and_export(name, tmp_path):
    y = COMPILED[name]()
    f, exact = jl.function([x], jl.grad(y, x)), jl.function([x], jl.grad(y, x), pad=False)
    with poisoned(), padding_early():
        found = [f(np.resize(X, n)) for n in (9, 10, 11)]
    assert "padded program" in str(f.explain(np.resize(X, 11)))
    np.testing.assert_allclose(found[-1], exact(np.resize(X, 11)), 1e-12)
    f.export(tmp_path / "f.jlx", X, symbolic_batch=True, platforms="cpu")
    np.testing.assert_allclose(jl.load(tmp_path / "f.jlx")(np.resize(X, 11)), found[-1], 1e-12)
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(f.jax_fn)(np.resize(X, 11)), found[-1], 1e-12)


def test_python_code_under_jit_has_higher_derivatives():
    second = jl.function([x], jl.grad(jl.grad(Sine()(x).sum(), x).sum(), x))
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(second.jax_fn)(X), -np.sin(X))


def test_a_loop_of_many_steps():
    a = jl.scalar("a")
    _, y = jl.while_loop(lambda c: c[0] < i, lambda c: (c[0] + 1, c[1] * a), (0, 1.0))
    f = jl.function([a, i], jl.grad(y, a))
    np.testing.assert_allclose([f(1.0, 70_000), f(2.0, 3), f(2.0, 0)], [70_000, 12, 0])


def test_the_structure_of_wrt_and_values_on_the_way():
    unused, h = jl.tensor("unused", "float32", (2,)), x * 3
    slopes = jl.grad((h * x).sum(), {"x": x, "both": (h, x), "unused": unused})
    found = jl.function([x, unused], slopes)(X, [1, 2])
    np.testing.assert_allclose([found["x"], *found["both"]], [6 * X, X, 6 * X])
    np.testing.assert_array_equal(found["unused"], np.zeros(2, "float32"), strict=True)


def test_a_gradient_of_a_gradient_in_a_value_on_the_way():
    s = jl.scalar("s")
    h = 2 * s
    in_s, in_h = jl.grad(h**3, [s, h])
    second = jl.grad(in_s, s)
    outputs = [jl.grad(in_h, h), jl.grad(in_s, h), jl.grad(second, h), *jl.grad(in_s, [s, h])]
    np.testing.assert_allclose(jl.function([s], outputs)(1.5), [18, 36, 24, 72, 36])
    in_branch = jl.cond(s > 0, lambda: jl.grad(h**3, s), lambda: s)
    with pytest.raises(NotImplementedError, match="as an operand"):
        jl.grad(in_branch, h)


def test_a_constant_is_refused():
    c = jl.constant(2.0)
    with pytest.raises(TypeError, match="inputs, shared variables"):
        jl.grad((c * x).sum(), c)


def test_a_gradient_alone_makes_the_checks():
    f = jl.function([x, i], jl.grad(x[i] * 2, x))
    assert f(X, 1).tolist() == [0, 2, 0, 0]
    with pytest.raises(IndexError, match="index 4"):
        f(X, 4)


def test_a_size_from_an_argument():
    f = jl.function([x, i], jl.grad((jl.eye(i, x.size) @ x**2).sum(), x))
    np.testing.assert_allclose([f(X, 1), f(X, 3)], [2 * X * [1, 0, 0, 0], 2 * X * [1, 1, 1, 0]])


def test_python_code_without_a_pullback_is_refused():
    class Opaque(jl.Op):
        perform = Sine.perform

    with pytest.raises(NotImplementedError, match="no gradient"):
        jl.function([x], jl.grad(Opaque()(x).sum(), x))(X)
    np.testing.assert_allclose(jl.function([x], jl.grad((Opaque()(X) * x).sum(), x))(X), np.sin(X))


def test_a_lowering_that_leaves_jax_is_refused():
    with pytest.raises(TypeError, match="__array__"):
        jl.function([x], jl.grad(jl.lift(lambda v: np.sin(np.asarray(v)))(x).sum(), x))(X)


def test_a_training_loop_needs_only_updates():
    rng = np.random.default_rng(0)
    rows, weights = jl.tensor("rows", "float32", (None, 3)), jl.shared(np.zeros(3, "float32"))
    data = rng.normal(size=(50, 3)).astype("float32")
    loss = ((rows @ weights - data @ np.float32([1, -2, 3])) ** 2).mean()
    step = jl.function([rows], loss, updates={weights: weights - 0.2 * jl.grad(loss, weights)})
    step = pickle.loads(pickle.dumps(step))
    assert [step(data) for _ in range(100)][-1] < 1e-9
    np.testing.assert_allclose(step.state["shared"], [1, -2, 3], 1e-4)


def test_a_custom_derivative_is_used():
    rounded = jax.custom_jvp(lambda v: jnp.round(v))
    rounded.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))
    assert jl.function([x], jl.grad(jl.lift(rounded)(x).sum(), x))(X).tolist() == [1] * 4
