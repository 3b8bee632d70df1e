"""A loaded function shares compiled programs between lengths, with the results of each."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.linker.cache import folder
from jaxlinker.linker.export.save import Opened
from tests.linker.pad import test_rules as rules
from tests.linker.pad.padding import padding_early, poisoned

x, i = jl.tensor("x", "float64", (None, None)), jl.scalar("i", "int64")
BOTH = {"x": {0: "rows", 1: "width"}}


def data(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def programs(f):
    """Return how many exact and padded programs have been compiled."""
    history = f._stateful.history
    return history.count - history.padded, history.padded


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    total = jl.shared(0.0, "total")
    outputs = [x.mean(0), x.T.reshape(-1), x[:, i], x[:, :3].max(1)]
    path = tmp_path_factory.mktemp("padded") / "f.jlx"
    f = jl.function([x, i], outputs, updates={total: total + x.sum()})
    with poisoned():
        f.export(path, data(4, 5), 0, symbolic_axes=BOTH)
    return path


@jax.enable_x64(True)
def started(f):
    """Commit the state to its device, as a first call would, so that no signature changes."""
    f.state = jax.device_put(f.state, jax.devices()[0])
    return f


def assert_right(f, a):
    before, expected = f.state["total"], [a.mean(0), a.T.ravel(), a[:, -1], a[:, :3].max(1)]
    for y, z in zip(f(a, -1), expected, strict=True):
        np.testing.assert_allclose(y, z, strict=True)
    np.testing.assert_allclose(f.state["total"], float(before) + a.sum())


@pytest.mark.parametrize("rows", [1, 3])
def test_lengths_share_a_program_and_keep_their_errors(path, rows):
    f = started(pickle.loads(pickle.dumps(jl.load(path))))
    for width in range(10, 30):
        assert_right(f, data(rows, width))
    for width in (10, 20):
        with pytest.raises(IndexError, match=f"index {width} is out of .* with size {width}\\b"):
            f(data(rows, width), width)
    assert programs(f) == (2, 1)


@pytest.mark.slow
def test_several_lengths_vary_down_to_one(path):
    f = jl.load(path)
    for shape in [(n, m) for n in (7, 2, 1, 12) for m in (9, 1, 2, 3, 5, 70)]:
        assert_right(f, data(*shape))
    assert programs(f)[1] > 1


def test_a_restart_finds_the_padded_programs_on_disk(path, monkeypatch):
    monkeypatch.setattr(folder, "MIN_SECONDS", 0)
    for _ in range(2):
        f = started(jl.load(path))
        with padding_early():
            for width in (10, 11):
                assert_right(f, data(2, width))
        assert programs(f) == (1, 1)
        monkeypatch.setattr(jax.stages.Lowered, "compile", None)


def test_each_stage_is_padded(tmp_path):
    jl.function([x], x[x > 0][::-1]).export(tmp_path / "f", data(4, 5), symbolic_batch=True)
    f = jl.load(tmp_path / "f")
    with padding_early():
        for a in (data(rows, 5) for rows in range(5, 15)):
            np.testing.assert_array_equal(f(a), a[a > 0][::-1], strict=True)
    assert programs(f)[1] >= 2 and sum(programs(f)) <= 6


def autocorrelation(a):
    return jax.lax.conv(a[None], a[None], [1], "VALID")


def op_of(function, count=1):
    class Given(jl.Op):
        n_outputs = count

    jl.jax_funcify.register(Given)(lambda op: function)
    return Given()


@pytest.mark.parametrize(
    ("function", "pad", "cause"),
    [
        (autocorrelation, True, "conv_general_dilated has no rule"),
        (jnp.cumprod, False, "exported with pad=False"),
    ],
)
def test_what_cannot_be_padded_runs_exactly(tmp_path, function, pad, cause):
    f = jl.function([x], op_of(function)(x), pad=pad)
    f.export(tmp_path / "f", data(2, 3), symbolic_axes=BOTH)
    f = jl.load(tmp_path / "f")
    with padding_early(), jax.enable_x64(True):
        for a in (data(2, 4), data(2, 5)):
            np.testing.assert_allclose(f(a), function(a), strict=True)
    assert programs(f) == (2, 0) and cause in str(f.explain(a))


@pytest.mark.slow
@pytest.mark.parametrize("name", {**rules.SMOOTH, **rules.OTHERS})
@jax.enable_x64(True)
def test_every_rule_takes_symbolic_capacities(tmp_path, name):
    def flat(*arrays):
        smooth = partial(rules.with_gradient, rules.SMOOTH.get(name))
        return [*jax.tree.leaves(rules.OTHERS.get(name, smooth)(*arrays)), arrays[0]]

    def from_six_on(*call):  # Some of the functions take a few elements for granted.
        [variant] = with_open_axes(*call).variants
        return Opened([variant._replace(limits=dict.fromkeys("nm", (6, None)))])

    example, axes = rules.arrays(12, 17), {0: {0: "n"}, 1: {0: "m"}, 2: {0: "n"}}
    inputs = [jl.tensor(None, a.dtype.name, (None, *a.shape[1:])) for a in example]
    f = jl.function(inputs, list(op_of(flat, len(jax.eval_shape(flat, *example)))(*inputs)))
    with_open_axes, f._with_open_axes = f._with_open_axes, from_six_on
    with poisoned():
        f.export(tmp_path / "f", *example, symbolic_axes=axes, platforms="cpu")
    f = jl.load(tmp_path / "f")
    with padding_early():
        for given in (example, rules.arrays(10, 13), rules.arrays(14, 22)):
            for y, z in zip(f(*given), jax.jit(flat)(*given), strict=True):
                np.testing.assert_allclose(y, z, rtol=1e-9, atol=1e-11, strict=True)
    assert programs(f) == (1, 1)
