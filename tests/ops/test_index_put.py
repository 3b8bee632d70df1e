import jax
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.testing import check_lowering

pytestmark = pytest.mark.usefixtures("strict_jax")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 4, 2))
ROWS, COLUMNS = np.array([True, False, True]), np.array([False, True, False, True])
GRID = X[..., 0] > 0


def numpy_put(x, indices, values, accumulate):
    key = tuple(slice(None) if i is None else i for i in indices)
    if accumulate:
        np.add.at(x, key, values.reshape(values.shape[max(values.ndim - x[key].ndim, 0) :]))
    else:
        x[key] = values
    return x


def check(x, indices, values, accumulate):
    def spread(given):
        given = iter(given)
        return [None if i is None else next(given) for i in indices]

    check_lowering(
        lambda x, v, *given: jl.index_put(x, spread(given), v, accumulate),
        lambda x, v, *given: numpy_put(x, spread(given), v, accumulate),
        x,
        values,
        *(i for i in indices if i is not None),
    )


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    ("indices", "shape"),
    [
        (([2, -3],), (2, 4, 2)),
        (([[0], [2]], [1, -1, 0]), (3, 1)),
        ((None, [3, 0]), (3, 2, 2)),
        (([0, 1], None, [1, 0]), (2, 4)),
        ((1, None, 0), (1, 1, 4)),
        ((np.zeros(0, int),), ()),
        ((GRID,), ()),
        ((GRID,), (GRID.sum(), 2)),
        ((None, COLUMNS), (3, 1, 2)),
        ((None, COLUMNS), (2, 1)),
        ((ROWS, COLUMNS), (2, 2)),
        ((ROWS, COLUMNS), ()),
        ((ROWS, np.arange(4) == 2), (2,)),
        ((np.arange(3) == 1, [0, 2, 3]), (3, 2)),
        ((ROWS, None, 1), (4,)),
        ((GRID, [[0], [1]]), (2, 1)),
        ((np.zeros(3, bool), [1]), ()),
        ((np.array(True),), (2,)),
    ],
)
@pytest.mark.halved
def test_forms(indices, shape, accumulate):
    check(X, indices, RNG.normal(size=shape), accumulate)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "complex64"])
def test_duplicates_are_summed_in_every_dtype(dtype):
    check(np.zeros(3, dtype), ([2, 0, 2],), np.ones(3, dtype), accumulate=True)


def test_masked_update_needs_no_stage():
    x = jl.tensor("x", "float32", (None,))
    f = jl.function([x], jl.index_put(x, (x > 0,), x[x > 0] * 2 + 1))
    np.testing.assert_array_equal(jax.jit(f.jax_fn)(np.float32([1, -1, 2])), [3, -1, 5])


@pytest.mark.parametrize(
    ("indices", "values", "error", "message"),
    [
        (([0, 3],), 1.0, IndexError, "index 3 is out of bounds for axis 0 with size 3"),
        ((None, [-5]), 1.0, IndexError, "index -5 is out of bounds for axis 1"),
        ((ROWS, [1, 7]), 1.0, IndexError, "index 7"),
        (([0, 1], [0, 1, 2]), 1.0, IndexError, "broadcast"),
        ((ROWS, [0, 1, 2]), 1.0, IndexError, "2 true entries"),
        ((COLUMNS,), 1.0, IndexError, "mask of shape"),
        (([0.5],), 1.0, IndexError, "integer or a boolean"),
        ((ROWS,), np.ones((3, 4, 2)), ValueError, "3 values to 2 places"),
        (([0, 1],), np.ones(3), ValueError, "do not broadcast"),
        (([0],), 1j, TypeError, "complex"),
    ],
)
def test_bad_input(indices, values, error, message):
    arrays = [np.asarray(i) for i in indices if i is not None]
    inputs = [jl.tensor(None, a.dtype, [None] * a.ndim) for a in arrays]
    key = [None] * (len(indices) - len(inputs)) + inputs
    with pytest.raises(error, match=message):
        jl.function(inputs, jl.index_put(X, key, values))(*arrays)
