"""Translations of PyTorch's operators into native Ops, a file for each family."""

from jaxlinker.torch.translate.registry import BUILT_IN, TRANSLATIONS
from jaxlinker.torch.translate.translations import (  # noqa: F401  (importing registers them)
    casts,
    control,
    creation,
    dense,
    draws,
    elementwise,
    images,
    indexing,
    linalg,
    losses,
    marked,
    ordering,
    recurrent,
    reductions,
    symbolic,
    views,
)

BUILT_IN.update(TRANSLATIONS)
