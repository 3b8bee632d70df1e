"""One draw from a distribution whose parameters are large arrays, in blocks of a fixed length.

Bambi predicts this way, with an element for each posterior draw and row. As constants, the arrays
would need a new program for each shape. One program for a block serves them all.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import compile, constant_fold
from pymc.util import RandomState
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.op import RandomVariable

from jaxlinker.lowering.registry import is_builtin
from jaxlinker.pymc.draws import upstream
from jaxlinker.pytensor import lookup
from jaxlinker.pytensor.mode import ours

_BLOCK_SIZE = 1 << 15
_MIN_ROWS = 1 << 10


def draw_in_blocks(
    variable: object,
    compiling: Mapping[str, Any],
    draws: int,
    random_seed: RandomState,
    backend: str | None,
) -> np.ndarray | None:
    """Return the result of `pm.draw` with these arguments, or None if it is not of that kind."""
    mode = ours(backend or compiling.get("mode"))
    if mode is None or draws != 1 or compiling.keys() - {"mode"}:
        return None
    node = variable.owner if isinstance(variable, pt.TensorVariable) else None
    if node is None or not isinstance(op := node.op, RandomVariable):
        return None
    # A user's own sampler may relate the elements to each other, or to arrays that it holds.
    if (factory := lookup.find(type(op))) is None or not is_builtin(factory):
        return None
    shape, rank = node.outputs[1].type.shape, op.batch_ndim(node)
    # A matrix that rows share would be factored again for each of them.
    if not all(shape) or max([op.ndim_supp, *op.ndims_params]) > 1:
        return None
    count = math.prod(shape[:rank])
    if count < _MIN_ROWS or (values := _parameters(op, node)) is None:
        return None
    widths = [math.prod(own[rank:]) for own in (shape, *map(np.shape, values))]
    height = max(_BLOCK_SIZE // max(widths), 1)
    arrays: dict[Variable, np.ndarray] = {}
    given: list[Variable] = []
    for value in values:
        core = value.shape[rank:]
        if math.prod(value.shape[:rank]) == 1:  # It may decide a shape, so it stays a constant.
            given.append(pt.constant(value.reshape(core)))
        else:
            given.append(pt.tensor(dtype=value.dtype.name, shape=(height, *core)))
            arrays[given[-1]] = np.broadcast_to(value, shape[:rank] + core)
    rng = pytensor.shared(np.random.default_rng())
    seed = upstream.seed_of(random_seed)
    block = compile([*arrays], op.make_node(rng, (height,), *given).outputs[1], seed, mode)
    result = np.empty((count, *shape[rank:]), node.outputs[1].dtype)
    for start in range(0, count, height):
        # The last block is filled with valid rows.
        rows = np.unravel_index(np.arange(start, start + height).clip(max=count - 1), shape[:rank])
        drawn = block(*(array[rows] for array in arrays.values()))
        result[start : start + height] = drawn[: count - start]
    return result.reshape(shape)


def _parameters(op: RandomVariable, node: Apply) -> list[np.ndarray] | None:
    """Return the values of the parameters, if they follow from constants, and one is large."""
    roots = list(graph_inputs(node.inputs[1:]))
    sizes = [np.size(root.data) for root in roots if isinstance(root, Constant)]
    if len(sizes) < len(roots) or max(sizes) < _MIN_ROWS:
        return None
    found = constant_fold(list(map(pt.as_tensor, op.dist_params(node))), raise_not_constant=False)
    values = [value for value in found if isinstance(value, np.ndarray)]
    return values if len(values) == len(found) else None
