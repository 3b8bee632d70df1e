"""Generators as state and as arguments, draws in loops, and variables that users define."""

import copy
import pickle
import subprocess
import sys

import jax
import numpy as np
import pymc as pm
import pymc.dims
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.random import basic as ptr
from pytensor.tensor.random.op import default_rng
from scipy import stats

import jaxlinker as jl
import jaxlinker.pytensor
from jaxlinker.pytensor.generators import from_key, to_key
from tests.pytensor_.compare import REFERENCE, compile_natively

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

KINDS = [np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64]


def sampler(generator, mode="JAXLINKER"):
    following, draw = ptr.normal(rng=generator, return_next_rng=True)
    return pytensor.function([], draw, updates={generator: following}, mode=mode)


def draws(function, count=3):
    return [float(function()) for _ in range(count)]


def in_a_loop(op, *params, steps):
    def step(generator):
        return op(*params, rng=generator, return_next_rng=True)

    generator = pytensor.shared(np.random.default_rng(0))
    following, trace = pytensor.scan(
        step, outputs_info=[generator, None], n_steps=steps, return_updates=False
    )
    return pytensor.function([], trace, updates={generator: following}, mode="JAXLINKER")


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_follows_from_the_whole_state(kind):
    generator, keys = np.random.Generator(kind(0)), []
    for _ in range(5):
        keys.append(tuple(to_key(generator)))
        assert tuple(to_key(copy.deepcopy(generator))) == keys[-1]
        generator.random(dtype="float32")  # Half a word, which some keep in a buffer.
    assert len(set(keys)) == 5

    made = from_key(keys[0], generator)
    assert type(made.bit_generator) is kind
    assert pickle.loads(pickle.dumps(made)).random() == made.random()
    others = [from_key(keys[0]), from_key(keys[1]), *made.spawn(2), *made.spawn(1)]
    assert len({other.random() for other in others}) == 5


def test_reseeding_repeats_the_draws_of_every_bit_generator():
    generator = pytensor.shared(np.random.default_rng())
    f, seen = sampler(generator), set()
    for kind in KINDS:
        generator.set_value(np.random.Generator(kind(0)))
        first = draws(f)
        assert type(generator.get_value().bit_generator) is kind
        generator.set_value(np.random.Generator(kind(0)))
        assert draws(f) == first
        seen.update(first)
    assert len(seen) == 15
    assert stats.kstest(draws(f, 1000), "norm").pvalue > 1e-5


def test_functions_on_one_generator_draw_differently():
    generator = pytensor.shared(np.random.default_rng(0))
    functions = [sampler(generator, mode) for mode in ("JAXLINKER", REFERENCE, "JAXLINKER")]
    assert len({x for f in functions * 2 for x in draws(f)}) == 18


def test_a_pickled_function_goes_on_from_the_same_state():
    f = sampler(pytensor.shared(np.random.default_rng(0)))
    f()
    assert draws(pickle.loads(pickle.dumps(f))) == draws(f)


def test_a_generator_as_argument_and_result():
    given = pt.random.rng("given")
    f = compile_natively([given], list(ptr.normal(rng=given, return_next_rng=True)))
    for kind in KINDS:
        generator = np.random.Generator(kind(0))
        following, first = f(generator)
        assert type(following.bit_generator) is kind
        assert f(generator)[1] == first != f(following)[1]
        assert generator.random() == np.random.Generator(kind(0)).random()


def test_a_generator_made_from_a_seed():
    seed = pt.lvector("seed")
    f = compile_natively([seed], ptr.uniform(rng=default_rng(seed)))
    assert f([1, 2]) == f([1, 2])
    assert len({float(f(pair)) for pair in ([1, 2], [2, 1], [1 + 2**32, 2])}) == 3
    with pytest.raises(ValueError, match="negative"):
        f([-1, 2])


def test_draws_in_a_chain_are_independent():
    generator, columns = pytensor.shared(np.random.default_rng(0)), []
    for _ in range(3):
        generator, column = ptr.uniform(size=50_000, rng=generator, return_next_rng=True)
        columns.append(column)
    correlations = np.corrcoef(compile_natively([], columns)())
    np.testing.assert_allclose(correlations, np.eye(3), atol=0.02)


def test_draws_inside_scan():
    f = in_a_loop(ptr._gamma, 2.5, 1.0, steps=5000)
    x = np.concatenate([f(), f()])
    assert np.unique(x).size == x.size
    assert stats.kstest(x, stats.gamma(2.5).cdf).pvalue > 1e-5
    assert stats.spearmanr(x[1:], x[:-1]).pvalue > 1e-5


def test_a_linked_function_keeps_its_key_in_its_state():
    generator, rate = pytensor.shared(np.random.default_rng(0), name="rng"), pt.dscalar("rate")
    following, count = ptr.poisson(rate, rng=generator, return_next_rng=True)
    f = jaxlinker.pytensor.link([rate], count, updates={generator: following})
    with jax.enable_x64():
        _, counts = jax.lax.scan(lambda s, r: f.apply(s, r)[::-1], f.state, np.full(3, 1e9))
    assert len(set(counts.tolist())) == 3 and counts[0] == f(1e9)


def test_a_variable_with_named_dimensions():
    with pm.Model(coords={"side": range(2)}):
        x = pm.dims.Normal("x", dims="side")
    assert np.unique(pm.draw(x.values, 3, random_seed=0, mode="JAXLINKER")).size == 6


class Doubled(ptr.NormalRV):
    def rng_fn(self, rng, loc, scale, size):
        return 2 * rng.normal(loc, scale, size)


class Renamed(ptr.NormalRV):
    name = "uniform"


@pytest.mark.parametrize(
    "op, distribution", [(Doubled(), stats.norm(2, 6)), (Renamed(), stats.uniform(1, 2))]
)
def test_a_subclass_that_draws_otherwise_runs_its_own_code(op, distribution):
    with pytest.warns(jl.FallbackWarning):
        f = in_a_loop(op, 1.0, 3.0, steps=300)
    x = np.concatenate([f(), f()])
    assert np.unique(x).size == x.size
    assert stats.kstest(x, distribution.cdf).pvalue > 1e-5


def test_custom_dist_with_a_random_function():
    def random(centre, rng, size):
        return centre + rng.integers(0, 2**40, size) / 2**40

    with pm.Model():
        pm.CustomDist("y", pm.Normal("centre"), random=random, shape=2)
        options = {"compile_kwargs": {"mode": "JAXLINKER"}, "return_inferencedata": False}
        with pytest.warns(jl.FallbackWarning):
            first, again = (pm.sample_prior_predictive(200, random_seed=1, **options) for _ in "12")
    np.testing.assert_array_equal(first["y"], again["y"])
    assert stats.kstest((first["y"] - first["centre"][:, None]).ravel(), "uniform").pvalue > 1e-5


ON_THE_STOCK_REGISTRY = """
import jax, pytensor, jaxlinker.pytensor
from pytensor.link.jax.dispatch.random import jax_sample_fn
from pytensor.tensor.random.op import RandomVariable

class Signs(RandomVariable):
    name, signature, dtype = "signs", "()->()", "float64"

@jax_sample_fn.register(Signs)
def _(op, node):
    return lambda key, size, dtype, scale: scale * jax.random.rademacher(key, size, dtype)

rng = pytensor.tensor.random.shared_rng(seed=0)
following, x = Signs()(3, size=99, rng=rng, return_next_rng=True)
f = pytensor.function([], x, updates={rng: following}, mode="JAXLINKER")
assert set(f()) == {-3, 3} and (f() != f()).any()
"""


def test_a_sampler_on_pytensors_registry_is_honoured():
    # In a process of its own, since importing that registry changes JAX's precision.
    subprocess.run([sys.executable, "-c", ON_THE_STOCK_REGISTRY], check=True, timeout=300)
