"""The entries of a state that is passed to `Function.apply`."""

import jax.numpy as jnp
import numpy as np

from jaxlinker.graph import TensorType
from jaxlinker.lowering.values import Value, canonical
from jaxlinker.ops.arguments import coerce, require_shape


def checked_entry(name: str, value: Value, declared: TensorType, widened_from: int = 32) -> Value:
    """Return an entry as an array of its declared type, or refuse it as an assignment would.

    A float of fewer bits than `widened_from` is refused and not widened, since whoever cast it
    wants the program to run in that precision.
    """
    label = f"the state's {name!r}"
    found = getattr(value, "dtype", None)
    if not isinstance(found, np.dtype) or getattr(value, "weak_type", False):
        return coerce(value, declared, label)
    if found.isnative and canonical(found) == canonical(declared.dtype):
        require_shape(value, declared, label)
        return value  # Tracing narrows it to the caller's precision.
    if jnp.issubdtype(found, jnp.floating) and 8 * found.itemsize < widened_from:
        raise TypeError(
            f"{label} has dtype {found}, but the program computes with {declared.dtype}: cast the "
            f"entry back, or compile a graph or module whose own dtype is {found}"
        )
    return coerce(value, declared, label)
