"""Compile PyTorch modules and exported programs."""

from jaxlinker.torch.module import compile
from jaxlinker.torch.translate import translations  # noqa: F401  (importing registers them)
from jaxlinker.torch.translate.registry import translates

__all__ = ["compile", "translates"]
