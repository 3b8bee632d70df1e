"""The lowering of Blockwise: its core Op under ``vmap``.

An input that decides the core's shapes, such as a slice's bound or a convolution's mode, cannot be
mapped. The core is then traced once for each distinct value, unless masks or windows serve all.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from jaxlinker.lowering import bounds, control, loops
from jaxlinker.lowering.control import with_inner_graphs
from jaxlinker.lowering.registry import Link, Linked, Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import NeedsValue, is_concrete
from jaxlinker.lowering.values import Array, Value, is_known, to_device, to_host
from jaxlinker.pytensor import lookup
from jaxlinker.pytensor.dispatch.elemwise import common_shape
from jaxlinker.pytensor.dispatch.math import lower_dot
from jaxlinker.pytensor.rewrites.windows import slide_in

# Takes the inputs of a Blockwise and their batch shape, and returns its outputs.
_Form = Callable[[Sequence[Array], tuple[int, ...]], list[Array]]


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
    windows = _windows(op, core_inputs, link)

    def traced(inputs: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
        try:
            return _mapped(core, inputs, shape)
        except NeedsValue as error:
            if not all(shape):
                raise
            request = error
        is_decided = all(is_known(inputs[i]) for i in core.wanted)
        groups = _groups([inputs[i] for i in core.wanted], shape) if is_decided else []
        if not is_decided or len(groups) > loops.MAX_UNROLLED:
            if windows is not None and is_decided:
                with suppress(NeedsValue):
                    return windows(inputs, shape)
            with suppress(NeedsValue), bounds.allowed(windows=False):
                return _mapped(core, inputs, shape)
        if not is_decided:
            raise request
        with suppress(NeedsValue):  # Another input may decide a shape too, as a mask does.
            return _by_groups(core, inputs, shape, groups)
        return _looped(core, inputs, shape)

    def blockwise(*inputs: Array) -> Value:
        shape = batch_shape(inputs)
        if is_concrete() and all(shape):
            return pack(_looped(core, to_host(inputs), shape))
        return pack(traced(inputs, shape))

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


def _rows(x: Array, shape: tuple[int, ...], numbers: np.ndarray) -> Array:
    """Return the elements of a batch by their flat numbers, or one if `x` has no others."""
    own, inner = x.shape[: len(shape)], x.shape[len(shape) :]
    flat = x.reshape(math.prod(own), *inner)
    places = np.broadcast_to(np.arange(len(flat)).reshape(own), shape)
    return flat if len(flat) == 1 else flat[places.ravel()[numbers]]


def _groups(deciding: Sequence[Array], shape: tuple[int, ...]) -> list[np.ndarray]:
    """Split the flat numbers of a batch's elements by the values of some known inputs."""
    if all(x.size == 0 or (x == x[(0,) * len(shape)]).all() for x in deciding):
        return [np.zeros(1, int)]  # The batch, which may have a symbolic size, stays whole.
    numbers = np.arange(math.prod(shape))
    rows = [_rows(x, shape, numbers) for x in deciding]
    table = np.hstack([x.reshape(len(x), -1) for x in rows if len(x) > 1])
    _, labels, counts = np.unique(table, axis=0, return_inverse=True, return_counts=True)
    return np.split(np.argsort(labels.ravel(), kind="stable"), np.cumsum(counts)[:-1])


def _by_groups(
    core: Linked, inputs: Sequence[Array], shape: tuple[int, ...], groups: list[np.ndarray]
) -> list[Array]:
    """Map the core over each group, within which the inputs that decide its shapes are equal."""
    wanted = core.wanted

    def whole(inputs: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
        first = (slice(1),) * len(shape)
        single = [x[first] if i in wanted else x for i, x in enumerate(inputs)]
        results = _mapped(core, single, shape)
        return [jnp.broadcast_to(y, (*shape, *y.shape[len(shape) :])) for y in results]

    if len(groups) == 1:
        return whole(inputs, shape)
    parts = [whole([_rows(x, shape, group) for x in inputs], group.shape) for group in groups]
    back = np.argsort(np.concatenate(groups)).reshape(shape)
    if any(len({y.shape[1:] for y in column}) > 1 for column in zip(*parts)):
        raise ValueError("the elements of a batch have results of different shapes")
    return [jnp.concatenate(column)[back] for column in zip(*parts)]


def _windows(op: Blockwise, variables: Sequence[Variable], link: Link) -> _Form | None:
    """Return the form of a slice, such as ``x[i:i + 3]``, for known bounds of one length."""
    if not isinstance(op.core_op, Subtensor | IncSubtensor):
        return None
    counter = pt.lscalar("element")
    graph = FunctionGraph(variables, op.core_op.make_node(*variables).outputs, clone=False)
    wholes = slide_in(graph, variables, counter)
    if not wholes:
        return None
    core = link([counter, *variables, *wholes.values()], graph.outputs)

    def windows(inputs: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
        ends = [np.broadcast_to(inputs[i], shape).reshape(*[1] * len(shape), -1) for i in wholes]
        return _mapped(core, [np.arange(math.prod(shape)).reshape(shape), *inputs, *ends], shape)

    return windows


def _looped(core: Linked, inputs: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
    """Run the core once for each batch element, and stack the results."""
    rows = [
        core(*(x[(*(i % n for i, n in zip(index, x.shape)), ...)] for x in inputs))
        for index in np.ndindex(shape)
    ]
    return [jnp.reshape(y, (*shape, *y.shape[1:])) for y in loops.stack_steps(rows)]
