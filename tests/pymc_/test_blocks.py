"""`pm.draw` from a distribution with large arrays for parameters."""

import numpy as np
import pymc as pm
import pytest

import jaxlinker.pytensor  # noqa: F401
from jaxlinker.linker.compile import stage


def draw(variable, seed=0):
    return pm.draw(variable, random_seed=seed, backend="jaxlinker")


def test_each_element_has_its_own_parameters_and_noise():
    mean, sigma = 100.0 * np.arange(90_000).reshape(3, 100, 300), np.arange(1.0, 101)[:, None]
    drawn = draw(pm.Normal.dist(mean, sigma))
    noise = (drawn - mean) / sigma
    assert drawn.shape == mean.shape and abs(noise.std() - 1) < 0.02 and abs(noise).max() < 6
    # A block that repeated another's noise would show as a peak of the autocorrelation.
    power = abs(np.fft.rfft(noise.ravel(), 2 * noise.size)) ** 2
    assert abs(np.fft.irfft(power)[1:] / noise.size).max() < 0.03
    np.testing.assert_array_equal(draw(pm.Normal.dist(mean, sigma)), drawn)
    assert (draw(pm.Normal.dist(mean, sigma), 1) != drawn).any()


def test_new_shapes_compile_nothing(monkeypatch):
    def bernoulli(rows):
        chosen = np.arange(500 * rows).reshape(500, rows) % 3 == 0
        drawn = draw(pm.Bernoulli.dist(chosen * 1.0))
        np.testing.assert_array_equal(drawn, chosen.astype("int64"), strict=True)

    bernoulli(7)
    monkeypatch.setattr(stage, "compile_lowered", None)
    bernoulli(100)


def test_vector_parameters_and_an_explicit_size():
    labels = np.arange(2000) % 3
    drawn = draw(pm.Categorical.dist(np.eye(3)[labels], size=(2, 2000)))
    np.testing.assert_array_equal(drawn, np.tile(labels, (2, 1)), strict=True)
    counts = draw(pm.Multinomial.dist(5, np.eye(3)[labels]))
    np.testing.assert_array_equal(counts, 5 * np.eye(3, dtype="int64")[labels], strict=True)


def test_a_random_parameter_is_drawn_once():
    drawn = draw(pm.Normal.dist(pm.Normal.dist(0, 1e3) + np.zeros(40_000), 1))
    assert abs(drawn.std() - 1) < 0.05


def test_a_bad_parameter_in_the_last_block_raises():
    variable = pm.Normal.dist(0, np.append(np.ones(40_000), -1))
    with pytest.raises(ValueError):
        pm.draw(variable, mode="FAST_COMPILE")
    with pytest.raises(ValueError):
        draw(variable)


@pytest.mark.filterwarnings("ignore::jaxlinker.errors.FallbackWarning")
def test_a_users_own_sampler_gets_the_whole_arrays():
    def walk(step, rng=None, size=None):
        return rng.normal(step, 0, size).cumsum(-1)

    drawn = draw(pm.CustomDist.dist(np.ones((50, 40)), random=walk))
    np.testing.assert_array_equal(drawn, np.tile(np.arange(1, 41), (50, 1)))


def test_seeds_are_those_that_pymc_takes():
    variable = pm.Normal.dist(np.zeros(2000))
    np.testing.assert_array_equal(draw(variable, np.array(3)), draw(variable, 3))
    assert (draw(variable, None) != draw(variable, None)).all()
    with pytest.raises(ValueError, match="seeds"):
        draw(variable, [1, 2])
