"""Products of selected rows, which have a form of fixed shape."""

import numpy as np

from jaxlinker.testing import check_lowering


def test_products_of_selected_rows_can_be_traced():
    def total(x):
        keep = x[:, 0] > 0
        return (x[keep] @ x[0]) @ x[:, 1][keep]

    check_lowering(total, total, np.random.default_rng(0).normal(size=(6, 3)))
