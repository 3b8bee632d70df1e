"""Turns a numerical kernel into a public function: dtypes, tracing once, and derivatives.

A kernel picks among branches with `where` and runs loops of unknown length. Reverse mode would
leak NaN from the untaken branches and cannot pass such loops, so it never sees a kernel: each
partial derivative is a formula, or a forward-mode pass that yields one number for each element.
"""

from collections.abc import Callable
from functools import cache, partial, reduce, wraps
from operator import add

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxlinker.numerics.cpu.fusion import unfused

Kernel = Callable[..., Array]


def elementwise(kernel: Kernel, *, widen: bool = False) -> Kernel:
    """Promote real arguments to one floating dtype, and compute in at least float32.

    With `widen`, compute in float64 where JAX allows it, as SciPy does for float32 arguments.
    """

    @jax.jit
    @wraps(kernel)
    def function(*args: ArrayLike) -> Array:
        dtype = jnp.result_type(*args, float)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"{kernel.__name__} takes real arguments, got {dtype}")
        least = jax.dtypes.canonicalize_dtype("float64" if widen else "float32")
        working = jnp.promote_types(dtype, least)
        result = kernel(*(jnp.asarray(arg).astype(working) for arg in args)).astype(dtype)
        # XLA takes a polynomial for cheap, and would compute it again for each consumer.
        return unfused(result)

    return function


def widened(kernel: Kernel) -> Kernel:
    """`elementwise` with `widen`, as a decorator."""
    return elementwise(kernel, widen=True)


def with_partials(*partials: Kernel | None, variants: bool = False) -> Callable[[Kernel], Kernel]:
    """Give a kernel its derivatives, to every order.

    `partials[i](value, *args)` is the derivative in argument i; None differentiates the kernel.
    With `variants` the kernel is told, as `varied`, in which arguments it is being differentiated,
    so that it can avoid shortcuts that hold at isolated values of those.
    """

    def decorate(kernel: Kernel) -> Kernel:
        @cache
        def derivative(indices: tuple[int, ...]) -> Kernel:
            function = partial(kernel, varied=frozenset(indices)) if variants else kernel
            for index in indices:
                function = partial(forward, function, index)
            traced_once = jax.jit(function)

            @jax.custom_jvp
            def differentiable(*args: Array) -> Array:
                return traced_once(*args)

            def rule(args: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
                value = differentiable(*args)

                def slope(index: int) -> Array:
                    formula = partials[index]
                    if formula is None or indices:
                        return derivative(tuple(sorted((*indices, index))))(*args)
                    return formula(value, *args)

                perturbed = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
                total = reduce(add, [slope(i) * tangents[i] for i in perturbed])
                return value, jnp.broadcast_to(total, value.shape)

            differentiable.defjvp(rule, symbolic_zeros=True)
            return differentiable

        @wraps(kernel)
        def function(*args: Array) -> Array:
            return derivative(())(*args)

        return function

    return decorate


def forward(function: Kernel, index: int, *args: Array) -> Array:
    """The derivative of an elementwise function in one argument, by forward mode."""

    def along(x: Array) -> Array:
        return function(*args[:index], x, *args[index + 1 :])

    return jax.jvp(along, (args[index],), (jnp.ones_like(args[index]),))[1]
