"""Slices that slide along an array in a Scan."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import jaxlinker.pytensor
from tests.pytensor_.compare import compare, compare_transformed

X = np.random.default_rng(0).normal(size=(6, 5))


def renewal(x):
    def step(t, cases):
        return cases[t].inc(pt.tanh(cases[t - 2 : t] @ np.array([0.3, 0.6])))

    return pytensor.scan(step, pt.arange(2, x.shape[0]), x, return_updates=False)[-1]


def test_the_program_does_not_grow_with_the_steps():
    x = pt.dvector("x")
    f = jaxlinker.pytensor.link([x], pt.grad(renewal(x).sum(), x))
    with jax.enable_x64(True):
        short, long = (len(jax.make_jaxpr(f.jax_fn)(np.ones(n)).eqns) for n in (20, 40))
    assert short == long


def test_reads_and_writes_with_bounds_of_every_kind():
    x, starts, stops = pt.dmatrix("x"), pt.lvector("starts"), pt.lvector("stops")

    def step(a, b, x):
        written = x[a:b, 1].inc(2 * x[a:b, 0])[:, b:a:-1].set(x[:, b:a:-1].cumsum(axis=1))
        return written, (x[a:b, a:b] ** 2).sum()

    outputs = pytensor.scan(step, [starts, stops], [x, None], return_updates=False)
    alike, unlike = ([0, -4, 1], [2, -2, 3]), ([0, 3, 4], [1, 9, 2])
    compare([x, starts, stops], outputs, [X, *alike], [X, *unlike])


@pytest.mark.slow
def test_under_transformations():
    compare_transformed(renewal, X[:, 0])
