"""Compile PyTorch modules and exported programs."""

from jaxlinker.torch import translations  # noqa: F401  (importing registers them)
from jaxlinker.torch.function import compile
from jaxlinker.torch.registry import translates

__all__ = ["compile", "translates"]
