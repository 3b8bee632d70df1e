"""Sums of weighted data as products: where that applies, and that the results stay the same."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.blockwise import Blockwise

import jaxlinker.pytensor
from tests.numerics.test_linalg import assert_close, normal
from tests.pytensor_.compare import REFERENCE, compile_natively

pytestmark = pytest.mark.skipif("jax.default_backend() != 'cpu'")


@pytest.mark.parametrize(
    ("shape", "sizes", "axis", "dtype", "is_stacked"),
    [
        ((3, 90, 4), (1, 1, 4), 2, "float64", True),
        ((3, 90, 4), (1, 1, 4), 1, "float32", True),
        ((3, 260, 2), (3, 1, 2), (0, 1), "float64", True),
        ((20, 3, 20), (1, 3, 1), (), "float64", True),
        ((3, 90, 4), (1, 1, 1), 2, "float64", False),
        ((3, 90, 4), (3, 1, 4), 2, "float64", False),
    ],
)
def test_lagged_data(shape, sizes, axis, dtype, is_stacked):
    decay = pt.tensor("decay", shape=sizes, dtype=dtype)
    carried = sum(normal(shape, dtype, seed=k) * decay**k for k in range(5))
    response = (pt.tanh(carried) * pt.exp(decay) * normal(shape, dtype, seed=9)).sum(axis)
    outputs = [pt.sin(response).mean(), response]
    nodes = compile_natively([decay], outputs).maker.fgraph.apply_nodes
    assert any(isinstance(node.op, Blockwise) for node in nodes) == is_stacked
    reference = pytensor.function([decay], [*outputs, pt.grad(outputs[0], decay)], mode=REFERENCE)
    with jax.enable_x64(True):
        function = jaxlinker.pytensor.link([decay], outputs).jax_fn
        ours = jax.jit(jax.value_and_grad(function, has_aux=True))
        point = normal(sizes, dtype) / 2
        assert_close(ours(point), reference(point), 1e-4 if dtype == "float32" else 1e-9)
        point.flat[0] = np.nan
        np.testing.assert_array_equal(np.isnan(ours(point)[0][1]), np.isnan(reference(point)[1]))
