"""Comparing a table of PyTorch expressions with eager PyTorch, all in one compiled program."""

import jax
import numpy as np
import torch
from torch.utils import _pytree as pytree

import jaxlinker.torch

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-5, torch.float64: 1e-11}


class Table(torch.nn.Module):
    """Applies each function of a table to the same arguments."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def forward(self, *args):
        return {name: pytree.tree_leaves(row(*args)) for name, row in self.rows.items()}


def compile_rows(rows, *args, dynamic_shapes=None):
    program = torch.export.export(Table(rows), args, dynamic_shapes=dynamic_shapes)
    return jaxlinker.torch.compile(program)


def to_torch(x):
    dtype = getattr(torch, x.dtype.name)
    return torch.tensor(np.array(x, "float32" if dtype is torch.bfloat16 else None), dtype=dtype)


def assert_same(found, expected, exact=False):
    """Compare tables of results, and name every row that differs."""
    faults = []
    for name, tensors in expected.items():
        for x, like in zip(found[name], tensors, strict=True):
            tolerance = 0 if exact else TOLERANCES.get(like.dtype.to_real(), 0)
            try:
                torch.testing.assert_close(
                    to_torch(x), like, rtol=tolerance, atol=tolerance, equal_nan=True
                )
            except AssertionError as error:
                faults.append(f"{name}: {' '.join(str(error).split())}")
    assert not faults, "\n".join(faults)


def check_values(rows, *args, exact=False):
    assert_same(compile_rows(rows, *args)(*args), Table(rows)(*args), exact)


def check_gradients(rows, *args):
    """Compare the gradients of a random sum of each row's first result, in all float arguments."""

    class Separate(torch.nn.Module):
        def forward(self, copies):
            return {name: pytree.tree_leaves(rows[name](*copies[name]))[0] for name in rows}

    torch.manual_seed(0)
    copies = {name: [x.clone().requires_grad_() for x in args] for name in sorted(rows)}
    outputs = Separate()(copies)
    weights = {name: torch.randn_like(y) for name, y in outputs.items()}
    torch.autograd.backward(list(outputs.values()), list(weights.values()))
    expected = pytree.tree_map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad, copies)

    copies = pytree.tree_map(torch.detach, copies)
    compiled = jaxlinker.torch.compile(Separate(), (copies,))

    def score(arrays):
        return sum((y * weights[k].numpy()).sum() for k, y in compiled.jax_fn(arrays).items())

    with jax.enable_x64(True):
        found = jax.jit(jax.grad(score))(pytree.tree_map(torch.Tensor.numpy, copies))
    assert_same(found, expected)
