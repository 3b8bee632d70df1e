"""Determinants, functions of a matrix, and matrices built from others."""

from collections.abc import Callable

from jax import Array
from jax.scipy.linalg import block_diag
from pytensor.graph.basic import Apply
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.linalg.products import Expm
from pytensor.tensor.linalg.summary import Det, SLogDet

from jaxlinker.dispatch import jax_funcify
from jaxlinker.lowering.values import cast
from jaxlinker.numerics import linalg
from jaxlinker.numerics.linalg.functions import expm, sqrtm
from jaxlinker.pytensor.dispatch.linalg.inputs import floats, has_schur, require_square
from jaxlinker.pytensor.versions import Sqrtm


def _of_square(function: Callable[[Array], object]) -> Callable[[Array], object]:
    def apply(a: Array) -> object:
        require_square(a)
        return function(*floats(a))

    return apply


jax_funcify.register(Det, lambda op: _of_square(linalg.det))
jax_funcify.register(SLogDet, lambda op: _of_square(linalg.slogdet))
jax_funcify.register(Expm, lambda op: _of_square(expm))
jax_funcify.register(Sqrtm, lambda op: _of_square(sqrtm) if has_schur() else NotImplemented)


@jax_funcify.register(BlockDiagonal)
def lower_block_diagonal(op: BlockDiagonal, node: Apply) -> Callable[..., Array]:
    return lambda *blocks: block_diag(*(cast(x, node.outputs[0].type.dtype) for x in blocks))
