"""The CPU's forms of a convolution and of its gradients, against XLA's own operation."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxlinker.numerics.nn import convolution
from jaxlinker.numerics.nn.convolution import convolve

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tunings for the CPU")
# Groups, and the inputs and outputs of each.
CHANNELS = {
    "narrow": (1, 3, 2),
    "wide": (1, 8, 24),
    "odd": (1, 19, 5),
    "grouped": (2, 9, 3),
    "depthwise": (3, 1, 1),
    "multiplied": (2, 1, 3),
    "gathered": (2, 3, 1),
}


def drawn(kind, seed):
    """Return a random layer, with an image and a weight for it."""
    random = np.random.default_rng([seed, list(CHANNELS).index(kind)])
    rank = (2, 2, 1, 2, 3)[seed % 5]
    taps, stride, dilation, padding = (
        tuple(random.integers(low, high, rank).tolist())
        for low, high in [(1, 2 if seed % 4 == 3 else 4), (1, 4), (1, 3), (0, 4)]
    )
    lengths = [d * (k - 1) + 7 + random.integers(3) for k, d in zip(taps, dilation)]
    groups, inputs, outputs = CHANNELS[kind]
    more = tuple(int(random.integers(n)) for n in stride) if seed % 3 == 1 else None
    channels = (groups * inputs, outputs) if more else (groups * outputs, inputs)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": more}
    x, weight = (
        random.normal(size=shape).astype("float32")
        for shape in [(2, groups * inputs, *lengths), (*channels, *taps)]
    )
    return partial(convolve, groups=groups, tf32=False, **options), x, weight


def assert_as_plain(make, *args):
    found = jax.jit(lambda *args: make(*args))(*args)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "tunable", lambda *_: False)
        expected = jax.jit(lambda *args: make(*args))(*args)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-5 * np.abs(y).max(), strict=True)


def squares(layer):
    return jax.grad(lambda x, weight: (layer(x, weight) ** 2).sum(), (0, 1))


SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", CHANNELS)
@pytest.mark.halved
def test_values_and_gradients(kind, seed):
    layer, x, weight = drawn(kind, seed + 2 * list(CHANNELS).index(kind))
    assert_as_plain(lambda *args: (layer(*args), squares(layer)(*args)), x, weight)


@pytest.mark.parametrize("kind", ["wide", "depthwise"])
def test_second_derivatives_and_gradients_for_each_example(kind):
    layer, x, weight = drawn(kind, 0)

    def transformed(x, weight):
        images, weights = np.float32([1, 2, 3]).reshape(3, 1, 1, 1, 1) * x, weight[None]
        return (
            jax.jvp(squares(layer), (x, weight), (x, weight)),
            jax.vmap(squares(layer), (0, None))(images, weight),
            jax.vmap(squares(layer), (None, 0))(x, weights),
        )

    assert_as_plain(transformed, x, weight)


def test_vmap_over_images_makes_a_longer_batch_and_no_loop():
    layer, x, weight = drawn("wide", 0)
    mapped = jax.jit(jax.vmap(layer, (0, None)))
    assert "while" not in mapped.lower(np.stack([x, x]), weight).as_text()


@on_cpu
@pytest.mark.parametrize("taps, groups", [(3, 32), (1, 1)], ids=["depthwise", "pointwise"])
def test_these_need_no_convolution(taps, groups):
    options = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 1), "output_padding": None}
    layer = partial(convolve, groups=groups, tf32=False, **options)
    x, weight = np.ones((2, 32, 6, 6), "f"), np.ones((32, 32 // groups, taps, taps), "f")
    assert "stablehlo.convolution" not in jax.jit(squares(layer)).lower(x, weight).as_text()


@on_cpu
def test_dense_convolutions_are_left_to_eigen_inside_a_callers_jit():
    options = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "output_padding": None}
    layer = partial(convolve, groups=1, tf32=False, **options)
    x, weight = np.ones((2, 32, 6, 6), "f"), np.ones((32, 32, 3, 3), "f")
    text = jax.jit(squares(layer)).lower(x, weight).compile().as_text()
    assert text[text.index("ENTRY") :].count(" convolution(") == 3
