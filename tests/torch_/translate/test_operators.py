"""Views, indexing, sizes that depend on data, and control flow, against eager PyTorch."""

import jax
import numpy as np
import pytest
import torch
from torch import randn, tensor
from torch._higher_order_ops.map import map as map_over
from torch._higher_order_ops.scan import scan

import jaxlinker as jl
import jaxlinker.torch
from tests.torch_.agree import agree, agree_with_gradients, assert_same


def test_views():
    def fn(x):
        return [
            x.permute(2, 0, 1).reshape(4, -1)[1:, ::2],
            x[:, :1].squeeze().unsqueeze(-1).expand(2, -1, -1, 3),
            x.flip(0, -1).roll(2, 1).repeat(2, 1, 2, 1),
            x.split([1, 3], -1),
            x.unbind(1),
            torch.cat([x, torch.zeros(0), x.int()], 1),
            x.diagonal(-1, 2, 0),
            x.diagonal(7),
            x.unfold(2, 2, 2),
            x[1].t().as_strided((2, 3), (5, 1)),
            (x.transpose(0, 2) + 1).as_strided((3, 2), (1, 6), 2),
            (x * 100).to(torch.uint8),
        ]

    agree_with_gradients(fn, randn(2, 3, 4))


def test_as_strided_refuses_an_argument_at_another_offset():
    x = randn(5, 4)
    f = agree(lambda x: x.as_strided((2, 2), (1, 4), 1), x[:4])
    assert f(x[:4].t()).tolist() == x[:4].t().as_strided((2, 2), (1, 4), 1).tolist()
    with pytest.raises(NotImplementedError, match="contiguous copies"):
        f(x[1:])


def test_writes_through_views():
    def fn(x, v):
        y = x.clone()
        y[0] = v[:4]
        y[:, 1:, ::2] += 1
        y.diagonal(1, 1, 2).mul_(v[0])
        y.view(-1)[5:9] = v[2:]
        y.permute(2, 0, 1)[-1, tensor([1])] = 7
        y.as_strided((2,), (3,), 1).zero_()
        return y

    agree_with_gradients(fn, randn(2, 3, 4), randn(6))


def test_gathers_and_scatters():
    def fn(x, index, rows):
        reduced = [
            x.scatter_reduce(0, index, x[:3, :2].sin(), how, include_self=own)
            for how, own in zip(["sum", "prod", "amin", "mean", "amax"], [True] * 3 + [False] * 2)
        ]
        return [
            reduced,
            x.gather(0, index),
            x.scatter(1, index[:, :1], 2.0),
            x.index_select(1, rows),
            x.index_add(0, rows, x[:3], alpha=2),
            x.index_copy(1, rows[:2], x[:, 1:]),
            x.index_fill(0, -rows, 4.0),
            x.index_reduce(0, rows, x[1:], "mean"),
            x.take(-index),
            x.put(rows, x[0], accumulate=True),
            x.masked_scatter(x > 0, x.t()),
            x[rows, None, -rows],
            torch.nonzero_static(x > 0, size=9),
        ]

    agree_with_gradients(fn, randn(4, 3), tensor([[0, 2], [0, 1], [2, 2]]), tensor([2, 0, 2]))


def test_sizes_that_depend_on_data_follow_each_call():
    def fn(x, counts):
        n = counts.sum().item()
        torch._check(n >= 0)
        return [
            x[x > 0],
            x.masked_select(x[0] < 0),
            (x > 0).nonzero(),
            x.repeat_interleave(counts, 0),
            torch.ones(n * 2 + 1) * n,
        ]

    f = agree(fn, randn(3, 2), tensor([2, 0, 1]))
    other = -randn(3, 2).abs(), tensor([0, 4, 1])
    assert_same(f(*other), fn(*other))
    with pytest.raises(jl.TracedValueError):
        jax.jit(f.jax_fn)(*(x.numpy() for x in other))


def test_masks_that_are_only_reduced_or_written_back_work_under_jit():
    def fn(x):
        y = x.clone()
        y[x > 0] += 1.5
        y[x[:, 0] < 0] = y[x[:, 0] < 0].exp()
        return y, x[x > 0].sum()

    agree_with_gradients(fn, randn(4, 3))


def test_branches_and_loops():
    def fn(x, n):
        def step(i, y):
            return i + 1, torch.cond(y.sum() > 0, torch.cos, lambda t: t + x, (y,))

        def running(total, row):
            return total + row, total * row

        looped = torch.while_loop(lambda i, y: i < n, step, (torch.zeros_like(n), x.clone()))
        return looped, scan(running, torch.ones(2), x), map_over(torch.sin, x)

    f = agree(fn, randn(3, 2), tensor(4))
    other = -randn(3, 2).abs(), tensor(1)
    assert_same(f(*other), fn(*other))


def test_an_assertion_in_a_branch_fires_only_if_it_is_taken():
    def checked(x):
        torch._assert_async(x.min() > 0, "not positive")
        return x.log()

    def fn(x):
        return torch.cond(x.sum() > 0, checked, torch.neg, (x,))

    f = jaxlinker.torch.compile(fn, (torch.ones(2),))
    assert f(-torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="not positive"):
        f(tensor([3.0, -1.0]))


def test_each_step_of_a_loop_draws_anew():
    def fn(x):
        return map_over(lambda row: row + torch.rand(2), x)

    x = torch.zeros(3, 2)
    assert len(np.unique(jaxlinker.torch.compile(fn, (x,))(x))) == 6


def test_detach_and_no_grad_stop_gradients():
    def fn(x):
        with torch.no_grad():
            scale = x.exp()
        return x * x.detach() + scale * x

    agree_with_gradients(fn, randn(3))


X, I = torch.ones(4), tensor([0, 1])  # noqa: E741
REJECTED = {
    "index": (lambda x, i: x[i], X, tensor([-5, 0])),
    "index_select": (lambda x, i: x.index_select(0, i), X, -I),
    "embedding": (lambda x, i: torch.embedding(x[:, None], i), X, -I),
    "gather": (lambda x, i: x.gather(0, i), X, 4 * I),
    "scatter": (lambda x, i: x.scatter(0, i, 1.0), X, -I),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), X, 4 * I),
    "index_put dtype": (lambda x, i: x.index_put((i,), i), X, I),
    "index_put values": (lambda x, i: x.index_put((i,), x[:3]), X, I),
    "mask shape": (lambda x, i: x.index_put((i > 0,), x[0]), X, I),
    "mask count": (lambda x, v: x.index_put((x > 0,), v), X, X[:2]),
    "masked_scatter": (lambda x, v: x.masked_scatter(x > 0, v), X, X[:2]),
    "product dtype": (lambda x, y: x[None] @ y[:, None], X, X.double()),
}


@pytest.mark.parametrize("name", REJECTED)
def test_what_eager_pytorch_rejects_raises_the_same_class(name):
    fn, *args = REJECTED[name]
    with pytest.raises((IndexError, RuntimeError)) as eager:
        fn(*args)
    with pytest.raises((IndexError, RuntimeError)) as ours:
        jaxlinker.torch.compile(fn, args)(*args)
    assert ours.type is eager.type
