"""Random native graphs at several sizes, with poison in all padding, against NumPy."""

import random

import numpy as np
import pytest

from tests.linker import test_random_graphs as graphs
from tests.linker.pad.padding import padding_early, poisoned
from tests.linker.test_random_graphs import follow, real, whole

# Beside the others' steps, some whose sizes follow from lengths and from the argument k.
STEPS = [
    lambda xp, r, a, b, k: a[r.choice([slice(k), slice(k, None), slice(-k, None), slice(1, -1)])],
    lambda xp, r, a, b, k: a[k : k + 2],
    lambda xp, r, a, b, k: a[:: r.choice([-1, 2, -2])],
    lambda xp, r, a, b, k: a[a.shape[0] // 2 :],
    lambda xp, r, a, b, k: a[r.choice([k, 6, -7, k + 3])],
    lambda xp, r, a, b, k: a[1:] * 1 - a[:-1],
    lambda xp, r, a, b, k: xp.concatenate([a[k:], a[:k], b]),
    lambda xp, r, a, b, k: xp.eye(k, a.shape[0], r.choice([0, 1])) @ real(a),
    lambda xp, r, a, b, k: a[..., None] * xp.arange(k),
    lambda xp, r, a, b, k: real(a).T @ real(b),
    lambda xp, r, a, b, k: a.T.reshape(-1),
    lambda xp, r, a, b, k: a[
        xp.argsort(a.reshape(a.shape[0], -1)[:, 0] + xp.arange(a.shape[0]) / 99)
    ],
    lambda xp, r, a, b, k: xp.index_put(real(a), (whole(b),), real(a)[whole(b)], True),
    lambda xp, r, a, b, k: xp.scan(lambda c, _: (c + real(a).sum(), c), 0.5, length=k)[1],
]
ROWS = (9, 12, 10, 11, 14, 8)


def draw_step(r, n_values):
    operands = r.choices(range(n_values), k=2)
    kind = r.random()
    function = r.choice(STEPS if kind < 0.45 else graphs.STEPS)
    return graphs.with_body if kind > 0.92 else function, r.random(), *operands


def take_step(xp, values, step):
    function, *rest = step
    if function not in STEPS:
        return follow(xp, values, step)
    return follow(xp, values, (lambda *args: function(*args, values[3]), *rest))


def compare(seed):
    """Return the history of a graph's compilations."""
    r, rng = random.Random(seed), np.random.default_rng(seed)
    calls = [[*graphs.arguments(rng, n)[:3], rng.integers(2, 7, ())] for n in ROWS]
    recipe = graphs.make_recipe(r, calls[0], draw_step, take_step, 5, range(1, 501))
    f, kept = graphs.build(recipe, calls[0], take_step)
    with poisoned(), padding_early():
        graphs.check_calls(f, kept, recipe, calls, take_step)
    return f._stateful.history


def test_some_graphs_agree_with_numpy_and_are_padded():
    assert all(compare(seed).padded for seed in range(4))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000))
def test_a_random_graph_agrees_with_numpy(seed):
    compare(seed)
