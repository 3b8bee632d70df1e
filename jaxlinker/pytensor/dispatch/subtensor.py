"""Lowerings of reading and writing by index."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph import Apply
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)
from pytensor.tensor.type_other import MakeSlice

from jaxlinker.dispatch.indexing import masked_put
from jaxlinker.lowering import subscripts
from jaxlinker.lowering.bounds import Slicing
from jaxlinker.lowering.masked import Masked, NoFixedShape
from jaxlinker.lowering.registry import EVERY_INPUT, Lowering, from_position, jax_funcify
from jaxlinker.lowering.values import Array, cast
from jaxlinker.pytensor.dispatch.elemwise import runtime_broadcast_error

IndexingOp: TypeAlias = Subtensor | AdvancedSubtensor | IncSubtensor | AdvancedIncSubtensor


def _bounds(entry: slice) -> tuple[int | None, ...]:
    return entry.start, entry.stop, entry.step


def _static(op: IndexingOp, offset: int) -> list[int]:
    """Return the positions of the inputs that are bounds of slices."""
    slices = [entry for entry in op.idx_list if isinstance(entry, slice)]
    return [offset + i for entry in slices for i in _bounds(entry) if i is not None]


def _key(op: IndexingOp, indices: Sequence[Array]) -> list[Array | slice]:
    """Return the NumPy index. The entries of `idx_list` are positions in `indices`."""
    return [
        subscripts.make_slice(*(None if i is None else indices[i] for i in _bounds(entry)))
        if isinstance(entry, slice)
        else indices[entry]
        for entry in op.idx_list
    ]


@jax_funcify.register(Subtensor)
@jax_funcify.register(AdvancedSubtensor)
def lower_subtensor(op: Subtensor | AdvancedSubtensor) -> Lowering:
    def subtensor(x: Array, *indices: Array) -> Array | Masked:
        return subscripts.take(x, _key(op, indices))

    def of_masked(x: Masked, *indices: Array) -> Array | Masked:
        if any(isinstance(index, Masked) for index in indices):
            raise NoFixedShape
        return subscripts.take_masked(x, _key(op, indices))

    masked = of_masked if isinstance(op, Subtensor) and op.idx_list else None
    return Slicing(subtensor, static=_static(op, 1), peek=EVERY_INPUT, masked=masked)


def _refuse_runtime_broadcast(node: Apply, x: Array, y: Array, index: Array) -> None:
    """For one vector of indices, PyTensor broadcasts `y` only along axes declared as length 1."""
    if node.op.idx_list == (0,) and index.ndim == 1 and index.dtype != bool:
        target = (index.shape[0], *x.shape[1:])
        axes = zip(node.inputs[1].type.shape[::-1], y.shape[::-1], target[::-1])
        if any(declared != 1 and n == 1 and m != 1 for declared, n, m in axes):
            raise runtime_broadcast_error(y.shape, target)


def _add_at(x: jax.Array, key: list[Array | slice], y: Array | Masked, dtype: str) -> jax.Array:
    """``np.add.at`` into an array of `dtype`, which truncates each sum before the next term."""
    if isinstance(y, Masked):
        raise NoFixedShape
    places = subscripts.take(jnp.arange(x.size).reshape(x.shape), key)
    terms = subscripts.put(jnp.zeros(places.shape, x.dtype), [], y)
    if not places.size:
        return x

    def add(flat: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        place, term = step
        return flat.at[place].set(cast(cast(flat[place] + term, dtype), flat.dtype)), None

    return jax.lax.scan(add, x.ravel(), (places.ravel(), terms.ravel()))[0].reshape(x.shape)


@jax_funcify.register(IncSubtensor)
@jax_funcify.register(AdvancedIncSubtensor)
def lower_inc_subtensor(op: IncSubtensor | AdvancedIncSubtensor, node: Apply) -> Lowering:
    dtype, values_dtype = (v.type.dtype for v in node.inputs[:2])
    adds = not op.set_instead_of_inc
    # NumPy adds in the common dtype, and rounds the sum.
    working = np.result_type(dtype, values_dtype) if adds else dtype
    truncates = adds and np.dtype(dtype).kind in "biu" and np.dtype(dtype).kind != working.kind

    def inc_subtensor(x: jax.Array, y: Array | Masked, *indices: Array) -> jax.Array:
        if isinstance(op, AdvancedIncSubtensor) and not isinstance(y, Masked):
            _refuse_runtime_broadcast(node, x, y, indices[0])
        key = _key(op, indices)
        x = cast(x, working)
        y = replace(y, data=cast(y.data, working)) if isinstance(y, Masked) else cast(y, working)
        if adds and getattr(op, "ignore_duplicates", False):
            # Where a position is named twice, only its last value is added.
            return x + subscripts.put(jnp.zeros_like(x), key, y)
        if truncates and any(np.ndim(i) and i.dtype != bool for i in indices):
            return _add_at(x, key, y, dtype)
        return subscripts.put(x, key, y, adds)

    return Slicing(
        inc_subtensor,
        static=_static(op, 2),
        peek=from_position(2),
        masked=masked_put(inc_subtensor),
    )


@jax_funcify.register(MakeSlice)
def lower_make_slice(op: MakeSlice) -> Lowering:
    return Lowering(subscripts.make_slice, static=EVERY_INPUT, eager=True)
