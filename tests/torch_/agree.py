"""Comparing compiled programs with eager PyTorch."""

import copy

import jax
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import jaxlinker.torch
from jaxlinker.torch.run.tensors import to_numpy

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float64": 1e-11, "complex128": 1e-11}
recent = pytest.mark.skipif(torch.__version__ < "2.13", reason="see docs/limits.md")


class Fn(torch.nn.Module):
    """Calls ``fn(*layers, *args)``, with the layers as submodules."""

    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, torch.nn.ModuleList(layers)

    def forward(self, *args, **kwargs):
        return self.fn(*self.layers, *args, **kwargs)


def assert_same(found, expected, tolerance=None):
    """Assert equal structures, shapes and dtypes, and close values."""
    found, found_spec = pytree.tree_flatten_with_path(found)
    expected, expected_spec = pytree.tree_flatten(expected)
    assert found_spec == expected_spec
    for (path, got), want in zip(found, expected):
        where = pytree.keystr(path)
        if not isinstance(want, torch.Tensor):
            assert got == want, where
            continue
        got = to_numpy(got) if isinstance(got, torch.Tensor) else np.asarray(got)
        want = to_numpy(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), where
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want, err_msg=where)
        else:
            close = tolerance or TOLERANCES.get(want.dtype.name, 3e-5)
            np.testing.assert_allclose(
                got.astype(complex), want.astype(complex), close, close, err_msg=where
            )


def agree(module, *args, **kwargs):
    """Compile a module or a function, compare one call with eager PyTorch, and return it."""
    f = jaxlinker.torch.compile(module, args, kwargs)
    assert_same(f(*args, **kwargs), module(*copy.deepcopy(args), **kwargs))
    return f


def score(outputs, cos):
    """Return a scalar that depends on every floating-point output."""
    leaves = [y for y in pytree.tree_leaves(outputs) if y is not None]
    return sum(cos(y).sum() for y in leaves if "float" in str(y.dtype))


def agree_with_gradients(module, x, *rest):
    """Like `agree`, and compare the gradients for the parameters and `x` with autograd's."""
    module = module if isinstance(module, torch.nn.Module) else Fn(module)
    f = jaxlinker.torch.compile(module, (x, *rest))
    state, parameters = f.state, dict(module.named_parameters())

    def loss(moving, x):
        return score(f.apply(state | moving, x, *rest)[0], jax.numpy.cos)

    found = jax.jit(jax.grad(loss, (0, 1)))({name: state[name] for name in parameters}, x.numpy())
    outputs = f(x, *rest)
    x = x.clone().requires_grad_()
    expected = module(x, *rest)
    assert_same(outputs, expected)
    wanted = [*parameters.values(), x]
    module.zero_grad()
    score(expected, torch.cos).backward()  # A reentrant checkpoint refuses `autograd.grad`.
    gradients = [torch.zeros_like(y) if y.grad is None else y.grad for y in wanted]
    assert_same([*map(found[0].get, parameters), found[1]], gradients, 3e-4)
    return f
