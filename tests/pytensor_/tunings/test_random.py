"""Random sums over long vectors, rewritten with and without the tunings."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph import FunctionGraph

import jaxlinker.pytensor  # noqa: F401  (importing registers the mode)

N = 300


def random_vector(rng, p):
    group, other = rng.integers(-6, 6, N), rng.integers(3, size=N)
    data = [rng.normal(size=N), rng.normal(size=N), rng.integers(1, 5, N), rng.random(N) < 0.5]
    design = rng.normal(size=(N, 2))
    leaves = [
        lambda: p[rng.integers(12)],
        lambda: p[:6][group],
        lambda: p[6:9][other],
        lambda: p.reshape((6, 2))[group, other % 2],
        lambda: design @ p[9:11],
        lambda: (design * p.reshape((6, 2))[group]).sum(1),
        *(lambda x=x: pt.constant(x) * np.float64(1) for x in data),
    ]
    forms = [
        *[lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b] * 2,
        lambda a, b: (a - b) ** 2,
        lambda a, b: -a / (1 + b**2),
        lambda a, b: a / pt.exp(p[11]),
        lambda a, b: pt.sin(a),
        lambda a, b: pt.switch(p[0] > 0, a, b),
        lambda a, b: pt.switch(data[3], pt.softplus(a), pt.softplus(-a)),
        lambda a, b: pt.sigmoid(-a) * b,
    ]

    def grow(depth):
        if depth == 0 or rng.random() < 0.15:
            return leaves[rng.integers(len(leaves))]()
        return forms[rng.integers(len(forms))](grow(depth - 1), grow(depth - 1))

    return grow(rng.integers(1, 4)) + np.zeros(N)


def plain(inputs, outputs, point):
    return pytensor.function(inputs, outputs, Mode("py", None), on_unused_input="ignore")(point)


def evaluate(p, outputs, point):
    fgraph = FunctionGraph([p], outputs, clone=True)
    get_mode("JAXLINKER").optimizer.rewrite(fgraph)
    return plain(fgraph.inputs, fgraph.outputs, point)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(i, marks=pytest.mark.slow) for i in range(8, 300))]
)
def test_tunings_keep_the_value(seed):
    rng = np.random.default_rng(seed)
    p, point = pt.tensor("p", shape=(12,)), rng.normal(size=12)
    vector = random_vector(rng, p)
    cost = vector.sum()
    outputs = [cost, pt.grad(cost, p, disconnected_inputs="ignore"), vector.max()]
    with pytensor.config.change_flags(on_opt_error="raise"):
        found = evaluate(p, outputs, point)
    wanted = plain([p], outputs, point)
    for got, want in zip(found, wanted):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9, strict=True)
