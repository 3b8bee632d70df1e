"""Translations of PyTorch's operators into native Ops, a file for each family."""

from jaxlinker.torch.translations import (  # noqa: F401  (importing registers them)
    activations,
    control,
    creation,
    dense,
    draws,
    fourier,
    images,
    indexing,
    losses,
    matrices,
    ordering,
    pointwise,
    recurrent,
    reductions,
    symbolic,
    views,
)
