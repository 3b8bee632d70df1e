import warnings

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pytensor.compile.mode import Mode, get_mode
from pytensor.sparse.linalg import block_diag

import jaxlinker as jl
from jaxlinker.pytensor import link

pytestmark = pytest.mark.filterwarnings("error::jaxlinker.FallbackWarning")
AS_WRITTEN = Mode(get_mode("JAXLINKER").linker, None)
FORMATS = {"csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix}


def draw(rng, shape, format, kind="messy", dtype="float64"):
    """Small whole numbers, so that sums cancel. A messy matrix is unsorted and has duplicates."""
    n_major, n_minor = shape if format == "csr" else shape[::-1]
    size = 0 if kind == "empty" else shape[0] * shape[1] // 2
    if kind == "messy":
        major = np.sort(rng.integers(n_major, size=size))
        minor = rng.integers(n_minor, size=size)
    else:
        places = np.sort(rng.choice(n_major * n_minor, size, replace=False))
        major, minor = divmod(places, max(n_minor, 1))
    data = rng.integers(-2, 3, size).astype(dtype)
    return FORMATS[format]((data, minor, np.searchsorted(major, range(n_major + 1))), shape=shape)


def whole(rng, *shape):
    return rng.integers(-2, 3, shape).astype("float64")


def python_mode(inputs, output, arguments):
    # One function for each output, on copies: some of SciPy's methods tidy their operand in place.
    function = pytensor.function(inputs, output, mode=Mode("py", None), on_unused_input="ignore")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*(x.copy() if hasattr(x, "copy") else x for x in arguments))


def assert_same(found, expected, label=""):
    if not scipy.sparse.issparse(expected):
        np.testing.assert_allclose(found, expected, 1e-12, 1e-13, strict=True, err_msg=label)
        return
    assert (type(found), found.shape) == (type(expected), expected.shape), label
    for part in ("indptr", "indices", "data"):
        assert_same(getattr(found, part), getattr(expected, part), f"{label}: {part}")


def compare(inputs, outputs, *calls):
    """Compare with the Python mode, down to the order of the stored entries."""
    function = pytensor.function(
        inputs, list(outputs.values()), AS_WRITTEN, on_unused_input="ignore"
    )
    for arguments in calls:
        for (label, output), found in zip(outputs.items(), function(*arguments)):
            assert_same(found, python_mode(inputs, output, arguments), label)


def other(format):
    return "csc" if format == "csr" else "csr"


def tidying(a, b, c, x, v, i):
    data, indices, indptr, shape = ps.csm_properties(a)
    return {
        "rebuilt": ps.CSM(a.format)(2 * data, indices, indptr, shape),
        "transpose": a.T,
        "dense": a.toarray(),
        "from dense": ps.SparseFromDense(a.format)(x),
        "cast": a.astype("int32"),
        "remove0": ps.remove0(a),
        "sorted": ps.ensure_sorted_indices(a),
        "hstack": ps.hstack([a, b], a.format),
        "vstack": ps.vstack([a, b], a.format),
        "mixed stack": ps.vstack([a, c], other(a.format), "float32"),
        "block diagonal": block_diag(a, x, c, format=a.format),
        "from rows": ps.construct_sparse_from_list(x, x[i], abs(i)),
    }


def indexing(a, b, c, x, v, i):
    rows = ps.get_item_list(b, i)
    return {
        "rows": rows,
        "rows grad": ps.get_item_list_grad(a, i, ps.get_item_list(c, i[::-1])),
        "elements": ps.get_item_2lists(a, i, i[::-1]),
        "elements grad": ps.get_item_2lists_grad(a, i, i, v[:4]),
        "scalar": a[i[1], 2],
        "slices": a[1:, :-1],
        "steps": a[::-2, 3:0:-1],
        "nothing": a[3:1],
        "diagonal": ps.diag(a[:4, :4]),
    }


def arithmetic(a, b, c, x, v, i):
    return {
        "add": a + b,
        "add formats": a - c,
        "multiply": a * c,
        "add dense": a + x,
        "add row": a + v[None],
        "add data": ps.add_s_s_data(a, b),
        "scalar": a * v[0],
        "multiply dense": a * x,
        "multiply vector": a * v,
        "add vector": ps.structured_add_s_v(a, v),
        "column scale": ps.col_scale(a, v),
        "row scale": ps.row_scale(a, x[:, 0]),
        **{f"sum {axis}": a.sum(axis) for axis in (None, 0, 1)},
    }


def comparisons(a, b, c, x, v, i):
    names = ("eq", "neq", "lt", "gt", "le", "ge")
    return {f"{name} {y.type}": getattr(ps, name)(a, y) for name in names for y in (b, x)}


def products(a, b, c, x, v, i):
    return {
        "vector": ps.dot(a, v),
        "left vector": ps.dot(v, a.T),
        "matrix": ps.structured_dot(a, x.T),
        "left matrix": ps.dot(x.T, a),
        "sparse": ps.structured_dot(a, c.T),
        "two formats": ps.true_dot(a, b.T),
        "dense result": ps.dot(a.T, c),
        "sparse result": ps.true_dot(a, x.T),
        "sampling": ps.sampling_dot(x[:, :2], x.T[:, :2], a),
        "usmm": ps.usmm(v[0][None, None], a, x.T, x @ x.T),
        "dot grad": ps.structured_dot_grad(a, x.T, x @ x.T),
        "sparse dot grad": ps.structured_dot_grad(a, c.T, ps.true_dot(b, c.T)),
    }


def chains(a, b, c, x, v, i):
    """Later Ops must not see the entries that a sum or a product dropped."""
    total = a + b
    data, indices, indptr, _ = ps.csm_properties(a * c)
    cost = (ps.structured_dot(ps.structured_exp(total), x.T) ** 2).sum()
    return {
        "structured": ps.structured_exp(total),
        "sum of data": pt.exp(ps.csm_data(total)).sum(),
        "data": data,
        "indices": indices,
        "indptr": indptr,
        "sum of sums": total + c,
        "product of sums": ps.true_dot(total, ps.csr_from_dense(x).T),
        "rows of a sum": ps.get_item_list(total, i),
        "infinite factor": ps.dot(ps.remove0(a), v / pt.eq(pt.arange(v.size), 1)),
        "add data": ps.add_s_s_data(ps.remove0(a), ps.remove0(-a)),
        "gradient": pytensor.grad(cost, a),
    }


def variables(format):
    a, b = ps.matrix(format, "a", "float64"), ps.matrix(format, "b", "float64")
    c = ps.matrix(other(format), "c", "float64")
    return [a, b, c, pt.dmatrix("x"), pt.dvector("v"), pt.ivector("i")]


def arguments(format, kind, seed=0, shape=(5, 6)):
    rng = np.random.default_rng(seed)
    matrices = [draw(rng, shape, f, kind) for f in (format, format, other(format))]
    return [*matrices, whole(rng, *shape), whole(rng, shape[1]), np.int32([3, -1, 0, 3])]


FAMILIES = [tidying, indexing, arithmetic, comparisons, products, chains]


def formats_of(families, slow=None):
    """Every family in both formats, of which one is quick."""
    return [
        pytest.param(family, format, marks=[pytest.mark.slow] * ((n + m) % 2 or family is slow))
        for n, family in enumerate(families)
        for m, format in enumerate(FORMATS)
    ]


@pytest.mark.parametrize(("family", "format"), formats_of(FAMILIES, slow=chains))
@pytest.mark.halved
def test_arguments(family, format):
    inputs = variables(format)
    compare(inputs, family(*inputs), arguments(format, "messy"), arguments(format, "canonical"))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_larger_arguments_whose_sizes_are_measured(family, format):
    inputs = variables(format)
    calls = [arguments(format, "canonical", seed, (70, 60)) for seed in (1, 2)]
    compare(inputs, family(*inputs), *calls)


@pytest.mark.parametrize(("family", "format"), formats_of(FAMILIES))
def test_no_entries(family, format):
    inputs = variables(format)
    compare(inputs, family(*inputs), arguments(format, "empty"))


@pytest.mark.parametrize("kind", ["messy", pytest.param("canonical", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("family", "format"), formats_of(FAMILIES[::-1]))
@pytest.mark.halved
def test_constant_structure(family, format, kind):
    *matrices, x, v, i = arguments(format, kind, seed=3)
    data = [pt.dvector() for _ in matrices]
    built = [ps.CSM(m.format)(d, m.indices, m.indptr, m.shape) for m, d in zip(matrices, data)]
    dense = [pt.dmatrix("x"), pt.dvector("v")]
    outputs = family(*built, *dense, pt.constant(i))
    compare([*data, *dense], outputs, [*(m.data for m in matrices), x, v])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_constants_fold(family, format):
    *matrices, x, v, i = arguments(format, "messy", seed=4)
    constants = [*map(ps.as_sparse, matrices), *map(pt.constant, (x, v, i))]
    outputs = family(*constants)
    function = pytensor.function([], list(outputs.values()), AS_WRITTEN)
    inputs = variables(format)
    for (label, output), found in zip(family(*inputs).items(), function()):
        assert_same(found, python_mode(inputs, output, [*matrices, x, v, i]), label)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_no_rows_or_columns(shape):
    a, b, c, x, v, _ = inputs = variables("csr")
    outputs = {
        **{name: y for name, y in arithmetic(*inputs).items() if "scal" not in name},
        "product": ps.true_dot(a, c.T),
        "dense product": ps.dot(a, x.T),
        "from dense": ps.csc_from_dense(x),
        "stack": ps.vstack([a, b], "csr"),
        "negative": -a,
    }
    compare(inputs, outputs, arguments("csr", "empty", shape=shape))


@pytest.mark.parametrize(
    ("first", "second"),
    [("int64", "float32"), pytest.param("complex64", "int8", marks=pytest.mark.slow)],
)
def test_promotion_is_numpys(first, second):
    rng = np.random.default_rng(5)
    a, b, x = ps.csr_matrix("a", first), ps.csc_matrix("b", second), pt.matrix("x", dtype=second)
    outputs = {"add": a + b, "dot": ps.dot(a, x), "times": a * x, "plus": a + x, "less": a < x}
    matrices = [draw(rng, (4, 4), f, "canonical", t) * 61 for f, t in zip(FORMATS, (first, second))]
    compare([a, b, x], outputs, [*matrices, (9 * rng.normal(size=(4, 4))).astype(second)])


def test_block_sparse_operand():
    a, x = ps.bsr_matrix("a", "float64"), pt.dmatrix("x")
    rng = np.random.default_rng(6)
    matrix = draw(rng, (4, 6), "csr").tobsr((2, 2))
    compare([a, x], {"dot": ps.structured_dot(a, x)}, [matrix, whole(rng, 6, 2)])
    same = pytensor.function([a], a, "JAXLINKER")(matrix)
    assert same.format == "bsr" and (same != matrix).nnz == 0


ERRORS = {
    "add": (lambda a, b, c, x, v, i: a + b.T, AssertionError),
    "add dense": (lambda a, b, c, x, v, i: a + x.T, ValueError),
    "multiply dense": (lambda a, b, c, x, v, i: a * x.T, AssertionError),
    "vector": (lambda a, b, c, x, v, i: a.T * v, AssertionError),
    "scale": (lambda a, b, c, x, v, i: ps.row_scale(a, v), AssertionError),
    "dot": (lambda a, b, c, x, v, i: ps.dot(a, x), ValueError),
    "sampling": (lambda a, b, c, x, v, i: ps.sampling_dot(x, x, a), ValueError),
    "diagonal": (lambda a, b, c, x, v, i: ps.diag(a), ValueError),
    "stack": (lambda a, b, c, x, v, i: ps.hstack([a, c.T]), ValueError),
    "rows": (lambda a, b, c, x, v, i: ps.get_item_list(a, i + 2), IndexError),
    "elements": (lambda a, b, c, x, v, i: ps.get_item_2lists(a, i, i - 6), IndexError),
    "pairs": (lambda a, b, c, x, v, i: ps.get_item_2lists(a, i, i[1:]), IndexError),
    "scalar": (lambda a, b, c, x, v, i: a[i[0], 6], IndexError),
    "step": (lambda a, b, c, x, v, i: a[:: i[2]], ValueError),
    "data": (lambda a, b, c, x, v, i: ps.CSR(v, i, [0, 4], [1, 9]), ValueError),
    "indptr": (lambda a, b, c, x, v, i: ps.CSR(v[:4], abs(i), i[:2], [1, 9]), ValueError),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors_have_the_python_modes_class(name):
    build, error = ERRORS[name]
    inputs, values = variables("csr"), arguments("csr", "canonical")
    with pytest.raises(error):
        python_mode(inputs, build(*inputs), values)
    with pytest.raises(error):
        pytensor.function(inputs, build(*inputs), "JAXLINKER", on_unused_input="ignore")(*values)


def test_constructor_checks_indices_and_drops_unused_entries():
    data, indices, indptr = inputs = [pt.dvector(), pt.ivector(), pt.ivector()]
    matrix = ps.CSR(data, indices, indptr, [2, 3])
    compare(inputs, {"csr": matrix}, [np.arange(3.0), np.int32([2, 0, 7]), np.int32([0, 1, 2])])
    with pytest.raises(ValueError, match="index 7 is out of bounds"):
        link(inputs, matrix)(np.arange(3.0), np.int32([2, 0, 7]), np.int32([0, 1, 3]))


@pytest.mark.slow
def test_a_huge_matrix_is_never_dense():
    n, rng = 100_000, np.random.default_rng(7)  # A dense one would take 80 GB.
    m = scipy.sparse.coo_matrix((rng.normal(size=n), rng.integers(n, size=(2, n))), (n, n)).tocsr()
    a, v, i = ps.csr_dmatrix("a"), pt.dvector("v"), pt.lvector("i")
    vector, rows = rng.normal(size=n), rng.integers(n, size=1000)
    pairs = [
        (ps.true_dot(a, a) + a.T, m @ m + m.T),
        (a * v, m.multiply(vector).tocsr()),
        (ps.get_item_list(a, i), m[rows]),
        (ps.dot(a, v) / a.shape[0], m @ vector / n),
        (ps.sampling_dot(v[:, None], v[:, None], a).sum(), vector @ m @ vector),
    ]
    found = pytensor.function([a, v, i], [y for y, _ in pairs], "JAXLINKER")(m, vector, rows)
    for result, (_, expected) in zip(found, pairs):
        assert abs(result - expected).max() < 1e-9


def traced_cost():
    """Return a scalar of matrices with constant structure, its input, and its dense equal."""
    rng = np.random.default_rng(8)
    m, w = draw(rng, (6, 6), "csr", "canonical"), draw(rng, (6, 6), "csc", "canonical")
    m.data[:] = w.data[:] = 1.0
    theta, v = pt.dvector("theta"), rng.normal(size=6)
    a = ps.CSR(theta, m.indices, m.indptr, m.shape)
    total = a + theta[0] * ps.as_sparse(w)
    product = ps.true_dot(-total, total.T * theta[:6])
    cost = ps.dot(product, theta[:6]) @ v + ps.structured_exp(total).sum() + ps.diag(total).sum()

    def dense_cost(theta):
        total = jax.numpy.zeros((6, 6)).at[m.nonzero()].set(theta) + theta[0] * w.toarray()
        exp = jax.numpy.where(total != 0, jax.numpy.exp(total), 0)
        return -total @ (total.T * theta[:6]) @ theta[:6] @ v + exp.sum() + total.trace()

    return link([theta], cost), dense_cost, rng.normal(size=m.nnz)


def test_constant_structure_under_jit_and_grad():
    function, dense_cost, theta = traced_cost()
    cancelling = np.r_[1.0, -np.ones(len(theta) - 1)]
    with jax.enable_x64(True):
        ours = jax.jit(jax.vmap(jax.value_and_grad(function.jax_fn)))
        values, gradients = ours(np.stack([theta, cancelling]))
        expected = jax.jit(jax.value_and_grad(dense_cost))
        np.testing.assert_allclose(values, [expected(t)[0] for t in (theta, cancelling)])
        np.testing.assert_allclose(gradients[0], expected(theta)[1])


@pytest.mark.parametrize("longest", [3, 200])
def test_constant_matrix_products_and_derivatives(longest):
    rng = np.random.default_rng(9)
    dense = rng.normal(size=(40, 200)) * (np.arange(200) < rng.integers(longest, size=(40, 1)))
    x = pt.dvector("x")
    product = link([x], ps.dot(ps.as_sparse(scipy.sparse.csr_matrix(dense)), x))
    vector = rng.normal(size=200)
    vector[-1] = np.inf  # No row stores this column, and no padding may read it.
    np.testing.assert_allclose(product(vector), dense[:, :-1] @ vector[:-1])
    with jax.enable_x64(True):
        for jacobian in (jax.jacfwd, jax.jacrev):
            np.testing.assert_allclose(jax.jit(jacobian(product.jax_fn))(vector), dense)


def test_wide_products_go_by_blocks(monkeypatch):
    monkeypatch.setattr("jaxlinker.numerics.sparse.products._MAX_TERMS", 32)
    a, b, c, x, v, i = inputs = variables("csr")
    values = arguments("csr", "messy")
    known = ps.as_sparse(values[0])
    outputs = {"traced": ps.dot(a, x.T), "known": ps.dot(known, x.T)}
    outputs["all known"] = ps.dot(-known, pt.constant(values[3].T))
    compare(inputs, outputs, values)


def test_a_size_that_depends_on_traced_data_is_refused():
    x = pt.dmatrix("x")
    function = link([x], ps.csm_data(ps.csr_from_dense(x)))
    np.testing.assert_array_equal(function(np.eye(2)), [1, 1])
    with jax.enable_x64(True), pytest.raises(jl.TracedValueError, match="CSMProperties"):
        jax.jit(function.jax_fn)(np.eye(2))


@pytest.mark.slow
def test_shared_matrix_in_a_loop_with_an_update():
    rng = np.random.default_rng(10)
    start, v = draw(rng, (4, 4), "csr", "canonical"), pt.dvector("v")
    a = pytensor.shared(start.copy())
    steps = pytensor.scan(lambda x: ps.dot(a, x), outputs_info=v, n_steps=3, return_updates=False)
    function = pytensor.function([v], steps[-1], "JAXLINKER", updates={a: a + a.T})
    for matrix in (start, start + start.T):
        np.testing.assert_allclose(function(np.ones(4)), matrix @ matrix @ matrix @ np.ones(4))
    assert_same(a.get_value(), 2 * (start + start.T))


def test_32_bit_callers():
    matrix = scipy.sparse.csr_matrix(np.arange(4).reshape(2, 2))
    counts, wide = ps.csr_matrix("counts", "int64"), ps.csr_dmatrix("wide")
    with jax.enable_x64(False):
        assert_same(link([counts], counts + counts.T).jax_fn(matrix), matrix + matrix.T)
        with pytest.raises(TypeError, match="enable_x64"):
            link([wide], wide + wide.T).jax_fn(matrix)


def test_an_op_with_only_python_code_gets_scipy_matrices():
    a = ps.csr_dmatrix("a")
    upper = pytensor.wrap_py([a.type], [a.type])(lambda m: scipy.sparse.triu(m, format="csr"))
    with pytest.warns(jl.FallbackWarning):
        compare([a], {"upper": upper(a + a) * 2.0}, arguments("csr", "canonical")[:1])


def test_results_own_their_memory():
    a, matrix = ps.csr_dmatrix("a"), scipy.sparse.identity(3, format="csr")
    result = pytensor.function([a], a.T, "JAXLINKER")(matrix)
    result.data[:] = result.indices[:] = 0
    assert_same(matrix, scipy.sparse.identity(3, format="csr"))


def test_car_with_sparse_neighbours_under_jit_and_grad():
    ring = np.roll(np.eye(7), 1, 0) + np.roll(np.eye(7), -1, 0)
    x, alpha = pt.dvector("x"), pt.dscalar("alpha")
    sparse, dense = (
        pm.logp(pm.CAR.dist(np.zeros(7), w, alpha, 2.0), x).sum()
        for w in (scipy.sparse.csr_matrix(ring), ring)
    )
    values = np.random.default_rng(11).normal(size=7), 0.6
    with jax.enable_x64(True):
        function = jax.value_and_grad(link([x, alpha], sparse).jax_fn, (0, 1))
        found = jax.tree.leaves(jax.jit(function)(*values))
    for result, output in zip(found, [dense, *pytensor.grad(dense, [x, alpha])]):
        np.testing.assert_allclose(
            result, pytensor.function([x, alpha], output, "FAST_COMPILE")(*values)
        )
