"""Compile PyTorch modules and exported programs."""

from jaxlinker.torch.api import compile
from jaxlinker.torch.translate import translations  # noqa: F401  (importing registers them)
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.weights import split_state, write_state

__all__ = ["compile", "split_state", "translates", "write_state"]
