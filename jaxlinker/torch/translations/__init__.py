"""Translations of PyTorch's operators into native Ops, a file for each family."""

from jaxlinker.torch.translations import (  # noqa: F401  (importing registers them)
    views,
)
