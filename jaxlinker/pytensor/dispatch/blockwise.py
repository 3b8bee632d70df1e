"""The lowering of Blockwise: its core Op under ``vmap``."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from jaxlinker.lowering import control, loops
from jaxlinker.lowering.control import with_inner_graphs
from jaxlinker.lowering.registry import Link, Linked, Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import NeedsValue, is_concrete
from jaxlinker.lowering.values import Array, Value, is_known, to_device, to_host
from jaxlinker.pytensor import lookup
from jaxlinker.pytensor.dispatch.elemwise import common_shape
from jaxlinker.pytensor.dispatch.math import lower_dot


@jax_funcify.register(Blockwise)
def lower_blockwise(op: Blockwise, node: Apply, link: Link) -> Lowering:
    rank = op.batch_ndim(node)

    def batch_shape(inputs: Sequence[Array]) -> tuple[int, ...]:
        return common_shape([x.shape[:rank] for x in inputs], node.inputs)

    if isinstance(op.core_op, Dot) and lookup.find(type(op.core_op)) == lower_dot:
        dot = lower_dot(op, node)

        def matmul(*inputs: jax.Array) -> jax.Array:
            batch_shape(inputs)
            return dot(*inputs)

        return Lowering(matmul)

    core_inputs = [pt.tensor(dtype=v.type.dtype, shape=v.type.shape[rank:]) for v in node.inputs]
    core = link(core_inputs, op.core_op.make_node(*core_inputs).outputs)

    def blockwise(*inputs: Array) -> Value:
        shape = batch_shape(inputs)
        if not (is_concrete() and all(shape)):
            try:
                return pack(_mapped(core, inputs, shape))
            except NeedsValue:
                # The core's shapes may follow from batched values, if those are known.
                if not all(shape) or not all(is_known(inputs[i]) for i in core.wanted):
                    raise
        return pack(_looped(core, to_host(inputs) if is_concrete() else inputs, shape))

    return with_inner_graphs(blockwise, core)


def _mapped(core: Linked, inputs: Sequence[Array], shape: Sequence[int]) -> list[Array]:
    """Apply ``vmap`` to one batch axis at a time, except for inputs that broadcast along it."""
    if not shape:
        return core.trace(inputs)
    mapped = [i for i, x in enumerate(inputs) if x.shape[0] != 1]

    def inner(*rows: jax.Array) -> list[Array]:
        given = dict(zip(mapped, rows))
        rest = [given[i] if i in given else x.reshape(x.shape[1:]) for i, x in enumerate(inputs)]
        return _mapped(core, rest, shape[1:])

    if not mapped:
        return [y[None] for y in inner()]
    return control.vmap(inner)(*(to_device(inputs[i]) for i in mapped))


def _looped(core: Linked, inputs: Sequence[Array], shape: tuple[int, ...]) -> list[jax.Array]:
    """Run the core once for each batch element, and stack the results."""
    rows = [
        core(*(x[(*(i % n for i, n in zip(index, x.shape)), ...)] for x in inputs))
        for index in np.ndindex(shape)
    ]
    return [jnp.reshape(y, (*shape, *y.shape[1:])) for y in loops.stack_steps(rows)]
