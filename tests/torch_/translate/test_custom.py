"""A user's translation keeps the operator's backward pass, and its shapes are checked."""

import itertools
import pickle

import jax
import pytest
import torch
from torch import randn

import jaxlinker as jl
from jaxlinker.torch import compile, translates
from tests.torch_.agree import agree, agree_with_gradients, assert_same

numbers = itertools.count()


def define(schema, fn, translation, backward=None, setup=None):
    operator = torch.library.custom_op(
        f"custom_tests::op{next(numbers)}", fn, mutates_args=(), schema=schema
    )
    operator.register_fake(fn)
    if backward is not None:
        operator.register_autograd(backward, setup_context=setup)
    translates(operator)(translation)
    return operator


def unary(*args):
    return define("(Tensor x) -> Tensor", *args)


def gradient(f):
    return jax.grad(lambda x: f.jax_fn(x).sum())


def test_a_straight_through_estimator_at_any_size():
    quantize = unary(torch.round, jl.round, lambda ctx, g: g)
    f = compile(lambda x: quantize(x) * x, (randn(3),))
    for x in map(randn, (3, 4, 5)):
        assert_same([f(x), gradient(f)(x.numpy())], [x.round() * x, x.round() + x])


@pytest.mark.slow
def test_several_results_and_saved_tensors():
    def setup(ctx, inputs, output):
        ctx.save_for_backward(inputs[0][1], *output)
        ctx.scale = inputs[1]

    def backward(ctx, g, _):
        y, product, top = ctx.saved_tensors
        return [g * product * top, (g * y).add_(ctx.scale)], None

    operator = define(
        "(Tensor[] xs, float scale) -> (Tensor, Tensor)",
        lambda xs, scale: (xs[0] * xs[1] * scale, xs[0].argmax()),
        lambda xs, scale: [xs[0] * xs[1] * scale, jl.argmax(xs[0])],
        backward,
        setup,
    )
    x = torch.tensor([0.5, -1.0, 2.0])
    agree_with_gradients(lambda x: [operator([x, x.sin()], 2.0), operator([x, x], 0.5)], x)


def test_a_second_derivative_through_a_saved_result_and_the_operator_itself():
    operator = unary(
        torch.sin,
        jl.sin,
        lambda ctx, g: g * operator(ctx.saved_tensors[0]),
        lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    x = randn(3, requires_grad=True)
    first = gradient(compile(lambda x: operator(x), (x,)))
    (expected,) = torch.autograd.grad(operator(x).sum(), x, create_graph=True)
    found = jax.grad(lambda x: first(x).sum())(x.detach().numpy())
    assert_same(found, *torch.autograd.grad(expected.sum(), x))


def test_a_backward_pass_that_cannot_be_traced_refuses_only_the_gradient():
    operator, x = unary(torch.sin, jl.sin, lambda ctx, g: g if g.sum() > 0 else -g), randn(3)
    f = agree(lambda x: operator(x), x)
    with pytest.raises(NotImplementedError, match="custom_tests.op.*cannot be traced"):
        gradient(f)(x.numpy())


@pytest.mark.slow
def test_an_operator_that_was_defined_in_parts():
    torch.library.define(name := "custom_tests::in_parts", "(Tensor x) -> Tensor")
    torch.library.impl(name, "default", torch.round)
    torch.library.register_autograd(name, lambda ctx, g: 3 * g)
    translates("custom_tests.in_parts.default")(jl.round)
    f = agree_with_gradients(lambda x: torch.ops.custom_tests.in_parts(x), 3 * randn(3))
    assert_same(pickle.loads(pickle.dumps(f))(torch.ones(3)), torch.ones(3))


@pytest.mark.parametrize("wrong", [jl.sum, lambda x: x[:1], lambda x: None, lambda x: [x]])
def test_a_result_of_another_shape_is_refused(wrong):
    operator, x = unary(torch.sin, wrong), randn(3)
    with pytest.raises((RuntimeError, TypeError), match="translation of custom_tests.op"):
        compile(lambda x: operator(x) + x, (x,))(x)


def test_a_dynamic_length_is_checked_under_the_backend():
    operator = unary(lambda x: x.repeat(2), lambda x: jl.concatenate([x, x[:3]]))
    compiled, x = torch.compile(lambda x: operator(x), backend="jaxlinker", dynamic=True), randn(3)
    assert_same(compiled(x), operator(x))
    with pytest.raises(RuntimeError, match="another length"):
        compiled(randn(4))
