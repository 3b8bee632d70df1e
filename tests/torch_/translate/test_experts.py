"""Grouped products and mixtures of experts, against eager PyTorch."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.test_util import check_grads
from torch import randn

from jaxlinker.numerics.nn.experts import grouped
from jaxlinker.torch.backend import backend
from tests.torch_.agree import Fn, agree, assert_same

ENDS = torch.tensor([0, 8, 8, 88, 96], dtype=torch.int32)  # Empty runs, and one of several tiles.


def products(x, stack, ends):
    by_rows = F.grouped_mm(x, stack, offs=ends)
    return [
        by_rows,
        F.grouped_mm(by_rows, stack.mT, offs=ends),
        F.grouped_mm(stack.mT, x.T, offs=ends),
        F.grouped_mm(x.T, by_rows, offs=ends),
        F.grouped_mm(stack, stack.mT),
    ]


def test_every_form_of_the_grouped_product():
    x, stack = (randn(96, 16) / 4).bfloat16(), (randn(5, 16, 8) / 4).bfloat16()
    f = agree(products, x, stack, ENDS)
    others = torch.tensor([16, 32, 48, 96, 96], dtype=torch.int32)
    assert_same(f(x, stack, others), products(x, stack, others))


def test_the_weights_of_unchosen_experts_and_the_rows_of_other_runs_play_no_part():
    x, stack = randn(100, 4).numpy(), randn(5, 4, 3).numpy()
    stack[[0, 2]], x[8, 0], x[96:] = np.nan, np.inf, np.nan
    result, back = jax.vjp(
        lambda x, stack: grouped(x, stack, ENDS.numpy(), transposed=False, tf32=False), x, stack
    )
    of_x, of_stack = back(np.ones_like(result))
    assert np.isfinite(result).all(1).tolist() == [row != 8 for row in range(100)]
    assert np.isfinite(of_x).all() and not result[96:].any()
    assert np.isfinite(of_stack).all((1, 2)).tolist() == [True, True, True, False, True]


def test_derivatives_in_both_modes_under_vmap():
    def fn(x, stack):
        return jax.vmap(lambda e: grouped(x, stack, e, transposed=True, tf32=False))(ends)

    ends = np.array([[1, 20], [0, 17]], "int32")
    with jax.enable_x64(True):
        check_grads(
            jax.jit(fn), (randn(20, 3).double().numpy(), randn(2, 4, 3).double().numpy()), 1
        )


def test_a_symbolic_number_of_rows():
    fn = jax.jit(lambda x, stack, ends: grouped(x, stack, ends, transposed=False, tf32=False))
    args = randn(96, 4).numpy(), randn(5, 4, 3).numpy(), ENDS.numpy()
    specs = jax.export.symbolic_args_specs(args, ("n, _", None, None))
    exported = jax.export.export(fn, platforms=["cpu", "cuda"])(*specs)
    np.testing.assert_allclose(exported.call(*args), fn(*args), atol=1e-6)


def mixtral():
    hf = pytest.importorskip("transformers")
    config = hf.MixtralConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, vocab_size=4,
        num_attention_heads=2, num_key_value_heads=2, num_local_experts=4, initializer_range=0.5,
    )  # fmt: skip
    return Fn(lambda block, x: block(x), hf.MixtralModel(config).eval().layers[0].mlp)


def test_a_mixture_of_hugging_face():
    agree(mixtral(), randn(2, 5, 8))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixture_through_the_backend(dtype):
    module, x = mixtral().to(dtype), (randn(2, 5, 8) / 4).to(dtype).requires_grad_()

    def gradients(run):
        return torch.autograd.grad(run(x).square().sum(), [x, *module.parameters()])

    compiled = torch.compile(module, backend=backend, fullgraph=True)
    assert_same(gradients(compiled), gradients(module))
