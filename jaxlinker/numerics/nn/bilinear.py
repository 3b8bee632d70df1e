"""Products of two arrays whose gradients are products of the same family.

A convolution relates images, weights and results. Any of the three is found from the other two,
one as the product itself and two as its gradients. With a kernel for each, one primitive has
derivatives of every order in both modes, whatever loops the kernels hold.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Kernels = Sequence[Callable[..., Array]]
Shapes = tuple[tuple[int, ...], ...]


def bilinear(name: str, kernels: Kernels, stacks: tuple[int, int] | None = None) -> Primitive:
    """Make a primitive that finds array number `wanted` of three, which have the `shapes`.

    Its operands are the other two in order, then any integer arrays. Kernel number `wanted` gets
    those, `shapes`, and any further parameters. The two arrays in `stacks` have independent items
    along their first axes, so ``vmap`` can lengthen those where it would otherwise loop.
    """
    primitive = Primitive(f"jaxlinker_{name}")

    def run(*operands: Array, wanted: int, **options: Any) -> Array:
        return kernels[wanted](*operands, **options)

    def result(a: Any, *_: Any, wanted: int, shapes: Shapes, **options: Any) -> Any:
        return jax.core.ShapedArray(shapes[wanted], a.dtype)

    def jvp(primals: Any, tangents: Any, **options: Any) -> tuple[Array, Array]:
        (a, b, *fixed), (da, db, *_) = primals, tangents
        pairs = [pair for pair in [(da, b), (a, db)] if ad.Zero not in map(type, pair)]
        found, *terms = (primitive.bind(*pair, *fixed, **options) for pair in [(a, b), *pairs])
        return found, reduce(lax.add, terms) if terms else jnp.zeros_like(found)

    def transposed(cotangent: Any, a: Any, b: Any, *fixed: Array, wanted: int, **rest: Any) -> Any:
        three = [a, b]
        three.insert(wanted, ad.instantiate_zeros(cotangent))
        unknown = list(map(ad.is_undefined_primal, three)).index(True)
        del three[unknown]
        found = primitive.bind(*three, *fixed, wanted=unknown, **rest)
        return [found if ad.is_undefined_primal(x) else None for x in (a, b, *fixed)]

    def batched(operands: Any, axes: Any, *, wanted: int, shapes: Shapes, **rest: Any) -> Any:
        def one(rows: list[Array | None], shapes: Shapes = shapes) -> Array:
            given = (x if row is None else row for x, row in zip(operands, rows))
            return primitive.bind(*given, wanted=wanted, shapes=shapes, **rest)

        moved = [None if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(operands, axes)]
        mapped = {wanted, *(i + (i >= wanted) for i, x in enumerate(moved) if x is not None)}
        count = jax.tree.leaves(moved)[0].shape[0]
        if mapped != set(stacks or ()) or not isinstance(count, int) or not count:
            return lax.map(one, moved), 0
        longer = [(count * s[0], *s[1:]) if i in mapped else s for i, s in enumerate(shapes)]
        found = one(jax.tree.map(lambda x: lax.collapse(x, 0, 2), moved), tuple(longer))
        return found.reshape(count, *shapes[wanted]), 0

    @partial(jax.jit, static_argnums=0)
    def compiled(options: Any, *operands: Array) -> Array:
        return primitive.bind(*operands, **dict(options))

    def at_once(*operands: Array, **options: Any) -> Array:
        with jax.disable_jit(False):
            return compiled(tuple(options.items()), *operands)

    primitive.def_impl(at_once)
    primitive.def_abstract_eval(result)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transposed
    batching.primitive_batchers[primitive] = batched
    mlir.register_lowering(primitive, mlir.lower_fun(run, False))
    return primitive
