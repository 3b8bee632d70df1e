"""Scan, against PyTensor's Python mode."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Op
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.utils import until

import jaxlinker as jl
from jaxlinker.pytensor import link

PYTHON = Mode("py", None)
VECTOR = np.random.default_rng(0).normal(size=14)


def scan(step, *args, **kwargs):
    return pytensor.scan(step, *args, return_updates=False, **kwargs)


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.asarray(got), wanted, rtol=1e-9, atol=1e-12, strict=True)


def compare(inputs, outputs, *calls, mode="JAXLINKER"):
    ours, reference = (pytensor.function(inputs, outputs, mode=m) for m in (mode, PYTHON))
    for args in calls:
        assert_same(ours(*args), reference(*args))


def compare_traced(inputs, cost, *calls):
    """Compare a cost and its gradient in the first input under ``jax.jit``."""
    reference = pytensor.function(inputs, [cost, pt.grad(cost, inputs[0])], mode=PYTHON)
    with jax.enable_x64(True):
        ours = jax.jit(jax.value_and_grad(link(inputs, cost).jax_fn))
        for args in calls:
            assert_same(ours(*args), reference(*args))


def newton(target, n_steps=50):
    def step(guess, value):
        better = 0.5 * (guess + value / guess)
        return better, until(abs(better - guess) < 1e-8)

    return scan(step, outputs_info=np.float64(1), non_sequences=target, n_steps=n_steps)


def every_tap(x):
    def step(before, now, far, near, level, rate):
        return pt.sin(far) + near * now, rate * level + before, pt.stack([near, level * now])

    history = {"initial": x[:3], "taps": [-3, -1]}
    return scan(step, {"input": x, "taps": [-1, 0]}, [history, x[0], None], x[1])


def long_taps(x):
    history = {"initial": x[:10], "taps": [-10, -1]}
    return [scan(lambda far, near: pt.tanh(far * near + 1), outputs_info=history, n_steps=13)]


def nested(x):
    def outer(v, total):
        return scan(lambda w, s, v: pt.sin(s + w * v), x[:4], total, v)[-1]

    return [scan(outer, x, x[0])]


LOOPS = {
    "every tap": every_tap,
    "last rows": lambda x: [y[-k:] for y, k in zip(every_tap(x), (5, 2, 3))],
    "last row": lambda x: [y[-1] for y in every_tap(x)],
    "long taps": long_taps,
    "nested": nested,
    "arithmetic": lambda x: [scan(lambda v, s: 0.5 * s * v + v, x, x[0])],
    "backwards": lambda x: [scan(lambda v, s: pt.cos(s) * v, x, x[0], go_backwards=True)],
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.halved
def test_values_and_both_gradients(name):
    x = pt.dvector("x")
    outputs = LOOPS[name](x)
    cost = sum((y**2).sum() for y in outputs)
    compare([x], [*outputs, pt.grad(cost, x)], [VECTOR])
    compare_traced([x], cost, [VECTOR])


def test_truncated_buffers_keep_their_last_rows():
    x = pt.dvector("x")
    compare([x], LOOPS["last rows"](x), [VECTOR], [VECTOR[:4]])


def test_truncated_gradient():
    x = pt.dvector("x")
    path = scan(lambda v, s: pt.sin(s * v), x, x[0], truncate_gradient=3)
    compare([x], [pt.grad(path.sum(), x)], [VECTOR])


def test_second_derivative():
    x = pt.dscalar("x")
    slope = pt.grad(scan(pt.sqr, outputs_info=x, n_steps=3)[-1], x)
    assert_same(link([x], [pt.grad(slope, x)])(0.9), [np.float64(56 * 0.9**6)])


def test_symbolic_and_zero_steps():
    x, n = pt.dvector("x"), pt.lscalar("n")
    path, mapped = scan(lambda s: (pt.cos(s), s[:2]), outputs_info=[x, None], n_steps=n)
    compare([x, n], [path, mapped], [VECTOR, 1], [VECTOR, 4])
    f = link([x, n], [path, mapped])
    assert [y.shape for y in f(VECTOR, 0)] == [(0, 14), (0, 2)]
    with pytest.raises(IndexError, match="-1 steps"):
        f(VECTOR, -1)


def test_a_traced_number_of_steps():
    x, n = pt.dscalar("x"), pt.lscalar("n")
    path, mapped = scan(lambda s: (pt.cos(s), s * s), outputs_info=[x, None], n_steps=n)
    compare_traced([x, n], path[-1] + mapped[-1], [0.3, 1], [0.3, 7])


def test_inner_steps_from_an_outer_sequence():
    x, counts = pt.dscalar("x"), pt.lvector("counts")
    ends = scan(lambda n, x: scan(pt.cos, outputs_info=x, n_steps=n)[-1], counts, None, x)
    compare([x, counts], [ends], [0.3, [2, 5, 1]])


def test_a_sequence_that_is_too_short():
    x, n = pt.dvector("x"), pt.lscalar("n")
    f = link([x, n], scan(lambda v, s: s + v, x, np.float64(0), n_steps=n))
    assert_same([f(VECTOR, 3)], [VECTOR[:3].cumsum()])
    with pytest.raises(ValueError, match="too short for 20 steps"):
        f(VECTOR, 20)


def test_growing_window():
    x = pt.dvector("x")
    means = scan(lambda i, v: v[:i].mean(), pt.arange(1, 5), None, x)
    compare([x], [means, pt.grad(means.sum(), x)], [VECTOR])
    compare_traced([x], (means**2).sum(), [VECTOR])


def test_window_that_ends_at_a_carried_counter():
    x = pt.dvector("x")
    _, sums = scan(lambda i, v: (i + 1, v[:i].sum()), None, [np.int64(1), None], x, n_steps=3)
    compare([x], [sums], [VECTOR])
    with jax.enable_x64(True):
        assert_same([jax.jit(link([x], sums).jax_fn)(VECTOR)], [VECTOR[:3].cumsum()])


def test_shapes_from_data_inside():
    x = pt.dmatrix("x")
    compare([x], [scan(lambda row: pt.sort(row[row > 0])[0], x)], [[[3, -1, 2], [-1, -2, 5]]])


def test_a_state_may_not_change_its_shape():
    x = pt.dvector("x")
    f = link([x], scan(lambda s: pt.concatenate([s, s]), outputs_info=x, n_steps=3))
    with pytest.raises(ValueError, match="started with shape"):
        f(VECTOR)


def test_while_trace_and_symbolic_gradient():
    x = pt.dscalar("x")
    compare([x], [newton(x), pt.grad(newton(x)[-1], x)], [2.0], [900.0])


def test_while_with_sequences_and_taps():
    x = pt.dvector("x")

    def step(v, far, near):
        return [far + near * v, v * far], until(v > 1)

    outputs = scan(step, x, [{"initial": x[:2], "taps": [-2, -1]}, None])
    compare([x], outputs, [VECTOR], [-abs(VECTOR)], [VECTOR + 5])
    compare([x], [y[-2:] for y in outputs], [VECTOR])
    compare_traced([x], outputs[0].sum() + outputs[1][-1], [VECTOR])


@pytest.mark.parametrize(
    "use", [lambda y: y[-1], lambda y: y[-2] * y.shape[0] + y[1] + pt.log(y[1:-1] - 1).sum()]
)
def test_while_under_jit_and_grad(use):
    x = pt.dscalar("x")
    compare_traced([x], use(newton(x)), [2.0], [900.0])


def test_while_with_a_huge_bound_is_differentiated_under_vmap():
    x = pt.dscalar("x")
    targets = np.array([2.0, 900.0])
    with jax.enable_x64(True):
        f = link([x], newton(x, n_steps=60000)[-1]).jax_fn
        assert "scan" not in str(jax.make_jaxpr(f)(2.0))
        assert_same([jax.jit(jax.vmap(jax.grad(f)))(targets)], [0.5 / np.sqrt(targets)])


def test_a_while_trace_cannot_leave_a_jit():
    x = pt.dscalar("x")
    with jax.enable_x64(True), pytest.raises(jl.TracedValueError):
        jax.jit(link([x], newton(x)).jax_fn)(2.0)


@pytest.mark.parametrize("stops", [False, True])
def test_checks_inside(stops):
    x = pt.dvector("x")

    def step(v, total):
        total += CheckAndRaise(KeyError, "negative")(v, v >= 0)
        return (total, until(total > 5)) if stops else total

    f = link([x], scan(step, x, np.float64(0))[-1])
    assert float(f([1.0, 2.0, 3.0])) == 6
    with pytest.raises(KeyError, match="negative"):
        f([1.0, -2.0, 3.0])
    if stops:
        assert float(f([6.0, -2.0, 3.0])) == 6


class Double(Op):
    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(2 * inputs[0])

    def pullback(self, inputs, outputs, cotangents):
        return [2 * cotangents[0]]


@pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")
@pytest.mark.parametrize("stops", [False, True])
def test_foreign_op_inside(stops):
    x = pt.dvector("x")

    def step(s):
        return (Double()(s), until(s.sum() > 10)) if stops else Double()(s)

    path = scan(step, outputs_info=x, n_steps=6)
    compare([x], [path], [[1.0, 2.0]])
    compare_traced([x], (path[-1] ** 2).sum(), [np.array([1.0, 2.0])])


def test_draws_inside_differ_by_step_and_by_call():
    def step(total, rng):
        rng, noise = pt.random.normal(rng=rng, return_next_rng=True)
        return total + noise, rng

    rng = pytensor.shared(np.random.default_rng(0))
    walk, last = scan(step, outputs_info=[np.float64(0), rng], n_steps=2000)
    f = pytensor.function([], pt.diff(walk), updates={rng: last}, mode="JAXLINKER")
    first, second = f(), f()
    assert abs(first.std() - 1) < 0.1
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    rng.set_value(np.random.default_rng(0))
    np.testing.assert_array_equal(f(), first)
