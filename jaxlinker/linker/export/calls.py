"""What a program from ``jax.export`` needs in order to run under a caller's transformations."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.export import Exported

from jaxlinker.numerics import varying

T = TypeVar("T")
FlatFunction = Callable[..., Sequence[Array]]


def with_narrow_integers(exported: Exported) -> Exported:
    """Return a program that takes and returns 32 bits for 64, to call with 64 bits off."""

    def narrow(dtype: np.dtype) -> np.dtype | str:
        return {"int64": "int32", "uint64": "uint32"}.get(dtype.name, dtype)

    @jax.jit
    def narrowed(*inputs: Array) -> list[Array]:
        results = exported.call(*(x.astype(y.dtype) for x, y in zip(inputs, exported.in_avals)))
        return [y.astype(narrow(y.dtype)) for y in results]

    layouts = [jax.ShapeDtypeStruct(x.shape, narrow(x.dtype)) for x in exported.in_avals]
    checks = exported.disabled_safety_checks
    export = jax.export.export(narrowed, platforms=exported.platforms, disabled_checks=checks)
    with jax.core.eval_context(), jax.enable_x64(True):
        # Serialising traces the gradient now, while 64 bits are on.
        return jax.export.deserialize(export(*layouts).serialize(vjp_order=int(exported.has_vjp())))


def mappable(call: FlatFunction) -> FlatFunction:
    """Give an exported program the rule for ``jax.vmap`` that it lacks: a loop over the batch."""

    @sequential_vmap
    def pull(inputs: list[Array], cotangents: list[Array]) -> list[Array]:
        def moving(*floats: Array) -> list[Array]:
            return _floats(call(*_merged(inputs, floats, lambda x: x)))

        return list(jax.vjp(moving, *_floats(inputs))[1](cotangents))

    def backward(inputs: list[Array], cotangents: list[Array]) -> tuple[Array | None, ...]:
        return tuple(_merged(inputs, pull(inputs, _floats(cotangents)), lambda x: None))

    forward = sequential_vmap(lambda *inputs: call(*inputs))
    function = jax.custom_vjp(lambda *inputs: forward(*inputs))
    function.defvjp(lambda *inputs: (forward(*inputs), list(inputs)), backward)
    # Inside ``jax.shard_map``, JAX takes an exported program's results for the same everywhere.
    return lambda *inputs: varying.results_of(inputs, function(*varying.alike(inputs)))


def _is_float(x: Array) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.numpy.inexact)


def _floats(arrays: Sequence[Array]) -> list[Array]:
    return list(filter(_is_float, arrays))


def _merged(
    arrays: list[Array], floats: Iterable[Array], other: Callable[[Array], T]
) -> list[Array | T]:
    rest = iter(floats)
    return [next(rest) if _is_float(x) else other(x) for x in arrays]
