"""How an error describes a PyTensor node."""

import functools

import numpy as np
import pytensor.tensor as pt

from tests.pytensor_.compare import compare_errors


def test_a_line_of_the_standard_library_is_not_the_users():
    x, y = pt.dvector("x"), pt.dvector("y")
    subtract = functools.singledispatch(lambda a, b: None)
    subtract.register(pt.TensorVariable, pt.TensorVariable.__sub__)
    error = compare_errors([x, y], subtract(x, y), [np.ones(2), np.ones(3)])
    assert f"built at {__file__}" in str(error)


def test_a_line_of_a_tuning_is_not_the_users():
    a = pt.tensor("a", shape=(3,))
    error = compare_errors([a], pt.exp(a[np.arange(512) % 4]).sum(), [np.ones(3)])
    assert "tunings" not in str(error)
    assert "computed from a" in str(error)
