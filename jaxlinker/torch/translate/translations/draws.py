"""Random operators. Each node has a key of its own, which changes from call to call."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.draws import Choice, Draw, Permutation
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import fresh_key
from jaxlinker.torch.translate.operands import torch_fn, wide
from jaxlinker.torch.translate.registry import Integer, Numeric, Sizes, aten, translates


def _draw(name: str, shape: Sizes, dtype: str, *parameters: Numeric) -> Tensor:
    return Draw(name, dtype)(fresh_key(), shape or np.zeros(0, "int64"), *parameters)


def _uniform(shape: Sizes, dtype: str, low: float = 0.0, high: float = 1.0) -> Tensor:
    if dtype in types.REAL_DTYPES:
        parts = (_uniform(shape, types.REAL_DTYPES[dtype], low, high) for _ in range(2))
        return torch_fn("complex", *parts)
    return _draw("uniform", shape, dtype, low, high)


def _normal(shape: Sizes, dtype: str, mean: Numeric = 0.0, std: Numeric = 1.0) -> Tensor:
    if dtype in types.REAL_DTYPES:
        parts = (_normal(shape, types.REAL_DTYPES[dtype], 0.0, std * 0.5**0.5) for _ in range(2))
        return torch_fn("complex", *parts) + mean
    # Autograd gives no gradient to the parameters.
    return torch_fn("stop_gradient", _draw("normal", shape, dtype, mean, std))


def _integers(shape: Sizes, dtype: str, *bounds: Integer) -> Tensor:
    low, high = bounds if len(bounds) == 2 else (0, *bounds)
    return _draw("integers", shape, "int64", low, high)


def _like(sample: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return the translation of an operator that reads only the shape of its first argument."""
    return lambda x, *parameters, out: sample(types.sizes(x), out.dtype, *parameters)


translates(aten.rand)(lambda shape, *, out: _uniform(shape, out.dtype))
translates(aten.randn)(lambda shape, *, out: _normal(shape, out.dtype))
translates(aten.randint)(lambda *args, out: _integers(args[-1], out.dtype, *args[:-1]))
translates(aten.randperm)(lambda n: Permutation()(fresh_key(), n))
translates(aten.rand_like, aten.uniform)(_like(_uniform))
translates(aten.randn_like, aten.normal_functional)(_like(_normal))
translates(aten.randint_like)(_like(_integers))
translates(aten.bernoulli.p, aten.bernoulli.Tensor)(_like(partial(_draw, "bernoulli")))
for _name in ("cauchy", "exponential", "geometric", "log_normal"):
    translates(getattr(aten, _name).default)(_like(partial(_draw, _name)))


def _with_parameter(name: str, x: Tensor, generator: object = None, *, out: TensorType) -> Tensor:
    return _draw(name, types.sizes(x), out.dtype, x) if generator is None else NotImplemented


translates(aten.bernoulli.default)(partial(_with_parameter, "bernoulli"))
translates(aten.poisson)(partial(_with_parameter, "poisson"))
translates(aten._standard_gamma)(partial(_with_parameter, "gamma"))
translates(aten._sample_dirichlet)(partial(_with_parameter, "dirichlet"))


def _broadcast_shape(x: Numeric, y: Numeric) -> Sizes:
    shape = ops.shape_of(ops.add(x, y))
    return [shape[i] for i in range(max(types.ndim(x), types.ndim(y)))]


@translates(aten.normal)
def normal(mean: Numeric, std: Numeric, shape: Sizes | None = None, *, out: TensorType) -> Tensor:
    return _normal(_broadcast_shape(mean, std) if shape is None else shape, out.dtype, mean, std)


@translates(aten.binomial)
def binomial(count: Tensor, p: Tensor, generator: object, *, out: TensorType) -> Tensor:
    if generator is not None:
        return NotImplemented
    return _draw("binomial", _broadcast_shape(count, p), out.dtype, count, p)


@translates(aten.random)
def random_integers(x: Tensor, *bounds: Integer | None, out: TensorType) -> Tensor:
    """The default upper bound is where the dtype stops representing every integer exactly."""
    if out.dtype == "bool":
        end = 2
    elif types.kind(out.dtype) == "i":
        end = min(np.iinfo(out.dtype).max + 1, np.iinfo("int64").max)
    else:
        end = int(2 / torch.finfo(getattr(torch, out.dtype)).eps) + 1
    return _integers(types.sizes(x), out.dtype, *(end if b is None else b for b in bounds or [end]))


@translates(aten.multinomial)
def multinomial(weights: Tensor, count: Integer, replacement: bool) -> Tensor:
    return Choice(replacement)(fresh_key(), weights, count)


@translates(aten.native_dropout)
def native_dropout(x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    if train is False or p == 0:
        return [x, ops.ones(types.sizes(x), "bool")]
    kept = _draw("bernoulli", types.sizes(x), "bool", 1 - p)
    return [wide(x) * kept * (0.0 if p == 1 else 1 / (1 - p)), kept]


@translates(aten.rrelu_with_noise_functional)
def rrelu(
    x: Tensor, noise: Tensor, low: float, high: float, train: bool, generator: object
) -> list[Tensor]:
    if generator is not None:
        return NotImplemented
    if not train:
        return [torch_fn("leaky_relu", wide(x), (low + high) / 2), noise]
    slopes = ops.where(x <= 0, _uniform(types.sizes(x), types.dtype(x), low, high), 1)
    return [x * slopes, slopes]
