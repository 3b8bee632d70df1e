"""Tunings of work on many rows: each changes the graph, and keeps the plain graph's results."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph import FunctionGraph
from pytensor.raise_op import CheckAndRaise

from jaxlinker import pickles
from jaxlinker.pytensor import link
from jaxlinker.pytensor.tunings.gathered_products import GatheredProducts

N = 600
RNG = np.random.default_rng(0)
X, DESIGN = RNG.normal(size=N), RNG.normal(size=(N, 3))
BATCH = RNG.normal(size=(2, 300)) / 20
GROUP, CHOICE = RNG.integers(9, size=N), RNG.integers(3, size=N)
CENSORED = np.arange(N) % 6 == 0
EVENTS = RNG.poisson(0.05, (N, 12))
EXPOSURE = RNG.random((N, 12)) * ((EVENTS > 0) | (RNG.random((N, 12)) < 0.5))
POINT = RNG.normal(size=300)
USER, ITEM = np.sort(RNG.integers(55, size=N)), RNG.integers(-40, 40, size=N)
PLAIN = Mode("py", None)
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tunings for the CPU")


@pytest.fixture(autouse=True)
def rewrites_may_not_fail():
    with pytensor.config.change_flags(on_opt_error="raise"), jax.enable_x64(True):
        yield


def made(op, *shape):
    """Return whether a graph has an Op whose name starts so, with a result of this shape."""
    return lambda fgraph: any(
        str(node.op).startswith(op) and (not shape or node.outputs[0].type.shape == shape)
        for node in fgraph.apply_nodes
    )


def lacks(op, *shape):
    return lambda fgraph: not made(op, *shape)(fgraph)


def counts_times_log(counts, x):
    log = pt.log(x)
    return pt.switch(pt.eq(log, -np.inf) & (counts <= 0), 0, counts * log)


def events(p):
    rate = EXPOSURE * pt.exp(p[0] * X)[:, None] * pt.exp(p[1:13])
    return (counts_times_log(EVENTS, rate) - rate).sum()


def censored(p):
    hazard = pt.exp(p[0] * X + p[1:10][GROUP])
    seen = CheckAndRaise(ValueError, "too small")(pt.sin(hazard) - hazard, p[0] > -9)
    return pt.switch(CENSORED, pt.arctan(hazard), seen).sum()


def utilities(p):
    return pt.stack([p[i] * DESIGN[:, i] for i in range(3)]).T


def softmax(p):
    x = utilities(p)
    return (pt.special.softmax(x, axis=1) ** 2 + DESIGN * pt.special.log_softmax(x, axis=-1)).sum()


def slopes(p):
    return ((X - (p[:27].reshape((9, 3))[GROUP] * DESIGN).sum(1)) ** 2).sum()


def factors(p):
    users, items = p[:180].reshape((60, 3)), p[180:].reshape((40, 3))
    return pt.sin((users[USER] * items[ITEM]).sum(-1) - X).sum()


def wide_slopes(p):
    return pt.sin((EXPOSURE * p[:108].reshape((9, 12))[GROUP]).sum(1)).sum()


def short_logistic(p):
    eta = p[0] * X[:40]
    return pt.switch(CENSORED[:40], -pt.softplus(-eta), -pt.softplus(eta)).sum()


# By tuning: a cost, and what holds of its graph only if the tuning ran.
CASES = {
    "compare_arguments": (
        lambda p: pt.switch(pt.all(pt.exp(p[0] * X) > 0), p[1] ** 2, -np.inf),
        lacks("Exp", N),
    ),
    "keep_softmax_whole": (softmax, lacks("Max")),
    "pair_rows": (factors, made("GatheredProducts")),
    "pair_rows, with a design": (wide_slopes, made("GatheredProducts")),
    "pair_rows, with a narrow design": (slopes, made("GatheredProducts")),
    "pick_columns_by_mask": (
        lambda p: pt.cos(pt.sin(utilities(p)).cumsum(1)[np.arange(N), CHOICE]).sum(),
        lacks("AdvancedSubtensor"),
    ),
    "share_logistic_exponentials": (short_logistic, made("Logistics")),
    "skip_logarithms_of_zero_counts": (events, made("Log", np.count_nonzero(EVENTS))),
    "split_sliced_vectors": (
        lambda p: p[0] * pt.sin(p[2:280]).sum() + p[5] * p[-4:].prod() + pt.cos(p[270:290]).sum(),
        made("Slices"),
    ),
    "store_designs_by_column": (lambda p: pt.sin(DESIGN @ p[:3]).sum(), made("Dot", 1, N)),
    "sum_branches_apart": (censored, made("Arctan", N // 6)),
    "transpose_tall_matrices": (events, lacks("Mul", N, 12)),
}


def rewritten(p, value, *excluded):
    fgraph = FunctionGraph([p], [value], clone=True)
    get_mode("JAXLINKER").excluding(*excluded).optimizer.rewrite(fgraph)
    return fgraph


@pytest.mark.parametrize("name", CASES)
def test_a_tuning_changes_the_graph(name):
    (cost, is_tuned), p = CASES[name], pt.tensor("p", shape=POINT.shape)
    assert is_tuned(rewritten(p, cost(p)))
    assert not is_tuned(rewritten(p, cost(p), f"jaxlinker_{name.partition(',')[0]}"))


@pytest.mark.parametrize("name", CASES)
def test_values_and_both_kinds_of_gradient(name):
    p = pt.tensor("p", shape=POINT.shape)
    value = CASES[name][0](p)
    outputs = [value, pt.grad(value, p)]
    # The plain gradient of a count's term is NaN where the rate is zero.
    mode = Mode("py", "fast_run").excluding("fusion") if CASES[name][0] is events else PLAIN
    wanted = pytensor.function([p], outputs, mode=mode)(POINT)
    assert np.isfinite(wanted[1]).all()
    for ours in (link([p], outputs), jax.jit(jax.value_and_grad(link([p], value).jax_fn))):
        for got, want in zip(ours(POINT), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-10, atol=1e-10, strict=True)


def test_zero_counts_keep_what_is_not_finite():
    x, counts = pt.tensor("x", shape=(N,)), np.r_[np.zeros(5), np.ones(5), np.zeros(N - 10)]
    point, terms = np.resize([0, -1, np.inf, np.nan, 2], N), counts_times_log(counts, x)
    assert made("Log", 5)(rewritten(x, terms))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(link([x], terms)(point), terms.eval({x: point}, mode=PLAIN))


def test_a_branch_on_its_own_rows_keeps_its_check():
    p = pt.tensor("p", shape=POINT.shape)
    with pytest.raises(ValueError, match="too small"):
        link([p], censored(p))(np.r_[-10, POINT[1:]])


def test_a_category_out_of_range_still_fails():
    x = pt.tensor("x", shape=DESIGN.shape)
    with pytest.raises(IndexError):
        link([x], x[np.arange(N), CHOICE + 1])(DESIGN)


def test_gathered_products_have_every_derivative():
    def plain(p):
        users, items = p[:180].reshape((60, 3)), p[180:].reshape((40, 3))
        return jax.numpy.sin((users[USER] * items[ITEM]).sum(-1) - X).sum()

    def derivatives(f):
        slope = jax.grad(f)
        curvature = jax.grad(lambda p: slope(p) @ POINT)(POINT)
        return *jax.jvp(slope, (POINT,), (POINT,)), curvature, jax.vmap(slope)(BATCH)

    p = pt.tensor("p", shape=POINT.shape)
    ours = link([p], factors(p)).jax_fn
    for got, want in zip(*(jax.jit(derivatives, static_argnums=0)(f) for f in (ours, plain))):
        np.testing.assert_allclose(got, want, rtol=1e-10, atol=1e-10)


def test_gathered_products_keep_nan_where_it_belongs():
    design, x = np.where(CENSORED[:, None], np.nan, EXPOSURE), pt.tensor("x", shape=(9, 12))
    products = (x[GROUP] * design).sum(1)
    hidden = pt.switch(CENSORED, 0, products).sum()
    assert made("GatheredProducts")(rewritten(x, hidden))
    wanted = np.zeros((9, 12))
    np.add.at(wanted, GROUP, np.nan_to_num(design))
    np.testing.assert_allclose(jax.grad(link([x], hidden).jax_fn)(wanted), wanted)
    np.testing.assert_array_equal(np.isnan(link([x], products)(wanted)), CENSORED)
    with pytest.raises(IndexError):
        link([x], (x[GROUP + 1] * design).sum(1))(wanted)


def test_gathered_products_keep_their_released_pickle_label():
    assert pickles.label_of(GatheredProducts) == "pytensor: PairedRows"


def test_softmax_at_the_edges():
    x = pt.tensor("x", shape=(N, 2))
    point = np.resize(
        [[0, 1], [-np.inf, 2], [-np.inf] * 2, [np.inf, 0], [np.nan, 0], [1e4, 0]], (N, 2)
    )
    outputs = [pt.special.softmax(x, axis=1), pt.special.log_softmax(x, axis=1)]
    for got, function in zip(link([x], outputs)(point), (jax.nn.softmax, jax.nn.log_softmax)):
        np.testing.assert_allclose(got, function(point), rtol=1e-14)


@pytest.mark.parametrize("length", [0, 2, 7, 300])
def test_slices_of_a_vector_of_undeclared_length(length):
    x, point = pt.dvector("x"), POINT[:length]
    keys = [np.s_[:1], np.s_[1:280], np.s_[3:5], np.s_[-3:], np.s_[6:2]]
    for got, key in zip(link([x], [x[key] for key in keys])(point), keys, strict=True):
        np.testing.assert_array_equal(got, point[key], strict=True)
    total = link([x], sum((x[key] ** 2).sum() for key in keys)).jax_fn
    wanted = jax.grad(lambda x: sum((x[key] ** 2).sum() for key in keys))(point)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(point), wanted)
