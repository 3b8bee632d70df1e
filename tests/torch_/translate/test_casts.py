"""Casts to floats of eight bits and from constant doubles, against eager PyTorch."""

import jax
import numpy as np
import pytest
import torch

import jaxlinker.torch

KINDS = [getattr(torch, f"float8_{k}") for k in "e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu".split()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
def test_every_kind_rounds_and_overflows_as_in_eager(dtype):
    def casts(x):
        copied = torch.empty_like(x, dtype=KINDS[0]).copy_(x)
        return [*(x.to(kind) for kind in KINDS), copied, x.to(KINDS[2]).to(KINDS[0])]

    # Every bfloat16, which covers all ties, and the doubles just beyond those.
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).double()
    x = torch.cat([x, x * (1 + 1e-12), x * (1 + 1e-6)])
    x = x[(x == 0) | ~(x.abs() < 1e-37)].to(dtype)
    for found, expected in zip(jaxlinker.torch.compile(casts, (x,))(x), casts(x), strict=True):
        assert str(expected.dtype) == f"torch.{found.dtype}"
        np.testing.assert_array_equal(np.asarray(found).astype("float32"), expected.float())


def test_gradients_pass_through_and_overflow_as_in_eager():
    def fn(x, weights):
        return (x.to(KINDS[0]).float() * weights).sum()

    x, weights = torch.tensor([3.0, 500.0, -1.0]), torch.tensor([1.1, 2.0, -9000.0])
    f = jaxlinker.torch.compile(fn, (x, weights))
    found = jax.vmap(jax.grad(f.jax_fn))(x.numpy()[None], weights.numpy()[None])
    np.testing.assert_array_equal(found[0], torch.func.grad(fn)(x, weights))


def test_a_constant_table_of_doubles_keeps_its_digits_with_64_bits_off():
    def fn(x):
        angles = 1e9 + torch.arange(4, dtype=torch.float64) / torch.tensor(3.0).double()
        return x * angles.sin().to(x.dtype)

    x = torch.ones(4)
    f = jaxlinker.torch.compile(fn, (x,))
    with jax.enable_x64(False):
        found = jax.jit(jax.grad(lambda x: f.jax_fn(x).sum()))(x.numpy())
    np.testing.assert_allclose(found, fn(x), rtol=1e-6)
