"""Where PyTorch's decompositions differ from its kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from jaxlinker.torch import compile
from tests.torch_.agree import Fn, agree, agree_with_gradients, assert_same, recent
from tests.torch_.test_backend import train_both_ways

RETURN_THEIR_INPUT = [
    lambda x: F.dropout(x, training=False),
    lambda x: F.dropout(x, 0.0),
    lambda x: torch.dropout(x, 0.5, train=False),
    lambda x: F.dropout1d(x, training=False),
    lambda x: F.alpha_dropout(x),
    lambda x: torch.atleast_2d(x),
    lambda x: torch.broadcast_tensors(x, x[0])[0],
    lambda x: torch.cartesian_prod(x[0]),
    lambda x: torch.meshgrid(x[0], indexing="ij")[0],
    lambda x: torch.einsum("ij->ji", x),
    lambda x: x.sum_to_size(x.shape),
    lambda x: x.type_as(x),
    lambda x: x.to(x.dtype).float().contiguous().cpu(),
    lambda x: x.conj_physical(),
    lambda x: (+x).real.conj().resolve_conj().resolve_neg(),
]


def written_through(x, operators=RETURN_THEIR_INPUT):
    results = []
    for same in operators:
        y = x + 1
        z = same(y)
        z.mul_(2)
        y.sub_(0.5)
        results += [y, z]
    return results


@pytest.mark.parametrize("check", [agree_with_gradients, train_both_ways])
def test_a_write_reaches_the_input_that_an_operator_returned(check):
    check(Fn(written_through), 3 * randn(2, 3))


@pytest.mark.parametrize(
    "check", [agree_with_gradients, pytest.param(train_both_ways, marks=recent)]
)
def test_a_write_reaches_the_dense_input_of_to_dense(check):
    check(Fn(lambda x: written_through(x, [lambda y: y.to_dense()])), 3 * randn(2, 3))


@pytest.mark.slow
def test_an_idle_dropout_without_gradients_and_in_a_branch():
    idle = nn.Dropout().eval()

    def fn(x):
        with torch.no_grad():
            y = idle(x)
        return y * x

    agree_with_gradients(fn, x := randn(3))
    agree(lambda x: torch.cond(x.sum() > 0, lambda x: idle(x.sin()), torch.cos, (x,)), x)
    program = torch.export.export(idle, (x,))
    before = program.graph_module.code
    assert_same(compile(program)(x), x)
    assert program.graph_module.code == before


@pytest.mark.parametrize("check", [agree_with_gradients, train_both_ways])
def test_weight_normalisation_of_a_vector(check):
    layer = nn.utils.parametrizations.weight_norm(nn.PReLU(4))
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    check(layer, -randn(2, 4).abs())


def test_compiling_leaves_the_graphs_of_a_program_as_they_were():
    def forward(first, second, x, rows):
        x[rows]
        y = F.dropout(first(x), training=False)
        with torch.no_grad():
            z = y.mul_(2).sin()
        return second(y + z)

    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    args = randn(3, 2), torch.tensor([1])
    program = torch.export.export(module := Fn(forward, first, second), args)
    before = [(part.code, str(part.graph)) for part in program.graph_module.modules()]
    assert_same(compile(program)(*args), module(*args))
    assert [(part.code, str(part.graph)) for part in program.graph_module.modules()] == before
