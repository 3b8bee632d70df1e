from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.testing import check_lowering

n = jl.scalar("n", "int64")
x = jl.tensor("x", "float32", (None,))
X = np.float32([1, -2, 3])


def new_op(name="Fresh", **members):
    return dataclass(frozen=True)(type(name, (jl.Op,), members))


@pytest.mark.parametrize(
    "lowering",
    [
        lambda op: jnp.eye,
        lambda op, node: jnp.eye,
        lambda op, *, output_storage: jnp.eye,
        lambda op, node, output_storage: jnp.eye,
        lambda op, node=None, **kwargs: jnp.eye,
        lambda op, **kwargs: jnp.eye,
    ],
)
def test_every_signature_works_with_symbolic_sizes(lowering):
    op = new_op()
    jl.jax_funcify.register(op)(lowering)
    f = jl.function([n, x], [op()(n + 1), op()((x > 0).sum())])
    for size in (1, 3):
        by_argument, by_data = f(size, X)
        np.testing.assert_array_equal(by_argument, np.eye(size + 1))
        np.testing.assert_array_equal(by_data, np.eye(2))
    assert jl.jax_funcify(op(), node=None, output_storage=[[None]]) is jnp.eye


def test_a_lowering_gets_the_keywords():
    op, seen = new_op(n_outputs=2), {}

    @jl.jax_funcify.register(op)
    def lower(op, node, output_storage):
        seen.update(node=node, storage=output_storage)
        return lambda x: (x, -x)

    outputs = op()(x)
    jl.function([x], outputs)
    assert seen["node"] is outputs[0].owner
    assert seen["storage"] == [[None], [None]]


def test_registering_again_affects_later_functions():
    op, functions = new_op(), []
    for factor in (2, 3):
        jl.jax_funcify.register(op)(lambda op, factor=factor: lambda x: factor * x)
        functions.append(jl.function([x], op()(x)))
    assert [f(X)[0] for f in functions] == [2, 3]


def test_a_lowering_that_needs_all_values_runs_between_stages():
    op = new_op()
    jl.jax_funcify.register(op)(lambda op: lambda x: x[x > 0])
    f = jl.function([x], op()(2 * x) + 1)
    assert [f(v).tolist() for v in (X, -X)] == [[3, 7], [5]]
    with pytest.raises(jl.TracedValueError, match="in node Fresh"):
        jax.jit(f.jax_fn)(X)


def test_read_size_and_require():
    op = new_op()

    def leading(x):
        jl.require(x[0] > 0, ValueError, "starts badly")
        return x[: jl.read_size(lambda x: jnp.argmax(x < 0), x)]

    jl.jax_funcify.register(op)(lambda op: jl.Lowering(leading, peek=[0]))
    f = jl.function([x], op()(x))
    assert [f(v).tolist() for v in ([1, -2, 3], [1, 2, -3])] == [[1], [1, 2]]
    with pytest.raises(ValueError, match="starts badly"):
        f(-X)


def test_a_broken_lowering_raises_its_first_error():
    op = new_op()

    def broken(n):
        raise KeyError("traced" if isinstance(n, jax.core.Tracer) else "concrete")

    jl.jax_funcify.register(op)(lambda op: broken)
    with pytest.raises(KeyError, match="traced"):
        jl.function([n], op()(n))(1)


def test_ops_without_a_lowering_are_listed_at_once():
    inside = jl.scan(lambda c, v: (c, new_op("Inner")()(v)), None, x)[1]
    with pytest.raises(jl.UnsupportedOpError) as caught:
        jl.function([x], new_op("Outer")()(inside))
    assert "register(Inner)" in str(caught.value) and "register(Outer)" in str(caught.value)


@pytest.mark.parametrize(("declared", "result"), [(1, lambda x: (x, x)), (2, lambda x: x)])
def test_wrong_number_of_outputs(declared, result):
    op = new_op("Miscounted", n_outputs=declared)
    jl.jax_funcify.register(op)(lambda op: result)
    with pytest.raises(ValueError, match=f"Miscounted returned .* declares {declared}"):
        jl.function([x], op()(x))(X[:2])


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (lambda x: x + 1, "direct call"),
        (lambda x: (2 * x)[None], "shape"),
        (lambda x: 2 * x.astype("float64"), "dtype"),
        (lambda x: x + jax.lax.stop_gradient(x), "gradient"),
    ],
)
def test_the_helper_finds_faults(lowering, message):
    op = new_op()
    jl.jax_funcify.register(op)(lambda op: lowering)
    with pytest.raises(AssertionError, match=message):
        check_lowering(op(), lambda x: 2 * x, X)


def test_a_typo_in_a_lowering_raises_its_own_error():
    op = new_op()
    early = op()(x)  # Without a lowering, building this finds nothing.
    jl.jax_funcify.register(op)(lambda op: lambda x: jnp.sinn(x))
    with pytest.raises(AttributeError, match="sinn"):
        op()(x)
    f = jl.function([x], early)
    for call in (f, jax.jit(f.jax_fn)):
        with pytest.raises(AttributeError, match="sinn"):
            call(X)


def test_numpy_in_a_lowering_is_reported_as_python_code():
    op = new_op()
    jl.jax_funcify.register(op)(lambda op: lambda x: np.sin(x))
    with pytest.warns(jl.FallbackWarning, match="hands traced values to NumPy"):
        np.testing.assert_allclose(jl.function([x], op()(2 * x) + 1)(X), np.sin(2 * X) + 1)
    with pytest.raises(jl.UnsupportedOpError, match="fallback=False"):
        jl.function([x], op()(2 * x) + 1, fallback=False)(X)
