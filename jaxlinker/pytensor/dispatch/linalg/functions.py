"""Determinants, functions of a matrix, and matrices built from others."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.scipy.linalg import block_diag
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.linalg.products import Expm
from pytensor.tensor.linalg.summary import Det, SLogDet

from jaxlinker.dispatch import jax_funcify
from jaxlinker.lowering.values import cast
from jaxlinker.numerics import linalg
from jaxlinker.numerics.linalg.functions import expm, sqrtm
from jaxlinker.pytensor.dispatch.linalg.inputs import floats, has_schur, require_square
from jaxlinker.pytensor.versions import Sqrtm

_OF_SQUARE = {Det: linalg.det, SLogDet: linalg.slogdet, Expm: expm, Sqrtm: sqrtm}


def lower_of_square(op: Op) -> Callable:
    [function] = (function for cls, function in _OF_SQUARE.items() if isinstance(op, cls))

    def apply(a: Array) -> Any:
        require_square(a)
        return function(*floats(a))

    return NotImplemented if isinstance(op, Sqrtm) and not has_schur() else apply


for _cls in _OF_SQUARE:
    jax_funcify.register(_cls, lower_of_square)


@jax_funcify.register(BlockDiagonal)
def lower_block_diagonal(op: BlockDiagonal, node: Apply) -> Callable:
    return lambda *blocks: block_diag(*(cast(block, node.outputs[0].dtype) for block in blocks))
