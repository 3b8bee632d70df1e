"""Lowerings of Ops on random keys."""

import jax

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.ops.seeds import FoldIn


@jax_funcify.register(FoldIn)
def lower_fold_in(op: FoldIn) -> Lowering:
    def fold_in(words: jax.Array, number: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        return jax.random.key_data(jax.random.fold_in(key, number.astype("uint32")))

    return Lowering(fold_in)
