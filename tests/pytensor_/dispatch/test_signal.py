"""Fourier transforms and convolutions against PyTensor's Python mode."""

import numpy as np
import pytest
from pytensor.tensor import fft, fourier, signal
from pytensor.tensor.signal.conv import Convolve1d

from tests.numerics.test_linalg import normal
from tests.pytensor_.dispatch.test_linalg import check, check_gradient, compiled

pytestmark = pytest.mark.filterwarnings("ignore:`axes` should not be `None`")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
def test_transforms(dtype, tolerance):
    def build(x):
        spectrum = fft.rfft(x, norm="ortho")
        return [
            spectrum,
            fft.irfft(spectrum, is_odd=True),
            fft.rfft_op(x, [2, 8]),
            fft.irfft_op(spectrum + 1, [6, 4]),
            fourier.fft(x.astype("float64"), 3, 1),
        ]

    check(build, normal((2, 4, 5), dtype), tolerance=tolerance)


def test_the_length_of_a_transform_may_change_between_calls():
    x = np.arange(6).reshape(2, 3)
    reference, ours = compiled(lambda x, n: fourier.fft(x, n, 1), [x, np.array(2)])
    for n in (2, 5):
        np.testing.assert_allclose(ours(x, n), reference(x, n), atol=1e-12)
    with pytest.raises(ValueError, match="data points"):
        ours(x, 0)


def convolutions(x, kernel):
    modes = ("full", "valid", "same")
    return [
        [signal.convolve1d(x, kernel[0], mode) for mode in modes],
        signal.convolve1d(kernel[0], x[0], "valid"),
        [signal.convolve2d(x, kernel, mode) for mode in modes],
        signal.convolve2d(x, kernel, "same", boundary="wrap", method="fft"),
    ]


def test_convolution_with_a_mode_that_is_an_argument():
    args = normal((6,)), normal((3,))
    reference, ours = compiled(Convolve1d(), [*args, np.array(True)])
    for full in (True, False):
        np.testing.assert_allclose(ours(*args, full), reference(*args, full))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_convolutions(dtype):
    check(convolutions, (9 * normal((5, 6))).astype(dtype), (9 * normal((2, 3))).astype(dtype))


@pytest.mark.slow
def test_gradients():
    check_gradient(
        lambda x, kernel: (convolutions(x, kernel), fft.irfft(fft.rfft(x) ** 2) / 9),
        normal((5, 6)),
        normal((2, 3)),
    )
