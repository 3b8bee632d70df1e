"""Checking a lowering against a reference."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxlinker.linker import Function, function
from jaxlinker.ops import tensor

__all__ = ["check_lowering"]

_TOLERANCES = {1: 1e-1, 2: 2e-2, 4: 1e-5, 8: 1e-10}


def check_lowering(
    op: Callable[..., Any],
    reference: Callable[..., object],
    *args: ArrayLike,
    static: Sequence[int] = (),
    jit: bool = True,
    vmap: bool = True,
    grad: bool = True,
    rtol: float | None = None,
) -> None:
    """Assert that `op(*args)` has the values, shapes and dtypes of `reference(*args)`.

    It is checked in a direct call and under JAX's transformations, with 64-bit types.

    Args:
        op: A native Op, a function that builds a native graph, or a `jl.Function`. For a PyTensor
            Op, give a function from `jaxlinker.pytensor.link`.
        reference: A function of NumPy arrays that gives the right answer.
        *args: The values to try.
        static: The positions of arguments that are not to be traced, such as sizes.
        jit: Whether to check under `jax.jit`.
        vmap: Whether to check under `jax.vmap`.
        grad: Whether to compare `jax.grad` with central differences of the reference, in the
            floating-point arguments.
        rtol: The relative tolerance for values; the absolute one is a tenth of it. By default it
            goes by the dtype: 1e-10 for `float64`, 1e-5 for `float32` and 2e-2 for 16 bits.

    Raises:
        AssertionError: A result differs. The message says which, and under what transformation.

    Examples:
        >>> from jaxlinker.testing import check_lowering
        >>> check_lowering(jl.tanh, np.tanh, [0.5, 2.0])
        >>> check_lowering(jl.eye, np.eye, 3, static=[0])
    """
    arrays = [np.asarray(arg) for arg in args]
    if isinstance(op, Function):
        compiled = op
    else:
        inputs = [tensor(f"x{i}", a.dtype, [None] * a.ndim) for i, a in enumerate(arrays)]
        compiled = function(inputs, op(*inputs))
    expected = _outputs_of(reference, arrays)
    _compare("in a direct call", compiled(*arrays), expected, rtol)

    def varying(positions: list[int]) -> Callable[..., object]:
        def call(*values: ArrayLike) -> object:
            given = dict(zip(positions, values))
            return compiled.jax_fn(*(given.get(i, a) for i, a in enumerate(arrays)))

        return call

    traced = [i for i in range(len(arrays)) if i not in static]
    with jax.enable_x64(True):
        if jit:
            found = jax.jit(varying(traced))(*(arrays[i] for i in traced))
            _compare("under jax.jit", found, expected, rtol)
        if vmap and traced:
            # A second row that differs shows a lowering that mixes rows up.
            other = [np.flip(a) if i in traced and _is_real(a) else a for i, a in enumerate(arrays)]
            batch = [np.stack([arrays[i], other[i]]) for i in traced]
            rows = [np.stack(pair) for pair in zip(expected, _outputs_of(reference, other))]
            _compare("under jax.vmap", jax.jit(jax.vmap(varying(traced)))(*batch), rows, rtol)
        differentiated = [i for i in traced if _is_real(arrays[i])]
        if grad and differentiated and any(map(_is_real, expected)):
            _check_gradient(varying(differentiated), reference, arrays, differentiated, expected)


def _is_real(array: np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _outputs_of(reference: Callable[..., object], arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [np.asarray(y) for y in jax.tree.leaves(reference(*(a.copy() for a in arrays)))]


def _compare(how: str, found: object, expected: list[np.ndarray], rtol: float | None) -> None:
    outputs = [np.asarray(y) for y in jax.tree.leaves(found)]
    if len(outputs) != len(expected):
        raise AssertionError(f"{how}: {len(outputs)} outputs, expected {len(expected)}")
    for i, (got, want) in enumerate(zip(outputs, expected)):
        label = f"output {i} {how}"
        if got.shape != want.shape:
            raise AssertionError(f"{label} has shape {got.shape}, expected {want.shape}")
        if got.dtype != want.dtype:
            raise AssertionError(f"{label} has dtype {got.dtype}, expected {want.dtype}")
        if jnp.issubdtype(want.dtype, jnp.inexact):
            tolerance = _TOLERANCES[want.real.dtype.itemsize] if rtol is None else rtol
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            got, want = got.astype(wide), want.astype(wide)
            np.testing.assert_allclose(got, want, tolerance, tolerance / 10, err_msg=label)
        else:
            np.testing.assert_array_equal(got, want, err_msg=label)


def _check_gradient(
    call: Callable[..., object],
    reference: Callable[..., object],
    arrays: list[np.ndarray],
    differentiated: list[int],
    expected: list[np.ndarray],
) -> None:
    """Compare ``jax.grad`` of a random sum of the outputs with central differences."""
    rng = np.random.default_rng(0)
    weights = {i: rng.normal(size=y.shape) for i, y in enumerate(expected) if _is_real(y)}

    def score(outputs: object) -> jax.Array | float:
        flat = jax.tree.leaves(outputs)
        return sum((weight * flat[i].astype("float64")).sum() for i, weight in weights.items())

    positions = tuple(range(len(differentiated)))
    gradients = jax.jit(jax.grad(lambda *xs: score(call(*xs)), positions))(
        *(arrays[i] for i in differentiated)
    )
    floats = [*(arrays[i] for i in differentiated), *(expected[i] for i in weights)]
    epsilon = max(float(jnp.finfo(a.dtype).eps) for a in floats)
    step, tolerance = epsilon ** (1 / 3), 10 * epsilon**0.4
    for position, gradient in zip(differentiated, gradients):
        x = arrays[position]
        direction = rng.normal(size=x.shape)
        ends = [np.asarray(x + sign * step * direction).astype(x.dtype) for sign in (1, -1)]
        high, low = (
            score(_outputs_of(reference, [*arrays[:position], end, *arrays[position + 1 :]]))
            for end in ends
        )
        change = np.asarray(gradient, "float64") * (
            ends[0].astype("float64") - ends[1].astype("float64")
        )
        label = f"the gradient for argument {position}"
        slopes = change.sum() / (2 * step), (high - low) / (2 * step)
        np.testing.assert_allclose(*slopes, tolerance, tolerance, equal_nan=False, err_msg=label)
