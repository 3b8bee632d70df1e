"""Axes that `compile` is told will vary."""

import pytest
import torch
from torch import nn

import jaxlinker as jl
import jaxlinker.torch
from tests.torch_.agree import Fn, assert_same


def pooled(layer, ids, mask=None):
    return layer(ids).mean(1) if mask is None else (layer(ids) * mask[..., None]).sum(1)


def test_one_export_serves_all_declared_lengths(exports):
    module, axes = Fn(pooled, nn.Embedding(9, 4)), {0: "batch", 1: "length"}

    def call(*shape):
        return (torch.randint(9, shape),), {"mask": torch.rand(shape)}

    # Lengths that are equal in the example are not taken to be equal.
    f = jaxlinker.torch.compile(module, *call(3, 3), symbolic_axes={0: axes, "mask": axes})
    for shape in [(3, 3), (2, 5), (7, 2), (4, 4)]:
        args, kwargs = call(*shape)
        assert_same(f(*args, **kwargs), module(*args, **kwargs))
    assert len(exports) == 1
    history = f._history(f._bind(args, kwargs).stateful)
    assert history.count == history.padded == 1

    # A length of 1 and other keywords each need an export, in which the axes are open too.
    for args, kwargs in [call(1, 5), call(1, 6), (call(2, 5)[0], {}), (call(3, 6)[0], {})]:
        assert_same(f(*args, **kwargs), module(*args, **kwargs))
    assert len(exports) == 3


def test_an_axis_that_was_not_declared_may_still_change(exports):
    module = nn.Softmax(1)
    f = jaxlinker.torch.compile(module, (torch.ones(2, 3),), symbolic_batch=True)
    for x in (torch.randn(4, 3), torch.randn(4, 5), torch.randn(6, 7)):
        assert_same(f(x), module(x))
    assert len(exports) == 2


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({0: {0: "batch", 1: "width"}}, r"needs the size of args\[0\]"),
        ({"x": {0: "batch"}}, r"names \['x'\]"),
        ({0: {2: "depth"}}, "no array with an axis 2"),
        ({0: {0: "n", 1: "n"}}, "must have one length"),
    ],
)
def test_a_wrong_declaration_is_refused(axes, message):
    with pytest.raises(jl.ExportError, match=message):
        jaxlinker.torch.compile(nn.Linear(3, 2), (torch.ones(2, 3),), symbolic_axes=axes)


def test_a_program_takes_no_declaration():
    program = torch.export.export(nn.ReLU(), (torch.ones(2),))
    with pytest.raises(TypeError, match="dynamic_shapes"):
        jaxlinker.torch.compile(program, symbolic_batch=True)


def test_a_strided_example_is_not_taken_for_contiguous():
    def copied_if_strided(x):
        x = x * 1
        x.contiguous().add_(1)
        return x

    x = torch.zeros(3, 2).T
    f = jaxlinker.torch.compile(copied_if_strided, (x,), symbolic_batch=True, audit=False)
    for given in (x, x.contiguous()):
        assert_same(f(given), copied_if_strided(given))
