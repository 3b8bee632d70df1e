"""The padded positions of `nn.TransformerEncoder`, which depend on the mode of gradients."""

import pytest
import torch
from torch import nn, randn

from jaxlinker.torch import compile
from tests.torch_.agree import Fn, agree, assert_same
from tests.torch_.capture.test_own_layers import PADDING, encoder_layer

pytestmark = pytest.mark.filterwarnings("error::jaxlinker.AuditWarning")
WITH_A_GAP = torch.tensor([[0, 0, 0, 0, 1], [0, 1, 0, 1, 1]]).bool()


def encoder(**options):
    return nn.TransformerEncoder(encoder_layer(), 1, **options).eval()


@pytest.mark.parametrize("first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_mode_has_eagers_values(first, exports):
    module, x = encoder(), randn(2, 5, 8)
    with torch.set_grad_enabled(first):
        f = compile(module, (x, None, PADDING))
    for records in (first, not first, first):
        with torch.set_grad_enabled(records):
            for padding in (PADDING, WITH_A_GAP):
                assert_same(f(x, None, padding), module(x, None, padding), 1e-4)
            assert f(x, None, PADDING)[1, -1].any() == records
    assert len(exports) == 2


@pytest.mark.slow
def test_frozen_weights_and_an_argument_that_requires_gradients():
    module, x = encoder().requires_grad_(False), randn(2, 5, 8)
    f = agree(module, x, None, PADDING)
    x.requires_grad_()
    assert_same(f(x, None, PADDING), module(x, None, PADDING), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, padding",
    [
        ({}, torch.arange(5) >= torch.tensor([[2], [0]])),
        ({}, PADDING * -1.5),
        ({}, WITH_A_GAP * -1e9),
        ({"mask_check": False}, WITH_A_GAP),
        ({"norm": nn.Linear(8, 3)}, PADDING),
        ({"enable_nested_tensor": False}, PADDING),
    ],
)
def test_other_masks_and_options(options, padding):
    with torch.no_grad():
        agree(encoder(**options), randn(2, 5, 8), None, padding)


@pytest.mark.slow
def test_an_encoder_inside_a_module_with_open_axes_and_after_a_restart(exports):
    def pooled(encode, x, padding):
        return encode(x, src_key_padding_mask=padding).mean(1)

    module, axes = Fn(pooled, encoder()), dict.fromkeys([0, 1], {0: "batch", 1: "length"})
    for records in (False, True, False):
        with torch.set_grad_enabled(records):
            f = compile(module, (randn(2, 5, 8), PADDING), symbolic_axes=axes)
            for x, padding in [
                (randn(2, 4, 8), PADDING[:, :4]),
                (randn(4, 5, 8), PADDING.tile(2, 1)),
            ]:
                assert_same(f(x, padding), module(x, padding), 1e-4)
    assert len(exports) == 2
