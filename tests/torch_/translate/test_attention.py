"""Attention over long sequences and on a GPU, against eager PyTorch."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import randn

import jaxlinker.torch
from jaxlinker.numerics.nn import attention
from tests.torch_.agree import Fn, agree, agree_with_gradients, assert_same

attend = F.scaled_dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in {"_CPU_BLOCK": 1, "_BLOCK": 1, "_MIN_ROWS": 4, "_SPANS": 2}.items():
        monkeypatch.setattr(attention, name, value)


def on_arrays(x, causal=True, dropout=None):
    return attention.attention(x[0], x[1], x[2], None, causal, None, dropout, False)


@pytest.mark.parametrize("keys", [13, slow(3), slow(30)])
def test_causal_blocks_with_grouped_heads(small_blocks, keys):
    def fn(x):
        key, value = x[:, :2, :keys], x[:, 2:, :keys, :5]
        return attend(x[:, :, -19:], key, value, is_causal=True, enable_gqa=True)

    agree_with_gradients(fn, randn(2, 4, 30, 8))


@pytest.mark.parametrize("shape", [(2, 1, 9, 7), slow((3, 1, 7)), slow((9, 1))], ids=str)
@pytest.mark.parametrize("platform", ["cpu", slow("gpu")])
def test_blocks_with_a_bias_that_broadcasts(small_blocks, monkeypatch, shape, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    module = Fn(lambda bias, *operands: attend(*operands, bias))
    agree_with_gradients(module, randn(shape), randn(2, 3, 9, 4), *randn(2, 1, 3, 7, 4))


def test_a_block_with_a_query_that_sees_no_key(small_blocks):
    mask = torch.rand(9, 9) < 0.5
    mask[6] = False
    agree(Fn(attend), *randn(3, 2, 9, 4).bfloat16(), mask)


def test_each_block_drops_its_own_weights_and_the_gradient_the_same_ones(small_blocks):
    def weights(value):
        zeros = np.zeros((2, 8, 64), "float32")
        keys = np.zeros(value.shape, "float32")
        dropout = 0.25, np.array([1, 2], "uint32")
        return attention.attention(zeros, keys, value, None, False, None, dropout, False)

    value = np.tile(np.eye(64, dtype="float32"), (2, 1, 1))
    found, gradient = map(np.asarray, jax.jit(
        lambda x: (weights(x), jax.grad(lambda x: weights(x).sum())(x))
    )(value))  # fmt: skip
    assert len(np.unique(found.reshape(16, 64), axis=0)) == 16
    assert (found == 0).mean() == pytest.approx(0.25, abs=0.05)
    np.testing.assert_allclose(gradient[..., 0], found.sum(1), rtol=1e-5)


def test_a_gpu_gets_the_fused_kernel_where_that_fits(monkeypatch):
    fused, asked = jax.nn.dot_product_attention, []

    def without_cudnn(*args, implementation, **options):
        asked.append(implementation)
        return fused(*args, **options)

    def fn(x):
        causal = attend(*x, is_causal=True, scale=0.3)
        return causal, attend(x[0, :, :, :3], *x[1:]), attend(*x.float()), attend(*x[..., :4])

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(attention, "_is_ampere", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", without_cudnn)
    x = randn(3, 2, 3, 6, 8).bfloat16()
    f = jaxlinker.torch.compile(fn, (x,), audit=False)  # The audit would trace it once more.
    assert_same(jax.jit(f.jax_fn)(x.float().numpy().astype("bfloat16")), fn(x))
    assert asked == ["cudnn", "cudnn"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_long_sequences_lower_for_cuda(monkeypatch, dtype):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(attention, "_is_ampere", lambda: True)
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(version, lambda: 91100)
    x = jax.ShapeDtypeStruct((3, 1, 8, 32768, 64), dtype)
    traced = jax.jit(jax.value_and_grad(lambda x: on_arrays(x).sum())).trace(x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("__cudnn$fmha" in text) == (dtype == "bfloat16")
    assert "32768x32768" not in text


@pytest.mark.parametrize("causal", [False, True])
def test_the_cpu_kernel_returns_its_normalisers(causal):
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    mask = torch.randn(3, 5).index_fill(0, torch.tensor(1), -torch.inf)
    options = {"is_causal": True} if causal else {"attn_mask": mask, "scale": 0.3}
    arrays = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    agree_with_gradients(lambda *arrays: kernel(*arrays, **options), *arrays)


def test_the_dropout_mask_is_that_of_jaxs_own_draws():
    rng, value = np.array([5, 9], "uint32"), np.eye(32, dtype="float32")[None]
    query = np.zeros((3, 8, 32), "float32")
    found = jax.jit(lambda x: attention.attention(query, x, x, None, False, 1, (0.4, rng), False))
    draws = jax.random.uniform(jax.random.wrap_key_data(rng), query.shape, "float32")
    np.testing.assert_array_equal(found(value) != 0, draws >= 0.4)
