"""NumPy implementations of the native Ops that compute shapes, indices and masks.

JAX compiles a program for each operation that it runs outside a trace, which takes some twenty
milliseconds and a megabyte that is never freed. These functions take only booleans and 64-bit
integers, on which NumPy and JAX agree exactly, and leave all else to the lowering.
"""

from collections.abc import Callable
from functools import partial
from typing import SupportsIndex

import jax
import numpy as np

from jaxlinker.lowering.values import Operand, Value, as_new_shape, cast
from jaxlinker.ops import shape
from jaxlinker.ops.creation import Arange, Full
from jaxlinker.ops.elementwise import Cast, Elementwise

_Exact = np.ndarray | np.generic | int
_DTYPES = ("bool", "int64")
_EXACT = """
    add subtract multiply negative maximum minimum where invert bitwise_and bitwise_or bitwise_xor
    less less_equal greater greater_equal equal not_equal logical_and logical_or logical_not
""".split()


def _elementwise(op: Elementwise, *inputs: _Exact) -> np.ndarray | None:
    result = getattr(np, op.name)(*inputs)
    # JAX's result is weakly typed unless an array of integers decides its dtype.
    operands = inputs[1:] if op.name == "where" else inputs
    is_strong = any(getattr(x, "dtype", None) == "int64" for x in operands)
    return result if is_strong or result.dtype == bool else None


def _arange(op: Arange, *bounds: SupportsIndex) -> np.ndarray | None:
    steps = range(*bounds)
    return None if op.dtype == "bool" else steps.start + steps.step * np.arange(len(steps))


def _full(op: Full, value: _Exact, *lengths: Operand) -> np.ndarray:
    return np.broadcast_to(np.asarray(value, op.dtype), as_new_shape(lengths)).copy()


_FORMS: dict[type, Callable[..., object]] = {
    Elementwise: _elementwise,
    Arange: _arange,
    Full: _full,
    Cast: lambda op, x: cast(x, op.dtype),
    # These fail on a Python number, whose type is weak.
    shape.ExpandDims: lambda op, x: np.expand_dims(x.view(), op.axes),
    shape.Squeeze: lambda op, x: x.squeeze(op.axes),
    shape.Transpose: lambda op, x: x.transpose(op.axes),
}


def host_form(op: object) -> Callable[[list[Value]], list[np.ndarray] | None] | None:
    """Return the function that runs `op` on known inputs, which returns None if it declines."""
    form = _FORMS.get(type(op))
    if isinstance(op, Elementwise) and op.name not in _EXACT:
        return None
    if form is None or getattr(op, "dtype", None) not in (None, *_DTYPES):
        return None
    return partial(_run, partial(form, op))


def _is_exact(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name in _DTYPES
    return isinstance(value, int) and abs(value) < 2**63


def _run(form: Callable[..., object], inputs: list[Value]) -> list[np.ndarray] | None:
    if not (jax.enable_x64.value and all(map(_is_exact, inputs))):
        return None
    try:
        with np.errstate(all="ignore"):
            result = form(*inputs)
    except Exception:  # The lowering raises what users should see.
        return None
    return None if result is None else [np.asarray(result)]
