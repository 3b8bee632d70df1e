import numpy as np

import jaxlinker as jl


def test_a_mask_that_only_the_measuring_stage_knows():
    """Up to eight integers are compiled in, if a size needs them."""
    x = jl.tensor("x", "int64", (None,))
    f = jl.function([x], [x[x > 0], jl.eye(abs(x.sum()) % 4)], pad=False)
    for given in (np.arange(-3, 9), np.arange(-3, 5), np.arange(-3, 7)):
        np.testing.assert_array_equal(f(given)[0], given[given > 0])


def test_a_python_number_stays_weak_from_a_padded_stage_to_the_next():
    x = jl.tensor("x", "int8", (None,))
    f = jl.function([x], x[x > 0] * (jl.constant(50) * 2))
    for n in range(10, 15):
        given = np.arange(n, dtype="int8")
        np.testing.assert_array_equal(f(given), given[1:] * 100, strict=True)
