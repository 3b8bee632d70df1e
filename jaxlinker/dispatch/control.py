"""Lowerings of branches, loops and assertions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.lowering import control, loops
from jaxlinker.lowering.control import truth, with_inner_graphs
from jaxlinker.lowering.registry import EVERY_INPUT, Link, Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import current_scope, has_values, is_concrete, require
from jaxlinker.lowering.values import Array, Value, as_new_shape, cast, is_known, to_device
from jaxlinker.ops.control import Check, Cond, Scan, WhileLoop


@jax_funcify.register(Cond)
def lower_cond(op: Cond, link: Link) -> Lowering:
    if_true, if_false = (link(g.inputs, g.outputs) for g in (op.if_true, op.if_false))

    def cond(predicate: Array, *inputs: Value) -> Value:
        if is_known(predicate) and not is_concrete():
            # Keep the branch's known outputs known, since they may decide a shape.
            taken = if_true if truth(predicate) else if_false
            return pack(taken.trace(inputs, keep_known=True))
        branches = (lambda: if_true(*inputs)), (lambda: if_false(*inputs))
        return pack(control.cond(truth(predicate), *branches))

    return control.Branch(**vars(with_inner_graphs(cond, if_true, if_false, offset=1)))


def require_carried(dtype: np.dtype, new: jax.Array | jax.ShapeDtypeStruct) -> None:
    """Refuse a step's result that a carry of this dtype cannot hold."""
    if jnp.result_type(dtype, new) != dtype:
        raise TypeError(f"a carry starts as {dtype}, but a step returns {new.dtype}")


def _carry(before: Sequence[Value], after: Sequence[Value]) -> list[Value]:
    """Return the carries after a step, each cast to its dtype before it unless that was weak."""
    result = []
    for old, new in zip(to_device(list(before)), to_device(list(after))):
        if not old.weak_type:
            require_carried(old.dtype, new)
        result.append(new if old.weak_type else cast(new, old.dtype))
    return loops.same_shapes(list(before), result)


@jax_funcify.register(Scan)
def lower_scan(op: Scan, link: Link) -> Lowering:
    body = link(op.body.inputs, op.body.outputs)
    split = op.n_carries + op.n_sequences

    def scan(*inputs: Value) -> Value:
        counts, inputs = inputs[: op.counted], inputs[op.counted :]
        init, sequences = inputs[: op.n_carries], inputs[op.n_carries : split]
        fixed = inputs[split:]
        lengths = {as_new_shape(counts)} if counts else set()
        lengths |= {np.shape(sequence)[:1] for sequence in sequences}
        if len(lengths) != 1 or () in lengths:
            raise ValueError(f"a scan needs one length for all sequences, got {sorted(lengths)}")

        def step(carry: Sequence[Value], xs: Sequence[Array]) -> tuple[list[Value], list[Value]]:
            results = body(*carry, *xs, *fixed)
            return _carry(carry, results[: op.n_carries]), results[op.n_carries :]

        carry, stacked = loops.scan(step, list(init), sequences, lengths.pop()[0], op.reverse)
        return pack([*carry, *stacked])

    return with_inner_graphs(scan, body, offset=op.counted, static=[0] if op.counted else [])


@jax_funcify.register(WhileLoop)
def lower_while_loop(op: WhileLoop, link: Link) -> Lowering:
    condition, body = (link(g.inputs, g.outputs) for g in (op.condition, op.body))

    def while_loop(*inputs: Value) -> Value:
        carry, fixed = to_device(list(inputs[: op.n_outputs])), inputs[op.n_outputs :]

        def continues(carry: Sequence[Value]) -> Array:
            return truth(condition(*carry, *fixed)[0])

        def step(carry: Sequence[Value]) -> list[Value]:
            return _carry(carry, body(*carry, *fixed))

        if has_values():
            steps = 0
            while steps != op.max_steps and continues(carry):
                carry, steps = step(carry), steps + 1
            return pack(carry)
        try:
            if op.max_steps is None and not current_scope().transformed:
                return pack(control.while_loop(continues, step, carry))
            # The bounded loop puts its step in a ``lax.cond``, whose branches need equal dtypes. So
            # a weakly typed carry takes its dtype from the first step.
            layouts = control.eval_shape(step, carry)
            carry = [cast(value, layout.dtype) for value, layout in zip(carry, layouts)]
            limit = loops.MAX_STEPS if op.max_steps is None else op.max_steps
            carry = control.while_loop(continues, step, carry, limit)
            if op.max_steps is None:
                require(
                    ~continues(carry), OverflowError, f"a gradient follows at most {limit} steps"
                )
            return pack(carry)
        except (IndexError, ValueError) as error:
            # A body that cannot be traced fails only the calls that enter the loop.
            if current_scope().table is None or not current_scope().checking:
                raise
            control.defer(error, ~to_device(continues(carry)))
            return pack(carry)

    return with_inner_graphs(while_loop, condition, body)


@jax_funcify.register(Check)
def lower_check(op: Check) -> Lowering:
    def check(x: jax.Array, condition: Array) -> jax.Array:
        require(cast(condition, bool), op.error, op.message)
        return x

    return Lowering(check, peek=EVERY_INPUT)
