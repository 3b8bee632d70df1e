"""The layers of neural networks, as PyTorch defines them. Images have their channels first.

With `tf32`, a GPU may use TensorFloat-32, which rounds the factors of float32 products to ten bits.
"""

from dataclasses import dataclass

from jaxlinker.numerics.nn.windows import Window
from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class Linear(Op):
    """``a @ b``, plus a third input if there is one. `transposed` swaps the last axes of `b`."""

    transposed: bool = False
    tf32: bool = False


@dataclass(frozen=True)
class GroupedLinear(Op):
    """``torch._grouped_mm``. Inputs: a matrix `a`, `b`, and the end of each group of rows of `a`.

    If `b` is a stack of matrices, perhaps `transposed`, each group is multiplied by its own. If `b`
    is one matrix, the output is the stack of ``a[group].T @ b[group]``.
    """

    transposed: bool = False
    tf32: bool = False


@dataclass(frozen=True)
class Softmax(Op):
    """The softmax along `axis`, or its logarithm. If `safe`, a row of -inf gives zeros."""

    axis: int
    log: bool = False
    safe: bool = False


@dataclass(frozen=True)
class Attention(Op):
    """Inputs: queries, keys, values, a mask if `masked`, and a random key if there is dropout."""

    masked: bool
    causal: bool
    scale: float | None
    dropout: float
    tf32: bool = False


@dataclass(frozen=True)
class Normalize(Op):
    """Outputs: the input standardised over `axes`, its mean, and its variance.

    Unless `centred` the mean counts as zero. Two further inputs, if given, are a weight and a bias
    for the first output, both constant along `axes`.
    """

    axes: tuple[int, ...]
    epsilon: float
    centred: bool = True

    n_outputs = 3


@dataclass(frozen=True)
class Convolution(Op):
    """Inputs: images, the weights and perhaps a bias. A transposed one has `output_padding`."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...] | None = None
    tf32: bool = False


@dataclass(frozen=True)
class AveragePool(Op):
    """Averages over windows along the last axes. `divisor` replaces the number of elements."""

    windows: tuple[Window, ...]
    count_padding: bool
    divisor: int | None


@dataclass(frozen=True)
class AdaptiveAveragePool(Op):
    """Inputs: images, then the numbers of windows along their last axes."""


@dataclass(frozen=True)
class _Maxima(Op):
    """Outputs: the maximum of each window, and its flat position within the pooled axes."""

    n_outputs = 2


@dataclass(frozen=True)
class MaxPool(_Maxima):
    """Maxima over windows along the last axes."""

    windows: tuple[Window, ...]


@dataclass(frozen=True)
class AdaptiveMaxPool(_Maxima):
    """Inputs: images, then the numbers of windows along their last axes."""


@dataclass(frozen=True)
class FractionalMaxPool(_Maxima):
    """Inputs: images, and for each channel and axis a uniform draw that places its windows."""

    kernel: tuple[int, ...]
    lengths: tuple[int, ...]


@dataclass(frozen=True)
class Resize(Op):
    """Inputs: images, then the new lengths of their last axes. `scales` has one for each."""

    method: str
    scales: tuple[float | None, ...]
    align_corners: bool = False


@dataclass(frozen=True)
class GridSample(Op):
    """``grid_sample``. Inputs: images, and the points to read, with coordinates from -1 to 1."""

    method: str
    padding: str
    align_corners: bool


@dataclass(frozen=True)
class CtcLoss(Op):
    """``ctc_loss`` of each sequence. Inputs: log probabilities, targets, and their lengths."""

    blank: int
    zero_infinity: bool


@dataclass(frozen=True)
class Pad(Op):
    """Inputs: an array, the value, then the widths before and after each axis, perhaps negative."""
