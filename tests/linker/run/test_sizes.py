"""Which calls get exact programs, which get padded ones, and what failing to pad may cost."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.graph import Graph
from jaxlinker.linker.plan.lower import Varying
from jaxlinker.linker.run import sizes
from jaxlinker.linker.run.stateful import StatefulGraph

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinker.RecompileWarning")
x, y = jl.tensor("x", "float64", (None,)), jl.tensor("y", "float64", (None,))


def programs(f):
    """Return how many exact and padded programs have been compiled."""
    history = f._stateful.history
    return history.count - history.padded, history.padded


def counting_symbolic_traces(lowering):
    """Return a function of one Op with this lowering, and a list that each such trace adds to."""
    traces = []

    class Counted(jl.Op):
        pass

    def counted(x):
        if not isinstance(x.shape[0], int):
            traces.append(x.shape)
        return lowering(x)

    jl.jax_funcify.register(Counted)(lambda op: counted)
    f = jl.function([x], Counted()(x))
    traces.clear()  # Building the node has traced it too.
    return f, traces


def test_the_third_size_is_padded():
    n = jl.scalar("n", "int64")
    by_length, by_value = jl.function([x], x.sum()), jl.function([n], jl.ones(n).sum())
    for size in range(10, 30):
        assert float(by_length(np.ones(size))) == float(by_value(size)) == size
    assert programs(by_length) == programs(by_value) == (2, 1)


def test_a_size_that_stays_becomes_exact_and_the_next_must_stay_longer(monkeypatch):
    monkeypatch.setattr(sizes, "STREAK", 3)
    f = jl.function([x], x.sum())
    for lengths, exact in [([8, 9, *[10, 11] * 5], 2), ([12] * 4, 3), ([13] * 6, 3), ([13], 4)]:
        assert [float(f(np.ones(n))) for n in lengths] == lengths
        assert programs(f) == (exact, 1)


def test_invalid_sizes_do_not_count():
    f = jl.function([x, y], (x + y).sum())
    for n in range(10, 16):
        with pytest.raises(ValueError):
            f(np.ones(n), np.ones(2 * n))
        assert float(f(np.ones(n), np.ones(n))) == 2 * n
    assert programs(f) == (2, 1) and f._stateful.history.unpadded is None


@pytest.mark.parametrize(
    ("lowering", "n_traces", "cause"),
    [(lambda x: x / len(x), 3, "symbolic sizes"), (jnp.fft.fft, 1, "fft has no rule")],
)
def test_failures_to_pad_are_seldom_repeated(monkeypatch, lowering, n_traces, cause):
    monkeypatch.setattr(sizes, "TRACED_MISSES", 4)
    f, traces = counting_symbolic_traces(lowering)
    for n in range(10, 19):
        np.testing.assert_allclose(f(np.ones(n)), lowering(np.ones(n)), atol=1e-5)
    assert len(traces) == n_traces and programs(f) == (9, 0)
    assert cause in str(f.explain(np.ones(10)))


def test_padding_starts_late_if_the_first_traces_fail(monkeypatch):
    monkeypatch.setattr(sizes, "TRACED_MISSES", 4)
    f, _ = counting_symbolic_traces(lambda x: x / len(x) if x.shape[0] < 15 else x)
    for n in range(10, 30):
        f(np.ones(n))
    assert programs(f) == (7, 1)


@pytest.mark.parametrize(("weights", "count"), [(0, 3), (2**24, 1)])
def test_a_size_known_to_vary_gets_the_room_that_the_weights_pay_for(weights, count):
    rows = jl.tensor("rows", "float32", (None, 2**16))
    pad = Varying({rows: ["batch", None]}, weights)
    graph = StatefulGraph(Graph([rows], [(rows + 1).max(axis=1)]), pad=pad)
    for n in (5, 41, 101):
        [found] = graph.run([np.ones((n, 2**16), "float32")])
        assert found.tolist() == [2] * n
    assert graph.history.count == graph.history.padded == count


def test_a_wide_program_stands_in_until_its_waste_pays_for_a_tighter_one():
    rows = jl.tensor("rows", "float32", (None, 2**16))
    graph = StatefulGraph(
        Graph([rows], [(rows + 1).max(axis=1)]), pad=Varying({rows: ["n", None]}, 0)
    )
    counts = []
    for n in [200] + [130, 131] * 5:
        [found] = graph.run([np.full((n, 2**16), n, "float32")])
        assert found.tolist() == [n + 1] * n
        counts.append(graph.history.padded)
    assert (counts[:2], counts[-1], graph.history.count) == ([1, 1], 2, 2)
