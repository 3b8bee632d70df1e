"""Keeping subnormal numbers in work outside any stage, where JAX would flush them to zero."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxlinker.linker import upstream
from jaxlinker.linker.compile import flushing
from jaxlinker.linker.compile.placement import ResultPlacement, placed, runs_on_cpu
from jaxlinker.linker.compile.signature import Signature, abstract, signature
from jaxlinker.linker.compile.stored import compile_lowered
from jaxlinker.linker.compile.waiting import announced
from jaxlinker.linker.plan.describe import layout, listed
from jaxlinker.lowering.scope import Scope, Signal, entering
from jaxlinker.lowering.values import Value, is_traced

_KEPT_EXECUTABLES = 64
# The product of two numbers above this is normal, even in float32.
_SMALL = 2.0**-60
# Without such small operands, these primitives do not underflow, and nor does a single product.
_HARMLESS = """
    abs add and broadcast_in_dim concatenate convert_element_type copy cos cumsum custom_jvp_call
    dynamic_slice dynamic_update_slice eq floor gather ge gt iota jit le lt max min ne neg not or
    pad reduce_and reduce_max reduce_min reduce_or reduce_sum reshape rev scatter select_n sin slice
    split sqrt squeeze stack stop_gradient sub tile transpose
""".split()
_PRODUCTS: tuple[list[str], ...] = [], ["mul"], ["dot_general"]


def to_own_device(values: Value) -> Value:
    """Move the JAX arrays in a pytree to the device of `upstream.inline_cpu`, without a copy."""
    own = upstream.inline_cpu()
    return jax.tree.map(
        lambda x: upstream.moved(x, own, True) if isinstance(x, jax.Array) else x, values
    )


class SubnormalJit:
    """Like ``jax.jit(function)`` for concrete arrays, with XLA set as for a stage on the CPU."""

    def __init__(self, function: Callable[..., Value]) -> None:
        self._function, self._plain = function, jax.jit(function)
        self._runner = lru_cache(_KEPT_EXECUTABLES)(self._new_runner)

    def __call__(self, *arguments: Value) -> Value:
        with jax.disable_jit(False):
            return self._runner(signature(arguments), jax.default_device.value)(*arguments)

    def _new_runner(self, key: Signature, device: object) -> Callable[..., Value]:
        layouts = list(map(abstract, key))
        if not runs_on_cpu(layouts):
            return self._plain
        own, placement = upstream.inline_cpu(), ResultPlacement.of(layouts)
        flushing.stop_on(own)

        def lower(options: upstream.XlaOptions) -> jax.stages.Lowered:
            jitted = jax.jit(exact, out_shardings=own, compiler_options=options)
            return jitted.lower(*(placed(x, own) for x in layouts))

        def exact(*inputs: Value) -> Value:
            return self._function(*flushing.stopped(inputs))

        def run(*arguments: Value) -> Value:
            results = compiled(*to_own_device(arguments))
            return jax.tree.map(lambda y: upstream.moved(y, *placement), results)

        options = upstream.cpu_options(inline=True)
        lowered = lower(options)
        sound = upstream.sound_options(lowered, options)
        with announced(lambda: f"a function of {listed([layout(x) for x in layouts])}"):
            compiled = compile_lowered(lowered if sound == options else lower(sound))
        return run


def keeping_subnormals(lowering: Callable[..., Value], *arguments: Value) -> Value:
    """Run a lowering on concrete values, and again in `SubnormalJit` if it may have underflowed.

    It first runs op by op, since JAX compiles each operation only once in a process.
    """
    result = lowering(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    if is_traced([leaves, result]):
        return result
    has_small = any(((x > 0) & (x < _SMALL)).any() for x in _magnitudes(leaves))
    if not has_small and all(x.all() and x.max() < np.inf for x in _magnitudes(result)):
        return result
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

    def of_arrays(*given: Value) -> Value:
        with entering(Scope()):  # The first run has made the checks.
            merged = dict(enumerate(leaves)) | dict(zip(arrays, given))
            return lowering(*jax.tree.unflatten(structure, merged.values()))

    try:
        jaxpr = jax.make_jaxpr(of_arrays)(*arrays.values()).jaxpr
    except (Signal, TypeError, IndexError):  # It reads values, so it cannot be compiled.
        return result
    risky = [name for name in _primitives(jaxpr) if name not in _HARMLESS]
    if jaxpr.eqns and (has_small or risky not in _PRODUCTS):
        return SubnormalJit(of_arrays)(*arrays.values())
    return result


def _magnitudes(values: Sequence[Value]) -> Iterator[np.ndarray]:
    """Yield the absolute values of each array of floats, and of the parts of complex ones."""
    for x in jax.tree.leaves(values):
        is_number = isinstance(x, jax.Array | np.ndarray | np.generic | float | complex)
        if is_number and jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.inexact) and np.size(x):
            array = np.asarray(x)
            parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
            yield from (abs(y if y.itemsize > 2 else y.astype("float32")) for y in parts)


def _primitives(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _primitives(inner)
