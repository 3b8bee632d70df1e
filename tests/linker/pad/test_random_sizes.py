"""Random native graphs at several sizes, with poison in all padding, against NumPy."""

import random
import re

import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.graph import toposort
from tests.linker import test_random_graphs as graphs
from tests.linker.pad.padding import padding_early, poisoned
from tests.linker.test_random_graphs import ERRORS, NUMPY, constants, follow, real, whole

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


def make_recipe(r, given):
    values, recipe = [*given, *constants(NUMPY)], []
    while len(recipe) < 5:
        operands = r.choices(range(len(values)), k=2)
        kind = r.random()
        function = r.choice(STEPS if kind < 0.45 else graphs.STEPS)
        step = graphs.with_body if kind > 0.92 else function, r.random(), *operands
        try:
            result = take_step(NUMPY, values, step)
        except (*ERRORS, TypeError, NotImplementedError):
            continue
        if result.ndim <= 3 and 0 < result.size <= 500 and np.all(abs(real(result)) < 1e4):
            values.append(result), recipe.append(step)
    return recipe


def take_step(xp, values, step):
    function, *rest = step
    if function not in STEPS:
        return follow(xp, values, step)
    return follow(xp, values, (lambda *args: function(*args, values[3]), *rest))


def compare(seed):
    """Return the history of a graph's compilations."""
    r, rng = random.Random(seed), np.random.default_rng(seed)
    calls = [[*graphs.arguments(rng, n)[:3], rng.integers(2, 7, ())] for n in ROWS]
    recipe = make_recipe(r, calls[0])
    inputs = [jl.tensor(f"x{i}", a.dtype, [None] * a.ndim) for i, a in enumerate(calls[0])]
    values = [*inputs, *constants(jl)]
    for step in recipe:
        values.append(take_step(jl, values, step))
    read = {variable for node in toposort(values) for variable in node.inputs}
    kept = [i for i in range(len(values))[-len(recipe) :] if values[i] not in read]
    f = jl.function(inputs, [values[i] for i in kept])
    for given in calls:
        expected, errors = [*given, *constants(NUMPY)], []
        try:
            for step in recipe:
                try:
                    reached = all(expected[i] is not None for i in step[2:])
                    expected.append(take_step(NUMPY, expected, step) if reached else None)
                except ERRORS as error:
                    expected.append(None), errors.extend(c for c in ERRORS if isinstance(error, c))
        except (TypeError, NotImplementedError):
            continue
        try:
            with poisoned(), padding_early():
                found = f(*given)
        except ERRORS as error:
            assert "size_" not in str(error)
            # NumPy lets an empty mask index an axis of any length, and PyTorch does not.
            if isinstance(error, tuple(errors)) or re.match(
                r"a mask of shape \([^)]*\b0", str(error)
            ):
                continue
            raise
        assert not errors, f"NumPy raises {errors}"
        for i, result in zip(kept, found, strict=True):
            np.testing.assert_allclose(result, expected[i], strict=True, err_msg=f"value {i}")
    return f._stateful.history


def test_some_graphs_agree_with_numpy_and_are_padded():
    assert all(compare(seed).padded for seed in range(4))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000))
def test_a_random_graph_agrees_with_numpy(seed):
    compare(seed)
