import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import signal as jax_signal
from scipy import signal

from jaxlinker.numerics.signal import convolve


@pytest.mark.parametrize("mode", ["full", "valid"])
@pytest.mark.parametrize("shapes", [[(9,), (3,)], [(7,), (8,)], [(2, 3), (5, 4)]])
def test_values_and_gradients(shapes, mode):
    x, kernel = (np.random.default_rng(0).normal(size=s).astype("float32") for s in shapes)

    def pulled(function):
        value, pullback = jax.vjp(function, x, kernel)
        return value, *pullback(jnp.cos(value))

    got = jax.jit(lambda: pulled(lambda *args: convolve(*args, full=mode == "full")))()
    wanted = jax.jit(
        lambda: pulled(lambda *a: jax_signal.convolve(*a, mode, precision="highest"))
    )()
    for ours, reference in zip(got, wanted):
        np.testing.assert_allclose(ours, reference, atol=1e-5, strict=True)


@pytest.mark.parametrize(("dtype", "fft"), [("int8", False), ("bool", False), ("int32", True)])
def test_integers_are_exact(dtype, fft):
    x, kernel = np.array([100, 0, 0, 0, 7, -3]).astype(dtype), np.array([2, 0, 5]).astype(dtype)
    for mode in ("full", "valid"):
        got = convolve(x, kernel, full=mode == "full", fft=fft)
        np.testing.assert_array_equal(got, signal.convolve(x, kernel, mode, "direct"), strict=True)


@pytest.mark.skipif("jax.default_backend() != 'cpu'")
def test_an_infinite_weight_stays_local():
    x, kernel = np.ones(3, "float32"), np.array([np.inf, 1], "float32")
    np.testing.assert_array_equal(convolve(x, kernel, full=True), np.convolve(x, kernel))


def test_bad_shapes():
    with pytest.raises(ValueError, match="empty"):
        convolve(np.ones(3), np.ones(0), full=True)
    with pytest.raises(ValueError, match="at least as large"):
        convolve(np.ones((3, 2)), np.ones((2, 3)), full=False)
