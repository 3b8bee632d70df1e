"""Products of selected rows, which have a form of fixed shape."""

import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.testing import check_lowering


def test_products_of_selected_rows_can_be_traced():
    def total(x):
        keep = x[:, 0] > 0
        return (x[keep] @ x[0]) @ x[:, 1][keep]

    check_lowering(total, total, np.random.default_rng(0).normal(size=(6, 3)))


def test_no_integer_is_raised_to_a_negative_power_where_none_is_selected():
    whole = jl.tensor("whole", "int64", (None,))
    f = jl.function([whole], whole[whole > 5] ** -1)
    assert f(np.arange(3)).shape == (0,)
    with pytest.raises(ValueError, match="negative integer powers"):
        f(np.arange(9))
