"""Ops that only have Python code, and lowerings that others wrote."""

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Op
from pytensor.scalar import UnaryScalarOp
from pytensor.tensor.basic import Eye
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

import jaxlinker as jl
from jaxlinker.pytensor import link
from tests.pytensor_.compare import compare_transformed

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")
X = np.array([[0.5, 2.0, 3.0], [1.0, 4.0, 9.0]])


class NoRoot(Exception):
    pass


class Root(Op):
    __props__ = ()
    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        if (inputs[0] < 0).any():
            raise NoRoot("negative")
        outputs[0][0] = np.sqrt(inputs[0])

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] / (2 * outputs[0])]


class ShapedRoot(Root):
    def infer_shape(self, node, shapes):
        return shapes


class Positives(Op):
    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0][inputs[0] > 0]


class Cube(UnaryScalarOp):
    output_types_preference = staticmethod(lambda x: [x])  # PyTensor before 3.4 has no default.

    def impl(self, x):
        return x**3

    def pullback(self, inputs, outputs, cotangents):
        return [3 * inputs[0] ** 2 * cotangents[0]]


PLACES = {
    "alone": lambda op, x: op(x[0]),
    "blockwise": lambda op, x: Blockwise(op, signature="(n)->(n)")(x),
    "scan": lambda op, x: pytensor.scan(op, x, return_updates=False),
}


@pytest.mark.parametrize("op", [Root(), ShapedRoot()], ids=str)
@pytest.mark.parametrize("place", PLACES)
def test_python_code_runs_everywhere(place, op):
    compare_transformed(lambda x: PLACES[place](op, x * x), X, fallback=True)
    x = pt.dmatrix("x")
    f = pytensor.function([x], PLACES[place](op, x), mode="JAXLINKER")
    with pytest.raises(NoRoot, match="negative"):
        f(-X)
    assert f(X).flat[1] == np.sqrt(2)


def test_a_scalar_op_with_only_python_code():
    compare_transformed(Elemwise(Cube()), X, fallback=True)


def test_shapes_that_only_python_code_knows():
    x = pt.dvector("x")
    f = link([x], 2 * Positives()(x))
    assert [f(v).tolist() for v in ([1, -1, 2], [-1, -1, 3])] == [[2, 4], [6]]
    with jax.enable_x64(True), pytest.raises(Exception, match=r"returned shape \(1,\)"):
        jax.jit(f.jax_fn)(np.array([-1.0, -1, 3])).block_until_ready()


def test_fallback_warns_and_can_be_refused():
    x = pt.dvector("x")
    with pytest.warns(jl.FallbackWarning, match="Root"):
        pytensor.function([x], Root()(x), mode="JAXLINKER")
    with pytest.raises(jl.UnsupportedOpError, match="Root"):
        link([x], Root()(x), fallback=False)


def test_a_subclass_with_its_own_code_does_not_inherit_our_lowering():
    class Doubled(Eye):
        def perform(self, node, inputs, outputs):
            outputs[0][0] = 2 * np.eye(*inputs)

    n = pt.lscalar("n")
    np.testing.assert_array_equal(link([n], Doubled("float64")(n, n, 0))(2), 2 * np.eye(2))


def test_a_lowering_on_our_registry():
    class Lowered(Root):
        pass

    jl.jax_funcify.register(Lowered)(lambda op: jnp.sqrt)
    compare_transformed(Lowered(), X[0])


def test_wrap_jax():
    with jax.enable_x64(True):
        x = pt.tensor("x", shape=(3,))
        y = pytensor.wrap_jax(lambda x: jnp.sin(x) * x.sum())(x)
        value, slope = link([x], [y, pt.grad(y[0], x)], fallback=False)(X[0])
    np.testing.assert_allclose(value, np.sin(X[0]) * 5.5)
    np.testing.assert_allclose(slope, np.sin(0.5) + np.array([5.5 * np.cos(0.5), 0, 0]))


def test_jax_grad_obeys_gradients_that_the_graph_sets():
    x, inner = pt.dscalar("x"), pt.dscalar()
    steep = OpFromGraph([inner], [inner], pullback=lambda inputs, outputs, g: [100 * g[0]])
    rules = pytensor.gradient
    cost = steep(x) + rules.zero_grad(x) + rules.grad_scale(x, 10) + 7 * rules.grad_clip(x, 0, 2)
    with jax.enable_x64(True):
        assert jax.grad(link([x], cost).jax_fn)(1.0) == 112


@pytest.mark.parametrize(
    "build",
    [
        lambda x, a: pt.switch(x > 0, pt.sqrt(a * x), a * x),
        lambda x, a: pt.switch(pt.isnan(pt.log(x)), 0, (pt.log(x) - a) ** 2),
        lambda x, a: pt.logaddexp(pt.switch(x > 0, a * pt.log(x), -np.inf), a),
    ],
)
def test_jax_grad_stays_out_of_an_untaken_branch(build):
    compare_transformed(lambda x, a: build(x, a).sum(), np.array([-1.0, 2.0]), 1.5)


def test_an_empty_batch_of_unknown_shapes_is_refused_clearly():
    x = pt.dmatrix("x")
    f = link([x], PLACES["blockwise"](Root(), x))
    with pytest.raises(NotImplementedError, match="batch or loop is empty"):
        f(X[:0])


class PairSums(Op):
    """Declares the type of its second input, and returns the shape of its first."""

    def make_node(self, x, seed):
        return Apply(self, [x, seed], [seed.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[1].reshape(-1, 2).sum(0) * 2 * inputs[0]


class TiledSquares(Op):
    def make_node(self, x):
        return Apply(self, [x], [pt.tensor(shape=(6,))])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.tile(inputs[0] ** 2, 3)

    def pullback(self, inputs, outputs, cotangents):
        return [PairSums()(inputs[0], cotangents[0])]


def test_a_static_shape_that_is_borrowed_from_the_wrong_input():
    x, point = pt.dvector("x"), np.array([1.0, 2.0])
    cost = pt.sin(TiledSquares()(x)).sum()
    outputs = [cost, pt.grad(cost, x)]
    expected = pytensor.function([x], outputs, mode="FAST_COMPILE")(point)
    with jax.enable_x64(True):
        for f in (link([x], outputs), jax.jit(jax.value_and_grad(link([x], cost).jax_fn))):
            for got, wanted in zip(f(point), expected):
                np.testing.assert_allclose(got, wanted, strict=True)


def test_a_scalar_that_comes_back_as_a_vector():
    x = pt.dscalar("x")
    double = pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda x: np.array([2 * x]))
    assert float(link([x], double(x) + 1)(2.0)) == 5
