"""The lowering of a user's JAX function."""

from collections.abc import Callable

import jax

from jaxlinker.lowering.registry import jax_funcify, pack
from jaxlinker.lowering.values import Value, to_device
from jaxlinker.ops.lifted import Lifted


@jax_funcify.register(Lifted)
def lower_lifted(op: Lifted) -> Callable[..., Value]:
    """Return a plain function, so that the linker finds out which inputs it must know."""

    def call(*inputs: Value) -> Value:
        leaves, structure = jax.tree.flatten(op.call(*inputs))
        if structure != op.structure:
            raise TypeError(
                f"{op.name} returned {structure}, but {op.structure} was inferred when the node "
                "was built: declare its inputs' shapes, or write an Op with n_outputs"
            )
        return pack(to_device(leaves))

    return call
