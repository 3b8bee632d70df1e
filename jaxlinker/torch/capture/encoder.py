"""`nn.TransformerEncoder` with a padding mask, which eager skips where it needs no gradient.

It then gives zeros, before its last norm, for the padded positions. Export and every mode turn
that path off, though a mean over positions, or a decoder, reads those values.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jaxlinker.torch import upstream
from jaxlinker.torch.capture.marks import Notes
from jaxlinker.torch.capture.modes import Func, tensors_of


class Caller(NamedTuple):
    """What decides that path outside of the module. An export itself always records."""

    has_fast_paths: bool
    records: bool
    differentiates_arguments: bool

    @classmethod
    def of(cls, leaves: Sequence[object]) -> "Caller":
        records = torch.is_grad_enabled()
        wanted = records and any(x.requires_grad for x in tensors_of(leaves))
        return cls(torch.backends.mha.get_fastpath_enabled(), records, wanted)


def skipping_padding(caller: Caller, notes: Notes) -> AbstractContextManager[None]:
    """Make this thread's encoders give eager's values. `notes` gets `caller` if that matters."""
    forward = partial(_forward, nn.TransformerEncoder.forward, caller, notes)
    return upstream.replacing_forward(nn.TransformerEncoder, forward)


def _forward(
    original: Func,
    caller: Caller,
    notes: Notes,
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> object:
    padding = src_key_padding_mask
    if mask is None and padding is not None and not is_causal and _may_skip(self, src, padding):
        notes.caller = tuple(caller)
        tracked = (x.requires_grad for x in (src, *self.layers[0].parameters()))
        is_tracked = caller.differentiates_arguments or any(tracked)
        if caller.has_fast_paths and not (
            caller.records and torch.is_grad_enabled() and is_tracked
        ):
            return _skipped(self, src, padding)
    return original(self, src, mask, padding, is_causal)


def _may_skip(encoder: Any, x: Tensor, padding: Tensor) -> bool:
    is_set_up = getattr(encoder, "use_nested_tensor", False) and not encoder.layers[0].training
    is_mask = padding.ndim == 2 and (padding.dtype is torch.bool or padding.is_floating_point())
    return is_set_up and is_mask and x.ndim == 3 and not torch.is_autocast_enabled()


def _skipped(encoder: Any, x: Tensor, padding: Tensor) -> Tensor:
    """Padding is taken to end each row. With `mask_check`, nothing is skipped unless it does."""
    is_padding = padding != 0
    skipped = torch.arange(x.shape[1], device=x.device) >= (~is_padding).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):
        skipped = skipped & (skipped == is_padding).all()
        padding = padding.masked_fill(skipped, True if padding.dtype is torch.bool else -torch.inf)
    else:
        padding = skipped
    for layer in encoder.layers:
        x = layer(x, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    x = x.masked_fill(skipped[..., None], 0)
    return x if encoder.norm is None else encoder.norm(x)
