"""Convolutions."""

import math

import numpy as np
from jax import Array
from pytensor.graph.basic import Apply
from pytensor.tensor.signal.conv import Convolve1d, Convolve2d

from jaxlinker.dispatch import Lowering, jax_funcify
from jaxlinker.lowering.values import cast
from jaxlinker.numerics.signal import convolve

# With fewer weights or fewer results than this, direct sums beat three transforms.
_MIN_FFT_SIZE = 400


@jax_funcify.register(Convolve1d)
@jax_funcify.register(Convolve2d)
def lower_convolve(op: Convolve1d | Convolve2d, node: Apply) -> Lowering:
    method = getattr(op, "method", "direct")
    dtype = np.dtype(node.outputs[0].type.dtype)

    def run(x: Array, kernel: Array, full: np.ndarray) -> Array:
        valid_lengths = (abs(n - k) + 1 for n, k in zip(x.shape, kernel.shape))
        results = x.size if full else math.prod(valid_lengths)
        large = min(x.size, kernel.size, results) >= _MIN_FFT_SIZE
        fft = method == "fft" or (method == "auto" and large and dtype.kind in "fc")
        return convolve(cast(x, dtype), cast(kernel, dtype), full=bool(full), fft=fft)

    return Lowering(run, static=[2])
