import jax
import numpy as np
import pytest

import jaxlinker as jl

x = jl.tensor("x", "float32", (3,))
part = jl.cond(x[0] > 0, lambda: x[:2], lambda: x)


def test_branches_of_unequal_shapes_are_reduced_under_transformations():
    f = jl.function([x], (part * part).mean() + x[2])
    points = np.array([[1, 2, 3], [-1, 2, 3]], "float32")
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(f.jax_fn)))(points)
    np.testing.assert_allclose(values, [5 / 2 + 3, 14 / 3 + 3], 1e-6)
    np.testing.assert_allclose(gradients, [[1, 2, 1], [-2 / 3, 4 / 3, 3]], 1e-6)


def test_a_size_that_each_branch_knows_decides_a_shape():
    y = jl.tensor("y", "float32", (None,))
    size = jl.cond(y[0] > 0, lambda: y.shape[0] * 2, lambda: y.shape[0] + 1)
    with jax.enable_x64(True):
        total = jax.jit(jl.function([y], jl.arange(size).sum()).jax_fn)
        assert [total(np.full(3, sign, "float32")) for sign in (1, -1)] == [15, 6]


def test_a_size_that_a_branch_computes_from_data_is_blamed_on_its_reader():
    size = jl.cond(x[0] > 0, lambda: x.argmax(), lambda: x.argmin())
    with jax.enable_x64(True), pytest.raises(jl.TracedValueError, match="in node Arange"):
        jax.jit(jl.function([x], jl.arange(size).sum()).jax_fn)(np.ones(3, "float32"))


def test_a_result_whose_shape_follows_the_condition_is_still_refused():
    with pytest.raises(jl.TracedValueError, match="(?s)different shapes.*in node Cond"):
        jax.jit(jl.function([x], [part.sum(), part * 2]).jax_fn)(np.ones(3, "float32"))
