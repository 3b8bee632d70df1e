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


@pytest.mark.parametrize("power", [lambda x, k: x**k, lambda x, k: 2 ** (x + 9 * k)])
def test_an_empty_selection_that_is_reduced_fails_no_check(power):
    whole, k = jl.tensor("whole", "int64", (None,)), jl.scalar("k", "int64")
    f = jl.function([whole, k], power(whole[whole > 5], k).sum())
    assert f(np.arange(3), -1) == 0
    assert f(np.arange(9), 1) == power(np.arange(6, 9), 1).sum()
    with pytest.raises(ValueError, match="negative integer powers"):
        f(np.arange(9), -1)
