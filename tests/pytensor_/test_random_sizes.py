"""Random PyTensor graphs at several sizes, with poison in all padding, against the Python mode.

Each graph returns its values, and the gradient of a sum over them.
"""

import random

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import jaxlinker.pytensor  # noqa: F401
from tests.linker.pad.padding import padding_early, poisoned


def recurrence(r, v, w, m, i, k):
    options = {"go_backwards": r.random() < 0.3, "return_updates": False}
    start = pt.constant(0.5, dtype="float64")
    return pytensor.scan(lambda x, last, s: pt.tanh(x + s * last), v, start, w.mean(), **options)


def autoregression(r, v, w, m, i, k):
    start = {"initial": pt.specify_shape(v[:2], 2), "taps": [-2, -1]}
    return pytensor.scan(lambda a, b: pt.sin(a - b), None, start, n_steps=k, return_updates=False)


def whitened(r, v, w, m, i, k):
    kernel = pt.exp(-((v[:, None] - v) ** 2)) + pt.eye(v.shape[0])
    if r.random() < 0.5:
        return pt.linalg.solve(kernel, v, assume_a=r.choice(["gen", "pos"]))
    return pt.linalg.solve_triangular(pt.linalg.cholesky(kernel), v, lower=True)


# Each makes a vector of a source of choices, two earlier vectors, and the arguments.
STEPS = [
    lambda r, v, w, m, i, k: pt.log(v**2 + 0.1) * r.choice([w.mean(), w.max(), pt.logsumexp(w)]),
    lambda r, v, w, m, i, k: pt.sqrt(abs(v) + 0.5) / (1 + w.std()) - w.min(),
    lambda r, v, w, m, i, k: pt.special.softmax(v) * v.shape[0],
    lambda r, v, w, m, i, k: pt.switch(v > 0, pt.log1p(abs(v)), w.sum() / 9),
    lambda r, v, w, m, i, k: r.choice([pt.cumsum, pt.diff])(v),
    lambda r, v, w, m, i, k: pt.cumprod(1 + pt.tanh(v) / 9) * pt.prod(1 + pt.tanh(w) / 9),
    lambda r, v, w, m, i, k: pt.sort(v + pt.arange(v.shape[0]) / 77) * pt.arange(v.shape[0]) / 9,
    lambda r, v, w, m, i, k: v[r.choice([slice(k), slice(k, None), slice(-k, None), slice(1, -1)])],
    lambda r, v, w, m, i, k: v[:: r.choice([-1, 2, -2])],
    lambda r, v, w, m, i, k: v * w[r.choice([k, -1, 8, w.shape[0] // 2])],
    lambda r, v, w, m, i, k: pt.concatenate([v, w[k : k + 2], w]),
    lambda r, v, w, m, i, k: r.choice([pt.roll, pt.repeat, pt.tile])(v, 2),
    lambda r, v, w, m, i, k: pt.pad(v, (1, 2), r.choice(["constant", "edge"])),
    lambda r, v, w, m, i, k: v[i] * m[:, 0],
    lambda r, v, w, m, i, k: v[i].inc(m[:, 1]),
    lambda r, v, w, m, i, k: v[:k].set(w.mean()) + v[k:].inc(v[k:] ** 2),
    lambda r, v, w, m, i, k: pt.tanh(m @ v[:3]),
    lambda r, v, w, m, i, k: pt.tanh(pt.outer(v, w)).mean(r.choice([0, 1])),
    lambda r, v, w, m, i, k: pt.sin(pt.outer(v, w)) @ w / 9,
    lambda r, v, w, m, i, k: r.choice([m, m.T])[1:].ravel() * v[0],
    lambda r, v, w, m, i, k: pt.tril(v[:, None] - v).sum(0) / 9 + pt.diagonal(pt.diag(v)),
    lambda r, v, w, m, i, k: pt.full(k, v.mean()) + pt.linspace(0, 1, k),
    lambda r, v, w, m, i, k: pt.concatenate([m[m > -0.5].cumsum() / 9, v]),
    lambda r, v, w, m, i, k: v * pt.exp(m[m[:, 0] > -1]).mean(),
    recurrence,
    autoregression,
    whitened,
]
LENGTHS = ((13, 21), (15, 16), (14, 23), (16, 19), (17, 24))


def outcome(function, given):
    try:
        return function(*given)
    except (IndexError, ValueError, AssertionError) as error:
        return error


def compare(seed):
    """Return the history of a graph's compilations."""
    r, rng = random.Random(seed), np.random.default_rng(seed)
    y, m, i, k = inputs = pt.dvector("y"), pt.dmatrix("m"), pt.lvector("i"), pt.lscalar("k")
    vectors = [m[:, 2], y]
    for _ in range(2):
        vectors.append(r.choice(STEPS)(r, vectors[-1], r.choice(vectors), m, i, k))
    gradients = pt.grad(pt.sin(vectors[-1]).sum(), [y, m], disconnected_inputs="ignore")
    ours, oracle = (
        pytensor.function(inputs, [vectors[-1], *gradients], mode, on_unused_input="ignore")
        for mode in ("JAXLINKER", pytensor.compile.Mode("py", None))
    )
    for rows, n in LENGTHS:
        given = [rng.normal(size=n), rng.normal(size=(rows, 3)), rng.integers(-4, 4, rows)]
        given.append(rng.integers(4, 9))
        if isinstance(expected := outcome(oracle, given), Exception):
            continue  # PyTensor's rewrites may remove the work that fails.
        with poisoned(), padding_early():
            found = ours(*given)
        for result, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-7, atol=1e-9, strict=True)
    return ours.vm.stateful.history


def test_some_graphs_agree_and_are_padded():
    assert all(compare(seed).padded for seed in range(3))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000))
def test_a_random_graph_agrees(seed):
    compare(seed)
