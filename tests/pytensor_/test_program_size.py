"""A program has as many operations for a long batch or long data as for a shorter one."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytensor.tensor.fft
import pytest
import scipy.sparse
from pytensor import sparse
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.signal import convolve1d, convolve2d
from pytensor.tensor.signal.conv import Convolve1d

from tests.program_size import assert_size_does_not_grow
from tests.pytensor_.compare import compare, compare_errors, compare_transformed, compile_natively


def data(*shape):
    return np.random.default_rng(0).uniform(0.5, 1.5, shape)


def batched(build, *batches):
    """Map a function over the first axis of each argument."""
    batches = list(map(pt.as_tensor, batches))
    rows = [pt.tensor(dtype=x.dtype, shape=x.type.shape[1:]) for x in batches]
    return vectorize_graph(build(*rows), dict(zip(rows, batches)))


def scan(step, sequences=None, start=None, **options):
    return pytensor.scan(step, sequences, start, return_updates=False, **options)


def square(x):
    """One small positive definite matrix for each row."""
    return x[:, :, None] * x[:, None, :] + np.eye(4)


def gram(x):
    return x @ x.T + pt.eye(x.shape[0])


# Each takes a matrix of n rows and four columns, and n.
REGULAR = {
    "convolve_valid": lambda x, n: convolve1d(x[None, :3], data(n, 1, 2), mode="valid"),
    "convolve_kernels": lambda x, n: convolve1d(data(n, 9), x, mode="same"),
    "convolve_long": lambda x, n: convolve1d(x[:, 0], x[: n // 2, 1], mode="valid"),
    "convolve2d": lambda x, n: convolve2d(square(x), data(n, 2, 2), mode="valid"),
    "sliding_slices": lambda x, n: batched(lambda i: x[i : i + 3, 0], np.arange(n - 2)),
    "few_slices": lambda x, n: batched(lambda row, i: row[i:][:2], x, np.zeros(n, int)),
    "alternating_slices": lambda x, n: batched(lambda row, i: row[i : i + 2], x, np.arange(n) % 3),
    "reshape": lambda x, n: batched(lambda row: row.reshape((2, 2)).T @ row[:2], x),
    "split_and_join": lambda x, n: batched(lambda r: pt.join(0, *pt.split(r, [1, 3])[::-1]), x),
    "pad": lambda x, n: pt.pad(x, 2, mode="reflect"),
    "repeat": lambda x, n: pt.repeat(x, np.arange(n) % 3, axis=0),
    "tile": lambda x, n: pt.tile(x, (1, n)),
    "gather": lambda x, n: x[np.arange(n) // 9],
    "sort": lambda x, n: pt.sort(x, axis=0),
    "running": lambda x, n: pt.cumsum(x, 0) * pt.cumprod(x, 1),
    "reductions": lambda x, n: pt.logsumexp(x, 0) + x.prod(0) + x.max(0) + x.var(0),
    "softmax": lambda x, n: pt.special.softmax(x, axis=0),
    "fft": lambda x, n: pt.fft.rfft(x),
    "interp": lambda x, n: pt.interp(x[:, 0], np.linspace(0, 2, n), x[:, 1]),
    "kron": lambda x, n: pt.linalg.kron(x, x[:2]),
    "small_cholesky": lambda x, n: pt.linalg.cholesky(square(x)),
    "small_solve": lambda x, n: pt.linalg.solve(square(x), x, b_ndim=1),
    "small_det": lambda x, n: pt.linalg.det(square(x)),
    "small_eigh": lambda x, n: pt.linalg.eigh(square(x))[0],
    "small_expm": lambda x, n: pt.linalg.expm(square(x)),
    "cholesky": lambda x, n: pt.linalg.cholesky(gram(x)),
    "solve": lambda x, n: pt.linalg.solve(gram(x), x),
    "sparse": lambda x, n: sparse.structured_dot(
        sparse.as_sparse(scipy.sparse.csr_matrix(np.eye(n) + np.eye(n, k=1))), x
    ),
    "scan": lambda x, n: scan(lambda row, y: pt.tanh(row * y), x, x[0]),
    "batched_scan": lambda x, n: batched(lambda r: scan(lambda a, y: pt.tanh(a * y), r, r[0]), x),
    "sliding_scan": lambda x, n: scan(lambda t: pt.sin(x[t : t + 3]).sum(), pt.arange(n - 2)),
}
# In these a bound or a mode differs from step to step, or from element to element.
RAGGED = {
    "growing_scan": lambda x, n: scan(lambda t: pt.sin(x[:t]).sum(0), pt.arange(n)),
    "counting_scan": lambda x, n: scan(
        lambda t: [t + 1, x[t : t + 3].max(0)], None, [np.int64(0), None], n_steps=n
    )[1],
    "changepoints": lambda x, n: batched(lambda i: x[:i, 0].set(0.0), np.arange(n)),
    "modes": lambda x, n: batched(Convolve1d(), x, x[:, :1], np.arange(n) % 2 == 0),
}


def graph(name, n):
    x = pt.tensor("x", shape=(n, 4))
    y = (REGULAR | RAGGED)[name](x, n)
    return x, [y, pt.grad(pt.sin(y).sum(), x)]


@pytest.mark.parametrize("name", REGULAR | RAGGED)
def test_size_does_not_grow(name):
    def call(n):
        x, outputs = graph(name, n)
        compile_natively([x], outputs)(data(n, 4))

    assert_size_does_not_grow(call)


@pytest.mark.halved
@pytest.mark.parametrize(
    "name", ["convolve_valid", "sliding_slices", "few_slices", "alternating_slices", *RAGGED]
)
def test_rolled_forms_agree(name):
    x, outputs = graph(name, 12)
    compare([x], outputs, [data(12, 4)])


def test_jax_differentiates_a_masked_loop():
    def running_logs(x):
        return scan(lambda t: pt.log(x[:t]).sum(), pt.arange(x.shape[0]))

    # No step reads the last element, whose logarithm must not spoil the gradient.
    compare_transformed(running_logs, np.append(data(11), 0.0))


def test_a_batch_of_kernels_whose_sizes_keep_changing():
    x, kernels = pt.matrix("x"), pt.matrix("kernels")
    y = pt.tanh(convolve1d(x, kernels, mode="valid")).sum()
    compare(
        [x, kernels], pt.grad(y, [x, kernels]), *([data(n, 9), data(n, 3)] for n in range(1, 8))
    )


def test_groups_follow_broadcast_batch_axes():
    x, row, i = pt.tensor("x", shape=(2, 1, 5)), pt.vector("row"), pt.lscalar("i")
    y = vectorize_graph(row[i : i + 2], {row: x, i: pt.as_tensor([[2, 0, 2]])})
    compare([x], y, [data(2, 1, 5)])


@pytest.mark.parametrize("n", [3, 20])
def test_slices_of_different_lengths_raise(n):
    x = pt.vector("x")
    compare_errors([x], batched(lambda i: x[i : i + 3], np.arange(n)), [data(n + 1)])


def test_the_maximum_of_an_empty_step_raises():
    x = pt.vector("x")
    compare_errors([x], scan(lambda t: x[:t].max(), pt.arange(20)), [data(20)])
