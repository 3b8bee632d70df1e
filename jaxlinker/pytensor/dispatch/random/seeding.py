"""The Op that makes a generator from a seed."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from pytensor.graph import Apply
from pytensor.tensor.random.op import DefaultGeneratorMakerOp
from pytensor.tensor.type_other import NoneTypeT

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.numerics.random.bits import seeded


@jax_funcify.register(DefaultGeneratorMakerOp)
def lower_default_rng(op: DefaultGeneratorMakerOp, node: Apply) -> Any:
    # Without a seed each call needs the system's entropy, which only the host has.
    if isinstance(node.inputs[0].type, NoneTypeT):
        return NotImplemented

    def default_rng(seed: Array) -> Array:
        if seed.size > 1 and seed.dtype.kind not in "iu":
            raise TypeError(f"a seed must hold integers, got {seed.dtype}")
        require(seed >= 0, ValueError, "a seed must not be negative")
        return seeded(jnp.ravel(seed))

    return Lowering(default_rng)
