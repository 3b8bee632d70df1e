"""`dtype`, `ndim` and `static_shape`, and the mistakes that raise where a node is built."""

import pickle
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinker as jl

x, w = jl.tensor("x", "float32", (None, 3)), jl.tensor("w", "float32", (3, 4))
i, n = jl.tensor("i", "int64", (None,)), jl.scalar("n", "int64")
GIVEN = [np.ones((5, 3), "float32"), np.ones((3, 4), "float32"), np.array([0, 1, 1, 0, 2]), 2]


@dataclass(frozen=True)
class Own(jl.Op):
    function: object


jl.jax_funcify.register(Own)(lambda op: op.function)


class InPython(jl.Op):
    def __init__(self):
        self.calls = 0

    def perform(self, node, inputs, output_storage):
        self.calls += 1
        output_storage[0][0] = inputs[0].sum(1) > 0


SHAPES = [
    (lambda: x @ w + 1.5, (None, 4)),
    (lambda: x + w.T, (4, 3)),
    (lambda: (x > 0).sum(0), (3,)),
    (lambda: i / 2, (None,)),
    (lambda: x[:1], (None, 3)),
    (lambda: w[None, :2, ::-3], (1, 2, 2)),
    (lambda: x[i, 1], (None,)),
    (lambda: w[w > 0], (None,)),
    (lambda: w.reshape(-1, w.shape[0] * 2), (2, 6)),
    (lambda: jl.zeros((*x.shape, w.size), "int8"), (None, 3, 12)),
    (lambda: jl.eye(n, 3), (None, 3)),
    (lambda: jl.arange(w.shape[1]), (4,)),
    (lambda: jl.concatenate([w, w, np.ones((1, 4))]), (7, 4)),
    (lambda: jl.einsum("...j,jk", x, w), (None, 4)),
    (lambda: jl.pad(x, ((0, 0), (1, 2))), (None, 6)),
    (lambda: jl.linalg.solve(x.T @ x + jl.eye(3), w), (3, 4)),
    (lambda: jl.fft.rfft(x @ w), (None, 3)),
    (lambda: jl.scan(lambda c, row: (c + row @ w, c), jl.zeros(4), x)[1], (None, 4)),
    (lambda: jl.while_loop(lambda c: c.size < 9, lambda c: jl.concatenate([c, c]), w[0]), (None,)),
    (lambda: jl.cond(n > 0, lambda: w, lambda: w[1:]), (None, 4)),
    (lambda: jl.grad(jl.grad((x @ w).sum() ** 2, w).sum(), x), (None, 3)),
    (lambda: jl.squeeze(x[:, :1]).sum(), ()),
    (lambda: Own(jax.nn.relu)(x), (None, 3)),
    (lambda: Own(lambda x: x[:1])(x), (None, 3)),
    (lambda: Own(lambda x: x / len(x))(x), (None, None)),
    (lambda: Own(jnp.eye)(n), (None, None)),
    (lambda: Own(jnp.eye)(3), (3, 3)),
    (lambda: Own(lambda x, i: x * i[:, None])(x, i), (None, 3)),
    (lambda: jl.lift(jnp.unique)(i), (None,)),
    (lambda: jl.lift(jnp.searchsorted)(i, i), (None,)),
    (lambda: jl.stack([w, w])[:, [0, 1, 2], ..., [0]], (3, 2)),
]


@pytest.mark.parametrize(("build", "shape"), SHAPES)
@pytest.mark.halved
def test_the_type_is_that_of_a_call(build, shape):
    y = build()
    assert (y.static_shape, y.ndim) == (shape, len(shape))
    rows = 4 if shape == (4, 3) else 5
    found = jl.function([x, w, i, n], y)(GIVEN[0][:rows], *GIVEN[1:])
    assert y.dtype == found.dtype
    assert all(a in (None, b) for a, b in zip(shape, found.shape, strict=True))


MISTAKES = [
    (lambda: x + w, ValueError),
    (lambda: x @ w.T, ValueError),
    (lambda: x & x, TypeError),
    (lambda: x.sum(2), ValueError),
    (lambda: x.transpose(0, 0), (TypeError, ValueError)),
    (lambda: x.squeeze(1), ValueError),
    (lambda: x.reshape(4), ValueError),
    (lambda: w.reshape(5, -1), ValueError),
    (lambda: w.reshape(2.0, 6), TypeError),
    (lambda: x[:, 3], IndexError),
    (lambda: x[0, 0, 0], IndexError),
    (lambda: x[x], IndexError),
    (lambda: x[w > 0], IndexError),
    (lambda: x[:0.5], TypeError),
    (lambda: jl.zeros(-1), ValueError),
    (lambda: jl.broadcast_to(x, (2, 4)), ValueError),
    (lambda: jl.concatenate([x, w]), ValueError),
    (lambda: jl.stack([x, w]), ValueError),
    (lambda: jl.index_put(i, (0,), x[0, 0]), TypeError),
    (lambda: jl.index_put(x, (i,), w[0]), ValueError),
    (lambda: jl.einsum("ij,kj->ik", x, w), ValueError),
    (lambda: jl.einsum("i->i", x), ValueError),
    (lambda: jl.softmax(x, 2), ValueError),
    (lambda: jl.take(x, x), TypeError),
    (lambda: jl.diag(x[None]), ValueError),
    (lambda: jl.linalg.inv(w), np.linalg.LinAlgError),
    (lambda: jl.linalg.solve(w @ w.T, w.T), ValueError),
    (lambda: jl.fft.rfft(x * 1j), TypeError),
    (lambda: jl.cond(w > 0, lambda: x, lambda: x), ValueError),
    (lambda: jl.cond(n > 0, lambda: x + w, lambda: x @ x[:, :2].T), ValueError),
    (lambda: jl.scan(lambda c, row: (c, row + w), None, x), ValueError),
    (lambda: jl.scan(lambda c, row: (c + row[0], None), n, x), TypeError),
    (lambda: jl.scan(lambda c, _: (c, c), 0, [w, w.T]), ValueError),
    (lambda: jl.grad(x, x), TypeError),
    (lambda: jl.grad(x.sum(), n), TypeError),
    (lambda: jl.grad(i.sum(), x), TypeError),
    (lambda: jl.lift(jnp.dot)(x, w.T), TypeError),
    (lambda: jl.lift(jnp.add)(x, w[0]), (TypeError, ValueError)),
    (lambda: Own(jnp.linalg.inv)(w), ValueError),
]


@pytest.mark.parametrize(("build", "error"), MISTAKES)
def test_a_mistake_raises_where_it_is_made(build, error):
    with pytest.raises(error):
        build()


def test_the_error_names_the_inputs_and_the_line():
    with pytest.raises(ValueError) as caught:
        x + w
    assert "x: float32[?, 3], w: float32[3, 4]" in str(caught.value)
    assert str(caught.value).endswith("x + w")


def wants_seventeen(x):
    if x.shape[0] != 17:
        raise ValueError("not 17 rows")
    return x


@pytest.mark.parametrize(
    "function",
    [wants_seventeen, lambda x: x.reshape(17, 3), lambda x: x.reshape(len(x) // 17, 51)],
)
def test_what_some_lengths_allow_is_no_mistake(function):
    f = jl.function([x], Own(function)(x).sum())
    assert f(np.ones((17, 3), "float32")) == 51


def test_a_branch_that_a_shape_rules_out_is_no_mistake():
    f = jl.function([w], jl.cond(w.shape[0] > 7, lambda: w[7], lambda: w[0]))
    assert f(GIVEN[1]).shape == (4,)


def test_a_known_condition_may_keep_a_carry_narrow():
    def step(carry, row):
        return carry * jl.cond(w.shape[0] > 1, lambda: 0.5, lambda: 2.0), None

    assert jl.function([w], jl.scan(step, w[0, 0], w)[0])(GIVEN[1]) == np.float32(0.125)


def test_a_rank_that_a_value_decides_is_no_ground_for_an_error():
    summed = Own(lambda a, k: jnp.sum(a, tuple(range(int(k)))))(w, n)
    assert jl.function([w, n], summed[:, 0])(GIVEN[1], 0).shape == (3,)


def test_own_ops_may_pass_any_pytree():
    packed = Own(lambda a: {"a": a[0]})(w)
    assert jl.function([w], Own(lambda d: d["a"] + 1)(packed))(GIVEN[1]).tolist() == [2] * 4


def test_what_runs_only_with_64_bits_off_is_no_mistake():
    state = jl.shared(np.zeros(4, "float32"), "state")
    last, _ = jl.scan(lambda c, row: (c + row * jl.ones(4), None), state, w)
    f = jl.function([w], last, updates={state: last + jl.ones(4)})
    with jax.enable_x64(False):
        assert jax.jit(f.apply)(f.state, GIVEN[1])[1]["state"].tolist() == [4] * 4


def test_a_carry_that_grows_has_no_static_length():
    def step(carry, row):
        return jl.concatenate([carry, row]), sum(carry)

    with pytest.raises(TypeError, match="not known yet"):
        jl.scan(step, w[0], w)


def test_building_a_graph_does_not_start_jax():
    code = """
import os, jaxlinker as jl
a = jl.tensor("a", "float64", (None, 2))
y = jl.softmax(jl.linalg.inv(a.T @ a)).sum()
if not os.fork():
    os._exit(round(float(jl.function([a], y)([[1, 0], [0, 2]]))) + 6)
os._exit(os.waitstatus_to_exitcode(os.wait()[1]))"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 7


def test_python_code_runs_only_when_its_type_is_asked():
    op = InPython()
    y = op(x) * 2
    assert op.calls == 0
    assert (y.dtype, y.static_shape) == (np.int64, (None,))


def test_a_lowering_may_be_registered_after_its_node_is_built():
    class Late(jl.Op):
        pass

    y = Late()(x) + 1
    with pytest.raises(TypeError, match="no lowering yet"):
        _ = y.dtype
    jl.jax_funcify.register(Late)(lambda op: jnp.argmax)
    assert (y.dtype, y.ndim) == (np.int64, 0)


def test_a_rank_that_depends_on_the_call_is_not_guessed():
    y = jl.squeeze(x) * 2
    assert y.dtype == np.float32
    with pytest.raises(TypeError, match="rank"):
        _ = y.ndim


def test_types_do_not_depend_on_the_settings_of_jax():
    with jax.enable_x64(False), jax.numpy_dtype_promotion("strict"):
        assert (i.astype("uint16") * np.float64(1) + x[:, 0]).dtype == np.float64


def test_a_deep_graph_from_a_pickle_has_types():
    y = x
    for _ in range(3000):
        y = y * 2
    assert pickle.loads(pickle.dumps(y)).static_shape == (None, 3)


def test_a_shared_variable_keeps_the_lengths_that_it_declares():
    assert jl.shared(np.ones(2)).static_shape == (None,)
    state = jl.shared(np.ones(2), "state", shape=(2,))
    with pytest.raises(ValueError, match="broadcast"):
        state + x
    with pytest.raises(ValueError, match="shape"):
        state.set_value(np.ones(3))
    with pytest.raises(ValueError, match="shape"):
        jl.function([i], [], updates={state: i})([1, 2, 3])
    np.testing.assert_array_equal(state.get_value(), [1, 1])
