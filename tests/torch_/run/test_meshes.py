"""Data-parallel training steps: inside ``jax.shard_map``, and on a mesh with explicit axes."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn, randn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from jaxlinker import AuditError
from jaxlinker.torch import compile, split_state
from tests.torch_.agree import Fn, assert_same


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        return g * weight, 3 * (g * x).sum((0, 1))


def attend(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def ctc(layer, x):
    ones = torch.ones(len(x), dtype=torch.int64)
    return F.ctc_loss(layer(x).transpose(0, 1), ones[:, None], 3 * ones, ones, reduction="none")


def branching(layer, x):
    return torch.cond(x[0, 0, 0] > 0, lambda x, b: x * b, lambda x, b: x + b, (x, layer.bias))


@torch.library.custom_op("jaxlinker_tests::scaled_on_a_mesh", mutates_args=())
def scaled(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * weight


scaled.register_fake(lambda x, weight: torch.empty_like(x))
scaled.register_autograd(
    Scale.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def linear():
    return nn.Linear(4, 4)


LAYERS = {
    "gru": lambda: Fn(lambda m, x: m(x)[0], nn.GRU(4, 4, batch_first=True)),
    "lstm": lambda: Fn(lambda m, x: m(x)[0], nn.LSTM(4, 4, batch_first=True, bidirectional=True)),
    "custom": lambda: Fn(lambda m, x: Scale.apply(x, m.bias), linear()),
    "checkpoint": lambda: Fn(lambda m, x: checkpoint(m, x, use_reentrant=False), linear()),
    "attention": lambda: Fn(lambda m, x: attend(m(x)), nn.LayerNorm(4)),
    "images": lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.GroupNorm(1, 2), nn.MaxPool1d(2)),
    "cond": lambda: Fn(
        lambda m, x: torch.cat([branching(m, half) for half in x.split(2)]), linear()
    ),
    "callback": lambda: Fn(lambda m, x: scaled(x, m.bias), linear()),
    "ctc": lambda: Fn(ctc, linear()),
    "special": lambda: Fn(lambda m, x: m(x).exp().digamma() + torch.special.i1(m(x)), linear()),
    "solve": lambda: Fn(lambda m, x: torch.linalg.solve(m.weight + torch.eye(4), x.mT), linear()),
    "exponential": lambda: Fn(lambda m, x: torch.linalg.matrix_exp(m(x)[..., :3] / 4), linear()),
}


def gradients(module, y):
    parameters = dict(module.named_parameters())
    found = torch.autograd.grad(y.cos().sum(), [*parameters.values()], materialize_grads=True)
    return dict(sorted(zip(parameters, found)))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "gru" else pytest.mark.slow) for n in LAYERS]
)
def test_shard_map(name):
    module, x = LAYERS[name](), randn(4, 3, 4)
    f = compile(module, (x[:2],))

    @jax.shard_map(out_specs=(P(), P("data")))
    def step(state, x):
        def loss(state):
            y = f.apply(state, x)[0]
            return jax.lax.psum(jnp.cos(y).sum(), "data"), y

        return jax.grad(loss, has_aux=True)(state)

    y = module(x)
    mesh, state, batch = placed(f, x)
    with jax.set_mesh(mesh):
        assert_same(jax.jit(step)(state, batch), (gradients(module, y), y), 2e-4)


@pytest.mark.slow
def test_dropout_with_a_key_for_each_shard():
    x = np.ones((2, 64), "float32")
    f, key = compile(nn.Dropout(), (x[:1],)), jax.random.key(0)

    def dropped(x, number):
        return f.apply({"random_key": jax.random.fold_in(key, number)}, x)[0]

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    found = jax.jit(mapped(lambda x: dropped(x, jax.lax.axis_index("data"))))(x)
    np.testing.assert_array_equal(found, np.concatenate([dropped(x[:1], i) for i in (0, 1)]))


@pytest.mark.slow
def test_a_first_call_under_a_named_axis_is_audited():
    x = np.ones((2, 3), "float32")
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    for transform, example in (
        (jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data")), x[:1]),
        (partial(jax.vmap, axis_name="data"), x[0]),
    ):
        f = compile(lambda x: x + torch.compiler.is_exporting(), (example,))
        with pytest.raises(AuditError, match="result 0 is 2"):
            jax.jit(transform(f.jax_fn))(x)


def placed(f, x):
    mesh = jax.make_mesh((2,), ("data",))
    batch = jax.device_put(x.numpy(), NamedSharding(mesh, P("data")))
    return mesh, jax.device_put(f.state, NamedSharding(mesh, P())), batch


def test_an_embedding_on_explicit_axes():
    module, ids = nn.Embedding(8, 4), torch.randint(8, (4, 3))
    f = compile(module, (ids,))
    mesh, state, batch = placed(f, ids)
    for context in (lambda: jax.set_mesh(mesh), nullcontext):
        with context():
            for apply in (jax.jit(f.apply), f.apply):
                found = apply(state, batch)[0]
                assert_same(found, module(ids))
                assert found.sharding.spec == P("data", None, None)


def model_and_batch(name):
    if name == "cnn":
        layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0)
        return nn.Sequential(*layers, nn.Linear(16, 3)), randn(4, 1, 6, 6)
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(name, **sizes, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()

    def logits(model, ids):
        found = model(ids, attention_mask=ids >= 0, labels=ids)
        return found.logits + found.loss

    return Fn(logits, model), torch.randint(9, (4, 5))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnn", "bert", "gpt2"])
def test_a_training_step_on_explicit_axes(name):
    module, x = model_and_batch(name)
    f = compile(module, (x,))
    mesh, state, batch = placed(f, x)
    weights, _, buffers = split_state(module, state)

    def loss(weights, batch):
        y, new = f.apply(weights | buffers, batch)
        return jnp.cos(y).sum(), (y, new)

    with jax.set_mesh(mesh):
        found, (y, new) = jax.jit(jax.grad(loss, has_aux=True))(weights, batch)
    expected = module(x)
    assert_same([y, found], [expected, gradients(module, expected)], 3e-4)
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves([found, new]))
    for name, buffer in module.named_buffers():
        np.testing.assert_allclose(new[name], buffer, atol=1e-5)
