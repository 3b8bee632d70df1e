"""Autograd inside a forward pass: custom Functions, checkpoints and ``torch.autograd.grad``."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from jaxlinker.torch import compile
from tests.torch_.agree import Fn, agree, agree_with_gradients, assert_same

slow = pytest.mark.slow


class Round(Function):
    """Straight through, inside a bound."""

    @staticmethod
    def forward(context, x, bound):
        context.save_for_backward(x)
        context.bound = bound
        return x.round()

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        gradient[context.saved_tensors[0].abs() > context.bound] = 0
        return gradient, None


class Several(Function):
    @staticmethod
    def forward(x, bias):
        y = (x + bias).exp()
        return y, y.argmax(-1), x * 2, y * 3

    @staticmethod
    def setup_context(context, inputs, outputs):
        context.save_for_backward(outputs[0], outputs[1])
        context.mark_non_differentiable(outputs[1], outputs[3])

    @staticmethod
    def backward(context, first, _, third, __):
        y, top = context.saved_tensors
        return first * y * 2 + third * top[..., None], first  # Autograd sums the second.


class InPlace(Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(context, gradient):
        return gradient * 5


class Reverse(Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Cube(Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * 4 * context.saved_tensors[0] ** 2


def test_a_custom_function_keeps_its_backward_pass():
    def fn(layer, x):
        y = layer(x)
        z = y + 1
        InPlace.apply(z)
        return Round.apply(3 * y, 1.5), Several.apply(x, layer.bias), z, Reverse.apply(y) * y

    f = agree_with_gradients(Fn(fn, nn.Linear(3, 3)), randn(4, 3))
    rows = randn(2, 4, 3).numpy()
    slope = jax.grad(lambda x: f.jax_fn(x)[0].sum())
    np.testing.assert_allclose(jax.jit(jax.vmap(slope))(rows)[1], jax.jit(slope)(rows[1]), 1e-5)


cube, in_place = Cube.apply, InPlace.apply


def written_afterwards(layer, x):
    z = layer(x) + 1
    y = in_place(z)
    y.relu_()
    w = cube(y)
    w.mul_(0.1)
    return z, cube(w)


def in_a_jacobian(layer, x):
    row = x[0].requires_grad_()
    return layer(x) @ torch.autograd.functional.jacobian(cube, row, create_graph=True)


def passed_through(layer, x):
    y, row = checkpoint(lambda x, row: (layer(x), row), x, x[0], use_reentrant=True)
    y += row
    return y


def with_defaults(layer, x):
    class Scale(Function):
        @staticmethod
        def forward(x, factor=2.0):
            return x.mul_(factor)

        @staticmethod
        def setup_context(context, inputs, output):
            context.mark_dirty(inputs[0])
            context.factor = inputs[1]

        @staticmethod
        def backward(context, gradient):
            return gradient / context.factor, None

    return Scale.apply(Scale.apply(layer(x)), 0.75)


@pytest.mark.parametrize("fn", [written_afterwards, in_a_jacobian, passed_through, with_defaults])
def test_the_result_of_a_function_is_a_tensor_like_any_other(fn):
    agree_with_gradients(Fn(fn, nn.Linear(3, 3)), randn(2, 3) / 2)


@slow
def test_a_custom_function_of_complex_numbers():
    class Twist(Function):
        forward = staticmethod(lambda context, z: z * z)
        backward = staticmethod(lambda context, gradient: gradient * (1 + 2j))

    agree_with_gradients(lambda x: Twist.apply(torch.complex(x, x.cos())).abs(), randn(3))


def block(layer, x):
    return layer(x).tanh().sin()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_computed_again_with_the_same_mask(reentrant):
    def fn(layer, x):
        return checkpoint(block, layer, x, use_reentrant=reentrant)

    agree_with_gradients(Fn(fn, nn.Linear(3, 3)), randn(2, 3))

    def drop(x):
        return checkpoint(lambda x: F.dropout(x.exp()), x, use_reentrant=reentrant)

    f, x = compile(drop, (torch.ones(64),)), randn(64).numpy()
    both = jax.jit(jax.grad(lambda x: ((y := f.jax_fn(x)).sum(), y), has_aux=True))
    slope, y = both(x)
    assert 0 < np.count_nonzero(y) < 64
    np.testing.assert_allclose(slope, y, 1e-6)
    assert str(both.trace(x).jaxpr).count("= exp ") == 2


@slow
def test_checkpoints_nest_and_hold_functions_and_statistics():
    def inner(norm, x):
        y, top = checkpoint(lambda x: Cube.apply(x).max(0), x, use_reentrant=False)
        return F.layer_norm(x, [3]) + y + norm(x), top

    def fn(norm, x):
        y, top = checkpoint(inner, norm, x, use_reentrant=False)
        return y[top]

    agree_with_gradients(Fn(fn, nn.BatchNorm1d(3)), randn(4, 3))


def forces(net, x):
    x = x if x.requires_grad else x.requires_grad_()
    energy = net(x).tanh().sum()
    return energy, -torch.autograd.grad(energy, x, create_graph=True)[0]


def penalty(net, x):
    mixed = (0.3 * x + 0.7 * x.flip(0)).detach().requires_grad_(True)
    scores = net(mixed).sin()
    (slope,) = torch.autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True)
    return (slope.norm(dim=1) - 1) ** 2


def second_order(net, x):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)


def in_weights(net, x):
    hidden = net(x)
    found = torch.autograd.grad((hidden**3).sum(), [net.weight, hidden], create_graph=True)
    return found, torch.autograd.grad(hidden.cos().sum(), net.bias, retain_graph=True)[0] * hidden


def through_a_function(net, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(Cube.apply(net(x)).sum(), x, create_graph=True)


def unused(net, x):
    x, other = x.detach().requires_grad_(), x.detach().requires_grad_()
    return torch.autograd.grad(net(x).sin().sum(), [x, other], allow_unused=True, create_graph=True)


def jacobian(net, x):
    row = x[0].requires_grad_()
    return torch.autograd.functional.jacobian(lambda x: net(x).sin(), row, create_graph=True)


RARER = penalty, second_order, in_weights, through_a_function, unused, jacobian


@pytest.mark.parametrize("fn", [forces, *(pytest.param(fn, marks=slow) for fn in RARER)])
def test_grad_inside_forward(fn):
    agree_with_gradients(Fn(fn, nn.Linear(3, 2)), randn(4, 3))


@slow
def test_grad_inside_forward_where_the_caller_has_turned_gradients_off():
    module = Fn(torch.enable_grad()(forces), nn.Linear(3, 2))
    with torch.no_grad():
        agree(module, randn(4, 3))


def test_code_that_detaches_what_needs_no_gradient_never_gives_zeros():
    f = agree(lambda x: (x if x.requires_grad else x.detach()).sin().sum(), torch.ones(2))
    with pytest.raises(NotImplementedError, match="heard no"):
        jax.grad(f.jax_fn)(np.ones(2, "float32"))


def test_backward_inside_forward_is_refused():
    with pytest.raises(NotImplementedError, match="torch.autograd.grad"):
        compile(Fn(lambda net, x: net(x).sum().backward(), nn.Linear(2, 2)), (randn(2),))


def test_a_dtype_follows_the_autocast_of_its_own_call():
    layer, x = nn.Linear(4, 4), randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        f = agree(layer, x)
    assert_same(f(x), layer(x))


@pytest.mark.parametrize("materialize", [True, False])
def test_a_backward_pass_gets_none_for_an_unread_output_if_it_asks(materialize):
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(materialize)
            return x * 2, x * 3, x.long()

        @staticmethod
        def backward(ctx, unread, read, whole):
            return read * (3 + (unread is None) + 2 * (whole is None))

    agree_with_gradients(lambda x: Counting.apply(x)[1], torch.randn(3))


def test_a_backward_pass_that_asks_for_none_never_gets_zeros():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first if second is None else first * 2 + second * 3

    f = agree_with_gradients(lambda x: Pair.apply(x), x := torch.randn(3))
    with pytest.raises(NotImplementedError, match="do not reach this loss"):
        jax.grad(lambda x: f.jax_fn(x)[0].sum())(x.numpy())
