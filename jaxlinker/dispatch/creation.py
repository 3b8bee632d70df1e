"""Lowerings of Ops that make arrays from sizes. PyTensor's Eye and ARange share theirs."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.lowering.registry import Lowering, from_position, jax_funcify
from jaxlinker.lowering.values import as_new_shape, canonical, cast
from jaxlinker.ops.creation import Arange, Eye, Full


@jax_funcify.register(Eye)
def lower_eye(op: Eye) -> Lowering:
    def eye(n: np.ndarray, m: np.ndarray, k: jax.Array) -> jax.Array:
        rows, columns = as_new_shape([n, m])
        if jnp.ndim(k) or not jnp.issubdtype(jnp.result_type(k), jnp.integer):
            raise TypeError("the diagonal must be an integer scalar")
        offsets = jnp.arange(columns) - jnp.arange(rows)[:, None]
        return cast(offsets == cast(k, "int64"), op.dtype or "float64")

    return Lowering(eye, static=[0, 1], grows=True)


@jax_funcify.register(Arange)
def lower_arange(op: Arange) -> Lowering:
    def arange(*bounds: np.ndarray) -> jax.Array:
        start, stop, step = (bound.item() for bound in bounds)
        if jax.export.is_symbolic_dim(start) or jax.export.is_symbolic_dim(stop):
            return cast(jnp.arange(start, stop, step), op.dtype or "int64")
        dtype = np.dtype(op.dtype or np.result_type(start, stop, step))
        if dtype.kind in "iu" and all(isinstance(n, int) for n in (start, stop, step)) and step:
            count = len(range(start, stop, step))
            return cast(start + step * jnp.arange(count), dtype)
        return jnp.asarray(np.arange(start, stop, step, dtype=dtype), canonical(dtype))

    return Lowering(arange, static=[0, 1, 2], grows=True)


@jax_funcify.register(Full)
def lower_full(op: Full) -> Lowering:
    def full(value: jax.Array, *lengths: np.ndarray) -> jax.Array:
        return jnp.broadcast_to(cast(value, op.dtype or value.dtype), as_new_shape(lengths))

    return Lowering(full, static=from_position(1), grows=True)
