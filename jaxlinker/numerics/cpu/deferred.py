"""JAX primitives for small matrices, whose kernel is chosen only when they are compiled.

The best kernel depends on the batch, which ``vmap`` hides from a traced function, and derivatives
taken through an unrolled kernel are several times slower than the kernel. A primitive stays whole
under ``vmap`` and ``grad``, and costs one equation to trace.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def deferred(name: str, kernel: Callable[..., Array], choose: Callable[..., Array]) -> Primitive:
    """Make a primitive that runs ``kernel`` on stacks of matrices of equal batch shape.

    The result has the rows of the first operand and the columns of the last. Under ``vmap`` the
    operands go back to ``choose``, which must broadcast them and may prefer another form.
    """
    primitive = Primitive(f"jaxlinker_{name}")

    def result(*operands: Any, **_: Any) -> Any:
        shape = (*operands[0].shape[:-1], operands[-1].shape[-1])
        return jax.core.ShapedArray(shape, operands[0].dtype)

    def batched(operands: Any, axes: Any, **options: Any) -> tuple[Array, int]:
        stacks = (
            operand[None] if axis is None else jnp.moveaxis(operand, axis, 0)
            for operand, axis in zip(operands, axes)
        )
        return choose(*stacks, **options), 0

    @partial(jax.jit, static_argnums=0)
    def compiled(options: Any, *operands: Array) -> Array:
        return kernel(*operands, **dict(options))

    primitive.def_impl(lambda *operands, **options: compiled(tuple(options.items()), *operands))
    primitive.def_abstract_eval(result)
    batching.primitive_batchers[primitive] = batched
    mlir.register_lowering(primitive, mlir.lower_fun(kernel, multiple_results=False))
    return primitive
