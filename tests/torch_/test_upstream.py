"""Each private name of PyTorch still does what it is used for."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from jaxlinker.torch import upstream
from tests.torch_.agree import Fn

aten = torch.ops.aten


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)


twice = Twice.apply


def in_another_thread(fn):
    found = []
    thread = threading.Thread(target=lambda: found.append(fn()))
    thread.start()
    thread.join()
    return found[0]


def test_operators():
    assert upstream.schema(aten.add_.Tensor).is_mutable and upstream.schema(len) is None
    paths = map(upstream.path_of, [aten.add.Tensor, aten.add, upstream.scan_op, len])
    assert list(paths) == ["aten.add.Tensor", "aten.add", "higher_order.scan", None]
    assert upstream.reads_memory(aten.as_strided.default)
    assert not upstream.reads_memory(aten.view.default)
    assert upstream.on_symbols("sqrt")(4) == 2
    assert aten.native_layer_norm_backward.default in upstream.decomposition_table


def test_fake_tensors():
    with upstream.FakeTensorMode() as mode:
        fake = torch.ones(1)
        with upstream.untraced():
            assert torch.ones(1).tolist() == [1]
        with upstream.unset_fake_temporarily():
            assert not upstream.is_fake(torch.ones(1))
        with pytest.raises(upstream.DATA_DEPENDENT):
            bool(fake + torch.rand(1))
    assert upstream.is_fake(fake) and upstream.detect_fake_mode([fake]) is mode


def test_writes_hooks_and_transformations():
    layer = nn.Linear(2, 2)
    before = upstream.writes_to(layer.bias)
    layer.bias.detach()[0].zero_()
    assert upstream.writes_to(layer.bias) > before
    assert not upstream.has_backward_hooks(layer)
    layer.register_full_backward_pre_hook(print)
    assert upstream.has_backward_hooks(layer)
    assert not upstream.is_transformed()
    assert torch.vmap(lambda x: x * upstream.is_transformed())(torch.ones(1)) == 1


def test_guards():
    module, shapes = Fn(lambda x: x if x.shape[0] % 3 else -x), (({0: torch.export.Dim.AUTO},),)
    program = torch.export.export(module, (torch.ones(4),), dynamic_shapes=shapes)
    assert any("% 3" in guard for guard in upstream.guards(program))


def test_a_call_is_wrapped_with_its_hooks():
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, y: y + 1)
    with upstream.around_call(module, lambda call, given: 10 * call(*given[0])):
        assert module(1) == 20
    assert module(1) == 2


def test_functions_are_offered_in_this_thread_only():
    x, seen = torch.ones(1, requires_grad=True), []
    hooked = nn.Identity()
    hooked.register_full_backward_hook(print)
    with upstream.applying(lambda cls, *args: seen.append(cls) or NotImplemented):
        assert twice(x) == in_another_thread(lambda: twice(x)) == 2
        hooked(x)
    twice(x)
    assert seen[0] is Twice and len(seen) == 3
    assert list(map(upstream.is_internal, seen)) == [False, True, True]


def test_checkpoints_are_offered_in_this_thread_only():
    events = []

    @contextmanager
    def block():
        events.append("in")
        yield
        events.append("out")

    def run():
        return checkpoint(lambda x: events.append("body") or x, torch.ones(1), use_reentrant=False)

    with upstream.checkpointing(block):
        run()
        in_another_thread(run)
    run()
    assert events == ["in", "body", "out", "body", "body"]
