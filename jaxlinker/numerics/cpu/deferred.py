"""JAX primitives for small matrices, whose kernel is chosen only when they are compiled.

The best kernel depends on the batch, which ``vmap`` hides from a traced function, and derivatives
taken through an unrolled kernel are several times slower than the kernel. A primitive stays whole
under ``vmap`` and ``grad``, and costs one equation to trace.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxlinker.numerics import primitives


def deferred(name: str, kernel: Callable[..., Array], choose: Callable[..., Array]) -> Primitive:
    """Make a primitive that runs ``kernel`` on stacks of matrices of equal batch shape.

    The result has the rows of the first operand and the columns of the last. Under ``vmap`` the
    operands go back to ``choose``, which must broadcast them and may prefer another kernel.
    """

    def shape(*operands: ShapedArray, **_: object) -> tuple[int, ...]:
        return (*operands[0].shape[:-1], operands[-1].shape[-1])

    def batched(
        operands: Sequence[Array], axes: Sequence[int | None], **params: object
    ) -> tuple[Array, int]:
        stacks = (x[None] if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(operands, axes))
        return choose(*stacks, **params), 0

    return primitives.define(name, kernel, shape, batched, jit=True)
