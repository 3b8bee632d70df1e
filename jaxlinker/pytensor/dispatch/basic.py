"""Lowerings of the Ops in ``pytensor.tensor.basic``."""

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph import Apply
from pytensor.tensor import basic as ptb

from jaxlinker.dispatch.creation import lower_arange, lower_eye
from jaxlinker.dispatch.indexing import nonzero
from jaxlinker.dispatch.shape import concatenate
from jaxlinker.lowering import subscripts
from jaxlinker.lowering.registry import EVERY_INPUT, Lowering, from_position, jax_funcify, pack
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array, Known, Value, as_new_shape, canonical, cast
from jaxlinker.pytensor.dispatch.elemwise import runtime_broadcast_error

jax_funcify.register(ptb.Eye, lower_eye)
jax_funcify.register(ptb.ARange, lower_arange)


@jax_funcify.register(ptb.TensorFromScalar)
@jax_funcify.register(ptb.ScalarFromTensor)
def lower_identity(op: ptb.TensorFromScalar | ptb.ScalarFromTensor) -> Lowering:
    return Lowering(lambda x: x, peek=[0], masked=lambda x: x)


@jax_funcify.register(ptb.Alloc)
def lower_alloc(op: ptb.Alloc, node: Apply) -> Lowering:
    def alloc(value: jax.Array, *lengths: Known) -> jax.Array:
        shape = as_new_shape(lengths)
        axes = zip(node.inputs[0].type.shape[::-1], value.shape[::-1], shape[::-1])
        if any(declared is None and n == 1 and m != 1 for declared, n, m in axes):
            raise runtime_broadcast_error(value.shape, shape)
        return jnp.broadcast_to(value, shape)

    return Lowering(alloc, static=from_position(1), grows=True)


@jax_funcify.register(ptb.AllocEmpty)
def lower_alloc_empty(op: ptb.AllocEmpty) -> Lowering:
    def alloc_empty(*lengths: Known) -> jax.Array:
        return jnp.zeros(as_new_shape(lengths), canonical(op.dtype))

    return Lowering(alloc_empty, static=EVERY_INPUT, grows=True)


@jax_funcify.register(ptb.MakeVector)
def lower_make_vector(op: ptb.MakeVector) -> Lowering:
    def make_vector(*items: jax.Array) -> jax.Array:
        return jnp.array([cast(item, op.dtype) for item in items], canonical(op.dtype))

    return Lowering(make_vector)


@jax_funcify.register(ptb.Join)
def lower_join(op: ptb.Join, node: Apply) -> Lowering:
    dtype = node.outputs[0].type.dtype
    return Lowering(lambda *arrays: concatenate([cast(x, dtype) for x in arrays], op.axis))


@jax_funcify.register(ptb.Split)
def lower_split(op: ptb.Split) -> Lowering:
    def split(x: jax.Array, sizes: np.ndarray) -> Value:
        if len(sizes) != op.len_splits:
            raise ValueError("Length of splits is not equal to n_splits")
        if sizes.sum() != x.shape[op.axis]:
            raise ValueError(f"Split sizes sum to {sizes.sum()}; expected {x.shape[op.axis]}")
        if (sizes < 0).any():
            raise ValueError("Split sizes cannot be negative")
        return pack(jax.lax.split(x, sizes.tolist(), op.axis % x.ndim))

    return Lowering(split, static=[1])


@jax_funcify.register(ptb.Nonzero)
def lower_nonzero(op: ptb.Nonzero) -> Lowering:
    return Lowering(lambda x: pack(nonzero(x)), peek=[0])


@jax_funcify.register(ptb.ExtractDiag)
def lower_extract_diag(op: ptb.ExtractDiag) -> Lowering:
    return Lowering(lambda x: jnp.diagonal(x, op.offset, op.axis1, op.axis2))


@jax_funcify.register(ptb.PermuteRowElements)
def lower_permute_row_elements(op: ptb.PermuteRowElements) -> Lowering:
    def permute(x: jax.Array, order: jax.Array) -> jax.Array:
        x, order = jnp.broadcast_arrays(x, order)
        key: list[Array] = [*np.indices(x.shape, sparse=True)[:-1], order]
        return subscripts.put(jnp.zeros_like(x), key, x) if op.inverse else subscripts.take(x, key)

    return Lowering(permute)


def bounded(index: Array, size: Array | int, mode: str, message: str) -> Array:
    """Bring indices into ``range(size)`` by NumPy's mode "raise", "wrap" or "clip"."""
    index = cast(index, "int64")
    if mode == "raise":
        require((index >= 0) & (index < size), ValueError, message, index)
    return index % size if mode == "wrap" else jnp.clip(index, 0, size - 1)


@jax_funcify.register(ptb.Choose)
def lower_choose(op: ptb.Choose) -> Lowering:
    def choose(index: Array, choices: jax.Array) -> jax.Array:
        index = bounded(index, len(choices), op.mode, "invalid entry {value} in choice array")
        return jnp.choose(index, choices, mode="clip")

    return Lowering(choose, peek=[0])
