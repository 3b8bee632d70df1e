"""Primitives for bilinear functions whose two gradients have kernels of their own.

A convolution relates three arrays: images, weights and results. It computes the third from the
other two, and its gradients compute each of the others likewise. So with those three kernels one
primitive has derivatives of every order in both modes, whatever loops the kernels hold.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxlinker.numerics.primitives import define

_Arrays = Sequence[Array]
_Optionals = list[Array | None]
Kernels = Sequence[Callable[..., Array]]
Shapes = tuple[tuple[int, ...], ...]


def bilinear(name: str, kernels: Kernels, stacks: tuple[int, int] | None = None) -> Primitive:
    """Make a primitive that computes array number `wanted` of three, which have the `shapes`.

    Its operands are the other two in order, then any integer arrays. ``kernels[wanted]`` gets
    those, `shapes`, and any further parameters. `stacks` names the two arrays whose first axis is a
    batch axis, so that ``vmap`` can merge its own axis into that one instead of looping.
    """

    def run(*operands: Array, wanted: int, **params: object) -> Array:
        return kernels[wanted](*operands, **params)

    def jvp(primals: _Arrays, tangents: _Arrays, **params: object) -> tuple[Array, Array]:
        (a, b, *fixed), (da, db, *_) = primals, tangents
        pairs = [pair for pair in [(da, b), (a, db)] if ad.Zero not in map(type, pair)]
        found, *terms = (primitive.bind(*pair, *fixed, **params) for pair in [(a, b), *pairs])
        return found, reduce(lax.add, terms) if terms else jnp.zeros_like(found)

    def transposed(cotangent: Array, *operands: Array, wanted: int, **rest: object) -> _Optionals:
        three, fixed = list(operands[:2]), operands[2:]
        three.insert(wanted, ad.instantiate_zeros(cotangent))
        unknown = list(map(ad.is_undefined_primal, three)).index(True)
        del three[unknown]
        found = primitive.bind(*three, *fixed, wanted=unknown, **rest)
        return [found if ad.is_undefined_primal(x) else None for x in operands]

    def batched(
        operands: _Arrays, axes: Sequence[int | None], wanted: int, shapes: Shapes, **rest: object
    ) -> tuple[Array, int]:
        def one(rows: _Optionals, shapes: Shapes = shapes) -> Array:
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

    primitive = define(name, run, lambda *_, **p: p["shapes"][p["wanted"]], batched, jit=True)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transposed
    return primitive
