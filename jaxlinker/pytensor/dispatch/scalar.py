"""Lowerings of scalar Ops. Each broadcasts over arrays, so Elemwise uses it as it is."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph import Apply, Op
from pytensor.scalar import basic as ps
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.math import MulWithoutZeros

from jaxlinker.dispatch.elementwise import power
from jaxlinker.lowering import control, loops
from jaxlinker.lowering.registry import Link, Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array, Value, cast, is_known
from jaxlinker.numerics import arithmetic
from jaxlinker.numerics.elementwise import FUNCTIONS

Pair = tuple[jax.Array, jax.Array]
Binary = Callable[[jax.Array, jax.Array], jax.Array]
# Of a ScalarLoop: the step count, the carried values, and which elements have stopped.
LoopState = tuple[jax.Array, list[jax.Array], jax.Array]


def working_dtype(node: Apply) -> np.dtype:
    """Return the dtype that a node computes in: its output's, unless that is of a lower kind."""
    result = np.dtype(node.outputs[0].type.dtype)
    common = np.result_type(*(v.type.dtype for v in node.inputs))
    return common if result.kind == "b" or (common.kind == "c" != result.kind) else result


def register_functions(
    table: Mapping[type, Callable[..., Array]], peek: Collection[int] = (), real_only: bool = False
) -> None:
    """Lower each class of scalar Op to a function, whose inputs get the node's working dtype."""
    for cls, function in table.items():

        def lower(op: Op, node: Apply, function: Callable[..., Array] = function) -> Lowering:
            dtype = working_dtype(node)
            if real_only and dtype.kind == "c":
                return NotImplemented
            return Lowering(lambda *xs: function(*(cast(x, dtype) for x in xs)), peek=peek)

        jax_funcify.register(cls, lower)


def _variadic(function: Binary) -> Callable[..., jax.Array]:
    return lambda *inputs: functools.reduce(function, inputs)


def _divide(x: jax.Array, y: Array) -> jax.Array:
    # From jax 0.12 on, only a constant divisor loses a digit, and the exact form is slower.
    if isinstance(y, jax.Array) and jax.__version_info__ >= (0, 12):
        return arithmetic.quotient(x, y)
    return arithmetic.divide(x, y)


def _round_half_away(x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, jnp.ceil(x - 0.5), jnp.floor(x + 0.5))


def _extreme(function: Binary, first_wins: Binary) -> Binary:
    """Return a maximum or minimum with PyTensor's gradient, which at a tie is its first input's.

    JAX's own looks for the input that equals the result, and finds none if XLA has computed that
    input again with another rounding.
    """

    def rule(primals: Pair, tangents: Pair) -> Pair:
        return extreme(*primals), jnp.where(first_wins(*primals), *tangents)

    extreme = jax.custom_jvp(lambda x, y: function(x, y))
    extreme.defjvp(rule)
    return lambda x, y: extreme(x, y) if x.dtype.kind == "f" else function(x, y)


@jax.custom_jvp
def _real_abs(x: jax.Array) -> jax.Array:
    """The absolute value with PyTensor's slope at zero, which is zero."""
    return jnp.abs(x)


_real_abs.defjvps(lambda tangent, _, x: tangent * jnp.sign(x))

_SAME_NAME = """Ceil Floor Trunc Reciprocal Log Log2 Log10 Log1p Exp Exp2 Expm1 Sqrt Cos ArcCos
Sin ArcSin Tan ArcTan ArcTan2 Cosh ArcCosh Sinh ArcSinh Tanh ArcTanh Real Imag Conj IsNan IsInf
Invert""".split()

register_functions({getattr(ps, name): FUNCTIONS[name.lower()] for name in _SAME_NAME})
register_functions({ps.Pow: power, ps.TrueDiv: _divide}, peek=[1])
register_functions(
    {
        ps.OR: _variadic(operator.or_),
        ps.XOR: _variadic(operator.xor),
        ps.AND: _variadic(operator.and_),
        ps.Add: _variadic(operator.add),
        ps.Mul: _variadic(operator.mul),
        ps.Maximum: _variadic(_extreme(jnp.maximum, operator.ge)),
        ps.Minimum: _variadic(_extreme(jnp.minimum, operator.le)),
        ps.Abs: lambda x: _real_abs(x) if x.dtype.kind == "f" else jnp.abs(x),
        ps.Sub: operator.sub,
        ps.IntDiv: FUNCTIONS["floor_divide"],
        ps.Mod: FUNCTIONS["remainder"],
        ps.Neg: operator.neg,
        ps.Sqr: lambda x: x * x,
        ps.Sign: lambda x: x if x.dtype == bool else jnp.sign(x),
        ps.RoundHalfToEven: FUNCTIONS["round"],
        ps.RoundHalfAwayFromZero: _round_half_away,
        ps.Identity: lambda x: x,
        ps.Clip: lambda x, low, high: jnp.where(x < low, low, jnp.where(x > high, high, x)),
        ps.Complex: lambda real, imag: jax.lax.complex(*jnp.broadcast_arrays(real.real, imag.real)),
        MulWithoutZeros: lambda x, y: jnp.where(x == 0, y, jnp.where(y == 0, x, x * y)),
    }
)


_COMPARISONS = {
    ps.LT: operator.lt,
    ps.GT: operator.gt,
    ps.LE: operator.le,
    ps.GE: operator.ge,
    ps.EQ: operator.eq,
    ps.NEQ: operator.ne,
}


def lower_comparison(op: ps.LogicalComparison, node: Apply) -> Lowering:
    compare = next(function for cls, function in _COMPARISONS.items() if isinstance(op, cls))
    dtype = working_dtype(node)
    # The common dtype of uint64 and a signed integer is a float, which would round them.
    rounds = dtype.kind == "f" and all(np.dtype(v.type.dtype).kind in "iu" for v in node.inputs)

    def comparison(x: jax.Array, y: jax.Array) -> jax.Array:
        result = compare(cast(x, dtype), cast(y, dtype))
        if rounds:
            exact = compare(cast(x, "uint64"), cast(y, "uint64"))
            return jnp.where((x < 0) | (y < 0), result, exact)
        return result

    return Lowering(comparison)


for comparison_class in _COMPARISONS:
    jax_funcify.register(comparison_class, lower_comparison)


@jax_funcify.register(ps.Cast)
def lower_cast(op: ps.Cast) -> Lowering:
    return Lowering(lambda x: cast(x, op.o_type.dtype))


@jax_funcify.register(ps.Second)
def lower_second(op: ps.Second) -> Lowering:
    return Lowering(lambda x, y: jnp.broadcast_to(y, jnp.broadcast_shapes(x.shape, y.shape)))


@jax_funcify.register(ps.Switch)
def lower_switch(op: ps.Switch, node: Apply) -> Lowering:
    dtype = node.outputs[0].type.dtype
    return Lowering(lambda c, x, y: jnp.where(cast(c, bool), cast(x, dtype), cast(y, dtype)))


@jax_funcify.register(ps.Composite)
def lower_composite(op: ps.Composite, link: Link) -> Lowering:
    inner = link(op.fgraph.inputs, op.fgraph.outputs)
    return Lowering(lambda *inputs: pack(inner.trace(inputs)))


@jax_funcify.register(ScalarLoop)
def lower_scalar_loop(op: ScalarLoop, link: Link) -> Lowering:
    inner = link(op.fgraph.inputs, op.fgraph.outputs)
    n_carries = len(op.fgraph.outputs) - op.is_while

    def scalar_loop(n_steps: Array, *inputs: jax.Array) -> Value:
        """Step all elements together; those that are done keep their values."""
        if not op.is_while:
            require(n_steps >= 0, ValueError, "ScalarLoop does not have a termination condition.")
        shape = jnp.broadcast_shapes(n_steps.shape, *(x.shape for x in inputs))

        def active(state: LoopState) -> jax.Array:
            i, _, done = state
            return (i < n_steps) & ~done

        def step(state: LoopState) -> LoopState:
            i, carry, done = state
            results = inner.trace([*carry, *inputs[n_carries:]])
            moves = active(state)
            carry = [jnp.where(moves, new, old) for new, old in zip(results, carry)]
            return i + 1, carry, done | (moves & cast(results[-1], bool)) if op.is_while else done

        carry = [
            jnp.broadcast_to(cast(x, v.type.dtype), shape)
            for x, v in zip(inputs[:n_carries], op.fgraph.outputs)
        ]
        start = jnp.zeros((), int), carry, jnp.zeros(shape, bool)
        limit = int(np.max(n_steps, initial=0)) if is_known(n_steps) else loops.MAX_STEPS
        _, carry, done = control.while_loop(lambda state: active(state).any(), step, start, limit)
        return pack([*carry, done] if op.is_while else carry)

    return Lowering(scalar_loop, peek=[0])
