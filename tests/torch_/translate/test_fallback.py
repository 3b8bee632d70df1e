"""An operator without a translation runs in PyTorch."""

import pickle

import jax
import pytest
import torch
from torch import nn, randn
from torch.fx.experimental.proxy_tensor import make_fx

import jaxlinker as jl
from jaxlinker.torch import compile
from jaxlinker.torch.run.passes import Pass
from jaxlinker.torch.run.stateful import Settings
from tests.torch_.agree import Fn, agree, agree_with_gradients, assert_same, recent

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")


def custom(example, mutates=()):
    def define(fn):
        operator = torch.library.custom_op(f"fallback_tests::{fn.__name__}", mutates_args=mutates)
        (operator := operator(fn)).register_fake(example)
        return operator

    return define


@custom(lambda x, power: (torch.empty_like(x), x.new_empty((), dtype=torch.int64)))
def raised(x: torch.Tensor, power: int) -> tuple[torch.Tensor, torch.Tensor]:
    if x.isnan().any():
        raise ZeroDivisionError("a NaN")
    return x**power, x.argmax()


raised.register_autograd(
    lambda context, gradient, _: (gradient * context.saved_tensors[0], None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


@custom(lambda x, y: None, mutates=["x"])
def accumulate(x: torch.Tensor, y: list[torch.Tensor]) -> None:
    x.add_(sum(y))


@custom(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


def test_a_write_in_place_is_not_made_on_a_copy():
    module = make_fx(lambda x, y: (x.igammac_(y), y), tracing_mode="fake")(randn(2), randn(2))
    with pytest.raises(jl.UnsupportedOpError, match="igammac_"):
        Pass(module, Settings())


def test_values_gradients_errors_and_a_warning():
    module, x = Fn(lambda layer, x: raised(layer(x), 3), nn.Linear(3, 3)), randn(2, 3)
    with pytest.warns(jl.FallbackWarning, match="fallback_tests.raised"):
        f = agree_with_gradients(module, x)
    with pytest.raises(ZeroDivisionError, match="a NaN"):
        f(x * torch.nan)
    assert_same(pickle.loads(pickle.dumps(f))(x), module(x))
    assert_same(jax.vmap(f.jax_fn)(x.numpy()[None])[0][0], module(x)[0])
    with pytest.raises(jl.UnsupportedOpError, match="fallback_tests.raised"):
        compile(module, (x,), fallback=False)


def mutate(x):
    y = x * 2
    accumulate(y[1:], [x[1:], x[:-1]])
    return y


@slow
@pytest.mark.parametrize("fn", [mutate, lambda x: positives(x).exp()])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_writes_and_lengths_that_depend_on_data(fn, dtype):
    x = randn(6, dtype=dtype)
    agree(fn, x)
    assert_same(torch.compile(fn, backend="jaxlinker")(x), fn(x))


@slow
def test_an_operator_without_a_gradient_never_gives_zeros():
    @custom(torch.empty_like)
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    f = agree(lambda x: opaque(x), randn(2))
    with pytest.raises(Exception, match="no autograd formula"):
        jax.grad(lambda x: f.jax_fn(x).sum())(randn(2).numpy()).block_until_ready()


@slow
def test_under_the_backend():
    def fn(x):
        return raised(x.sin(), 3)[0].sum()

    compiled = torch.compile(fn, backend="jaxlinker", dynamic=True)
    for length in (3, 4):
        x = randn(length, requires_grad=True)
        assert_same(*(torch.autograd.grad(g(x), x) for g in (compiled, fn)))
    torch.compiler.reset()
    with pytest.raises(Exception, match="no translation"):
        torch.compile(fn, backend="jaxlinker", options={"fallback": False})(x)


@recent
def test_a_chunked_loss_has_the_gradients_that_the_export_did_not_ask_for():
    def loss(layer, x, labels):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2, allow_retain_graph=True)
        return nn.functional.linear_cross_entropy(x, layer.weight, labels, options=options)

    agree_with_gradients(Fn(loss, nn.Linear(3, 4, False)), randn(5, 3), torch.arange(5) % 4)
