"""``jax_funcify(op, node=node)`` gives a function that works outside the linker."""

import jax
import numpy as np
import pytest

import jaxlinker as jl

x, n = jl.tensor("x", "float32", (None,)), jl.scalar("n", "int32")
X = np.float32([1, -2, 3])


def by_hand(output):
    return jl.jax_funcify(output.owner.op, node=output.owner)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_ops_with_inner_graphs(transform):
    start, flag = jl.scalar("start", "float32"), jl.scalar("flag", "bool")
    total, partial = jl.scan(lambda carry, item: (carry + item, carry), start, x)
    found = transform(by_hand(total))(np.float32(1), X)
    assert [y.tolist() for y in found] == [3, [1, 2, 0]]
    chosen = jl.cond(flag, lambda: x + 1, lambda: -x)
    np.testing.assert_array_equal(transform(by_hand(chosen))(False, X), -X)


def test_sizes_from_values_and_from_data():
    np.testing.assert_array_equal(by_hand(jl.eye(n, n, n))(2, 3, 1), np.eye(2, 3, 1))
    np.testing.assert_array_equal(by_hand(jl.unique(x))(np.float32([2, 1, 2]))[0], [1, 2])


def test_checks_raise():
    with pytest.raises(IndexError, match="index 5"):
        by_hand(x[n])(X, 5)


def test_a_lowering_can_build_on_another():
    class Doubled(jl.Op):
        pass

    inner = by_hand(jl.cumsum(x))
    jl.jax_funcify.register(Doubled)(lambda op: lambda x: 2 * inner(x))
    np.testing.assert_array_equal(jl.function([x], Doubled()(x))(X), 2 * X.cumsum())


def test_pytensors_ops():
    pytensor = pytest.importorskip("pytensor")
    import pytensor.tensor as pt
    from pytensor.compile.builders import OpFromGraph

    import jaxlinker.pytensor  # noqa: F401

    v, k = pt.fvector("v"), pt.iscalar("k")
    steps = pytensor.scan(lambda item, total: total + item, v, np.float32(0), return_updates=False)
    outputs = [
        steps.owner.inputs[0],
        OpFromGraph([v], [v * 2 + 1])(v),
        pt.exp(v),
        pt.linalg.inv(pt.diag(v)[None]),
        pt.eye(k),
    ]
    for output in outputs:
        *inputs, expected = pytensor.function(
            [v, k], [*output.owner.inputs, output], mode="FAST_COMPILE", on_unused_input="ignore"
        )(X, 2)
        with jax.enable_x64(True):
            np.testing.assert_allclose(by_hand(output)(*inputs), expected, 1e-6, strict=True)
