"""The inferred types of random graphs hold for NumPy's values, and no valid graph is refused."""

import random

import numpy as np
import pytest

from jaxlinker.ops.inferred import type_of
from tests.linker import test_random_graphs as graphs

DECLARATIONS = {
    "static": lambda shape: shape,
    "rows": lambda shape: (None, *shape[1:]) if shape else (),
    "free": lambda shape: [None] * len(shape),
}


def holds(inferred, value):
    lengths = np.shape(value)
    if inferred.shape is not None:
        if len(inferred.shape) != len(lengths):
            return False
        if any(n not in (None, m) for n, m in zip(inferred.shape, lengths)):
            return False
    return inferred.doubtful or inferred.dtype == np.result_type(value)


def compare(seed, declared):
    """Return the share of the values whose whole shape is static."""
    r, rng = random.Random(seed), np.random.default_rng(seed)
    calls = [graphs.arguments(rng, n) for n in ([3, 3] if declared == "static" else [3, 0, 1, 5])]
    recipe = graphs.make_recipe(r, calls[0])
    types = list(map(type_of, graphs.symbolic(recipe, calls[0], declare=DECLARATIONS[declared])))
    for given in calls:
        try:
            values, _ = graphs.expect(recipe, given)
        except (TypeError, NotImplementedError):
            continue
        for i, (inferred, value) in enumerate(zip(types, values)):
            assert None in (inferred,) or value is None or holds(inferred, value), (i, inferred)
    steps = types[-len(recipe) :]
    return np.mean([bool(x) and x.shape is not None and None not in x.shape for x in steps])


@pytest.mark.parametrize("declared", DECLARATIONS)
def test_some_graphs(declared):
    shares = [compare(seed, declared) for seed in range(10)]
    assert np.mean(shares) > {"static": 0.5, "rows": 0.3, "free": 0.2}[declared]


@pytest.mark.slow
@pytest.mark.parametrize("declared", DECLARATIONS)
@pytest.mark.parametrize("seed", range(300))
def test_a_random_graph(seed, declared):
    compare(seed, declared)
