"""Defining a JAX primitive from a kernel that is itself written in JAX.

JAX's transformations do not look inside a primitive, so its derivative and its batched form can
be kernels of their own.
"""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import ManualAxisType, PartitionSpec


def define(
    name: str,
    kernel: Callable[..., Array],
    shape: Callable[..., tuple[int, ...]],
    batched: Callable[..., tuple[Array, int]],
    jit: bool = False,
) -> Primitive:
    """Return a primitive that runs ``kernel(*operands, **params)``. The caller adds derivatives.

    The result has ``shape(*operands, **params)`` and the first operand's dtype. `batched` is the
    rule for ``vmap``. With `jit`, a call outside any trace also compiles the kernel as a whole.
    """
    primitive = Primitive(f"jaxlinker_{name}")

    def abstract_eval(*operands: ShapedArray, **params: object) -> ShapedArray:
        axes = frozenset().union(*(x.manual_axis_type.varying for x in operands))
        result = ShapedArray(shape(*operands, **params), operands[0].dtype)
        if not axes:
            return result
        sharding = operands[0].sharding.update(spec=PartitionSpec())  # Inside ``jax.shard_map``.
        return result.update(sharding=sharding, manual_axis_type=ManualAxisType(varying=axes))

    @partial(jax.jit, static_argnums=0)
    def compiled(params: tuple[tuple[str, object], ...], *operands: Array) -> Array:
        return primitive.bind(*operands, **dict(params))

    def run_compiled(*operands: Array, **params: object) -> Array:
        with jax.disable_jit(False):  # Or `compiled` would call this again.
            return compiled(tuple(params.items()), *operands)

    primitive.def_impl(run_compiled if jit else kernel)
    primitive.def_abstract_eval(abstract_eval)
    batching.primitive_batchers[primitive] = batched
    mlir.register_lowering(primitive, mlir.lower_fun(kernel, multiple_results=False))
    return primitive
