import jax
import numpy as np
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pytensor.compile.mode import Mode
from pytensor.typed_list import TypedListType, make_list

from jaxlinker.pytensor import link

pytestmark = pytest.mark.filterwarnings("error::jaxlinker.FallbackWarning")
VECTORS = TypedListType(pt.dvector)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif scipy.sparse.issparse(expected):
        assert_same(found.toarray(), expected.toarray())
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def compare(inputs, outputs, *calls):
    ours, theirs = (pytensor.function(inputs, outputs, m) for m in ("JAXLINKER", Mode("py", None)))
    for arguments in calls:
        assert_same(ours(*arguments), theirs(*arguments))


def test_building():
    items, x = VECTORS("items"), pt.dvector("x")
    nested = make_list([items, items.append(x)])
    outputs = [items.extend(items), items.reverse(), items[1:], items.length(), nested, nested[1]]
    compare([items, x], outputs, [[np.ones(2), np.arange(3.0)], np.zeros(1)], [[], np.ones(2)])


@pytest.mark.parametrize("lengths", [(2, 2, 2), (1, 2, 3)])
def test_positions_from_data(lengths):
    items, x, weights = VECTORS("items"), pt.dvector("x"), pt.dscalar("weights")
    position = weights.astype("int64")
    vectors = [np.full(n, float(i)) for i, n in enumerate(lengths)]
    calls = [[vectors, np.full(2, 9.0), at] for at in (0.0, -1.0, 2.0)]
    compare([items, x, weights], [items[position], items.insert(position * 4 + 1, x)], *calls)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        pytensor.function([items, weights], items[position], "JAXLINKER")(vectors, 3.0)


def test_searching():
    items, x = VECTORS("items"), pt.dvector("x")
    vectors = [np.ones(2), np.zeros(3), np.array([np.nan, 1.0]), np.zeros(3)]
    calls = [[vectors, vector] for vector in vectors[:3]]
    compare([items, x], [items.ind(x), items.count(x), items.remove(x)], *calls)
    compare([items, x], [items.count(x), items.remove(x)], [vectors, np.zeros(2)], [[], np.ones(1)])
    with pytest.raises(ValueError, match="not in the list"):
        pytensor.function([items, x], items.ind(x), "JAXLINKER")(vectors, np.zeros(2))


def test_searching_lists_and_sparse_matrices():
    a, b, x = ps.csr_dmatrix("a"), ps.csr_dmatrix("b"), pt.dvector("x")
    nested = make_list([make_list([x]), make_list([x, x]), make_list([x, -x])])
    outputs = [make_list([a, b, a]).remove(b), nested.ind(make_list([x, -x]))]
    matrices = [scipy.sparse.csr_matrix(np.eye(3, k=k)) for k in (0, 1)]
    compare([a, b, x], outputs, [*matrices, np.ones(2)])


def test_traced_index_under_jit_and_grad():
    x, i = pt.dvector("x"), pt.lscalar("i")
    function = link([x, i], make_list([x, x**2, 3 * x])[i].sum())
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(function.jax_fn))
        np.testing.assert_array_equal(gradient(np.arange(2.0), -2), [0, 2])
