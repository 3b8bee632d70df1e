"""Activation functions."""

from collections.abc import Callable
from typing import Any

import torch

from jaxlinker.ops import Tensor
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.translate.translations.operands import kernel, wide

aten = torch.ops.aten


def _activation(name: str, rounds: bool = False) -> Callable[..., Tensor]:
    """Return a translation. If it `rounds`, the parameters first take the dtype of the input."""

    def translate(x: Tensor, *parameters: Any) -> Tensor:
        dtype = types.dtype(x) if rounds else types.widened(types.dtype(x))
        return kernel(name, wide(x), *(wide(p, dtype) for p in parameters))

    return translate


for _name in "relu leaky_relu elu silu mish softplus hardsigmoid hardswish threshold".split():
    translates(getattr(aten, _name))(_activation(_name))
for _name in "hardtanh hardshrink softshrink".split():
    translates(getattr(aten, _name))(_activation(_name, rounds=True))
translates(aten.log_sigmoid)(_activation("log_sigmoid"))
translates(aten._prelu_kernel)(_activation("leaky_relu"))


@translates(aten.gelu)
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f'approximate must be "none" or "tanh", got "{approximate}"')
    return kernel("gelu_tanh" if approximate == "tanh" else "gelu", wide(x))


@translates(aten.celu)
def celu(x: Tensor, alpha: float) -> Tensor:
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return kernel("elu", wide(x), alpha, 1, 1 / alpha)
