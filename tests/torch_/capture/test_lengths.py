"""Lengths that depend on data and turn out to be 0 or 1, and branches on data."""

import pickle

import pytest
import torch
from torch import nn, tensor

from jaxlinker.torch import compile
from tests.torch_.agree import Fn, assert_same

ROWS = [[1.0, -2.0, 3.0], [-1.0, 5.0, -3.0], [-1.0, -5.0, -3.0], [1.0, 5.0, 3.0], [2.0, -1.0, -1.0]]
COMMON = {
    "squeeze": lambda x: x[x > 0].squeeze(),
    "broadcast": lambda x: x - x[x > 0],
}
RARER = {
    "nonzero": lambda x: x[(x > 0).nonzero().squeeze()] * 2,
    "squeeze one axis": lambda x: torch.where(x > 0)[0][:, None].squeeze(0),
    "two lengths": lambda x: x[x > 0] * x[x < 0],
    "unique": lambda x: x.sign().unique().squeeze(),
    "item": lambda x: torch.ones((x > 0).sum().item()).squeeze(),
    "expand": lambda x: x[x > 0].expand(3),
    "written": lambda x: x.clone().copy_(x[x > 0]),
    "masked write": lambda x: x.clone().index_put_((x < 0,), x[x > 0]),
    "where": lambda x: torch.where(x > 0, x, x[x > 0]),
    "rank": lambda x: (y := x[x > 0].squeeze()).sum() + y.dim(),
    "batched product": lambda x: x[x > 0][:, None, None] @ x[:, None, None],
}


@pytest.mark.parametrize(
    "fn",
    [pytest.param(fn, id=name) for name, fn in COMMON.items()]
    + [pytest.param(fn, id=name, marks=pytest.mark.slow) for name, fn in RARER.items()],
)
def test_every_length_gives_eagers_result_or_error(fn):
    f = compile(fn, (tensor(ROWS[3]),))
    for x in map(tensor, ROWS):
        try:
            expected = fn(x)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                f(x)
        else:
            assert_same(f(x), expected)


def count(norm, x):
    norm.num_batches_tracked += 1
    return x[x > 0].squeeze()


@pytest.mark.slow
def test_a_call_that_is_made_again_counts_once_and_pickles():
    x = tensor(ROWS[1])
    f = compile(Fn(count, nn.BatchNorm1d(1)), (x,))
    assert f(x).shape == ()
    f = pickle.loads(pickle.dumps(f))
    assert f(x).shape == () and f.state["layers.0.num_batches_tracked"] == 2


def test_an_exported_program_refuses_to_squeeze_one_element():
    f = compile(torch.export.export(Fn(COMMON["squeeze"]), (tensor(ROWS[0]),)))
    with pytest.raises(RuntimeError, match="compile the module itself"):
        f(tensor(ROWS[1]))


@pytest.mark.parametrize(
    "fn", [lambda x: x.exp() if x.sum() > 0 else -x, lambda x: x * float(x.detach().numpy().sum())]
)
def test_a_branch_on_data_is_pointed_to_the_backend_and_runs_there(fn):
    with pytest.raises(Exception, match='backend="jaxlinker"'):
        compile(fn, (tensor(ROWS[0]),))
    compiled = torch.compile(fn, backend="jaxlinker")
    for x in map(tensor, ROWS[1:3]):
        assert_same(compiled(x), fn(x))
