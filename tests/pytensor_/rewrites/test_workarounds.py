"""Graphs that one of PyTensor's own rewrites would get wrong."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.scan import until

from tests.pytensor_.compare import compare, compare_errors, compare_transformed, symbolic


def running_sum(x):
    return pytensor.scan(pt.add, x, np.float64(0), return_updates=False)


@pytest.mark.parametrize("shapes", [[(2, 2, 2), (3, 2, 2)], [(2, 3, 2, 2), (3, 2, 2, 2)]])
def test_batches_of_a_product_must_agree(shapes):
    args = list(map(np.ones, shapes))
    a, b = symbolic(*args)
    compare_errors([a, b], a @ b, args)


def test_an_index_past_the_end_of_a_trace_raises():
    x, i = pt.dvector("x"), pt.lscalar("i")
    compare_errors([x, i], running_sum(x)[i], [np.arange(4.0), 5])
    compare_errors([x], running_sum(x)[5], [np.arange(4.0)])


def test_a_trace_can_be_read_at_a_traced_index():
    compare_transformed(lambda x: running_sum(x)[x.argmax()], np.array([1.0, 3.0, 2.0]))


def test_the_last_rows_of_a_while_loop_that_ends_early():
    x = pt.dscalar("x")
    trace = pytensor.scan(lambda h: (h / 2, until(h < 1)), None, x, n_steps=9, return_updates=False)
    compare([x], trace[-2:], [0.1], [20.0])


@pytest.mark.parametrize("shape", [(3,), (None,)])
def test_consecutive_indices_are_not_cut_short(shape):
    x = pt.tensor("x", shape=shape)
    assert pytensor.function([x], x[[1, 2]], mode="JAXLINKER")([4, 5, 6]).tolist() == [5, 6]
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        pytensor.function([x], x[[1, 2, 3]].sum(), mode="JAXLINKER")([4, 5, 6])
