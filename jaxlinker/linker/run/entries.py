"""The entries of a state that is passed to `Function.apply`."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.graph import TensorType
from jaxlinker.lowering.values import Value, canonical
from jaxlinker.ops.arguments import coerce, is_key, require_shape


def is_donated(value: object) -> bool:
    """Whether an array's memory is gone, as after a call with ``donate_argnums``."""
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and value.is_deleted()  # type: ignore[attr-defined]


def require_alive(state: Mapping[str, Value]) -> None:
    """Raise if the memory of an entry is gone."""
    for name, value in state.items():
        if is_donated(value):
            raise RuntimeError(
                f"The state's {name!r} was donated or deleted, and f.state shares its arrays with "
                "f. Go on with the state that the donating call returned: f.state = state"
            ) from None


def as_given(old: Value, new: Value) -> Value:
    """Return an entry's new value as a typed key if the old one was, as a loop's carry must be."""
    if not is_key(old) or is_key(new):
        return new
    return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))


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
