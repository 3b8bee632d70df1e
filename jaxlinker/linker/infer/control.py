"""Rules for the Ops that hold inner graphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxlinker.dispatch.control import require_carried
from jaxlinker.graph import Node
from jaxlinker.linker.infer.abstract import MISTAKES, as_in_a_call, joined, narrowed
from jaxlinker.linker.infer.nodes import Types, graph_types, rule
from jaxlinker.linker.infer.shapes import new_shape, same
from jaxlinker.ops import control as ops
from jaxlinker.ops.gradients import Gradient
from jaxlinker.ops.inferred import Inferred


def _scalar(x: Inferred) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), x.dtype, weak_type=x.weak)


def _require_condition(x: Inferred | None) -> None:
    if x and any(n not in (1, None) for n in x.shape or ()):
        raise ValueError(f"a condition must have one element, got shape {x.shape}")


def _either(a: Inferred | None, b: Inferred | None) -> Inferred | None:
    """Return the type of a branch's result. A condition that is known skips the promotion."""
    if a is None or b is None:
        return None
    with as_in_a_call():
        dtype = jnp.result_type(_scalar(a), _scalar(b))
    is_doubtful = any(x.doubtful or x.weak or x.dtype != dtype for x in (a, b))
    return Inferred(dtype, joined(a.shape, b.shape), doubtful=is_doubtful)


@rule(ops.Cond, takes_unknown=True)
def infer_cond(node: Node, *inputs: Inferred | None, run_python: bool) -> Types:
    _require_condition(inputs[0])
    results = []
    for branch in node.op.if_true, node.op.if_false:
        try:
            results.append(graph_types(branch, inputs[1:], run_python))
        except MISTAKES:  # That fails only the calls that take it.
            if branch is node.op.if_false and not results:
                raise
    return list(map(_either, results[0], results[-1]))


def _carried(before: Inferred | None, after: Inferred | None) -> Inferred | None:
    if before is None or after is None:
        return None
    is_doubtful = before.doubtful or after.doubtful
    if not (before.weak or is_doubtful or before.dtype == after.dtype):
        # A result that is merely too wide still runs for a caller who has 64 bits off.
        with as_in_a_call():
            narrow = narrowed(before).dtype
            if jnp.result_type(narrow, _scalar(narrowed(after))) != narrow:
                require_carried(before.dtype, _scalar(after))
    typed = after if before.weak else before
    return Inferred(typed.dtype, joined(before.shape, after.shape), typed.weak, None, is_doubtful)


def _settled(step: Callable[[Types], Types], init: Sequence[Inferred | None]) -> Types:
    """Return the types that hold for the carries in every step, then the step's other results."""
    carries: Types = [x and replace(x, values=None) for x in init]
    seen = []
    while carries not in seen:
        seen.append(carries)
        results = step(carries)
        carries = list(map(_carried, carries, results))
    return [*carries, *results[len(carries) :]]


@rule(ops.Scan, takes_unknown=True)
def infer_scan(node: Node, *inputs: Inferred | None, run_python: bool) -> Types:
    op = node.op
    counts, inputs = inputs[: op.counted], inputs[op.counted :]
    split = op.n_carries + op.n_sequences
    sequences = inputs[op.n_carries : split]
    shapes = [new_shape([n]) for n in counts if n and n.shape is not None]
    shapes += [x.shape for x in sequences if x]
    problem = f"a scan needs one length for all sequences, got {shapes}"
    if () in shapes:
        raise ValueError(problem)
    length = same([shape[0] for shape in shapes if shape], problem)
    fixed = [*map(ops.row_of, sequences), *inputs[split:]]
    found = _settled(
        lambda carries: graph_types(op.body, [*carries, *fixed], run_python), inputs[: op.n_carries]
    )
    stacked = [
        y and replace(y, shape=None if y.shape is None else (length, *y.shape), values=None)
        for y in found[op.n_carries :]
    ]
    return [*found[: op.n_carries], *stacked]


@rule(ops.WhileLoop, takes_unknown=True)
def infer_while_loop(node: Node, *inputs: Inferred | None, run_python: bool) -> Types:
    op = node.op
    init, fixed = inputs[: op.n_outputs], inputs[op.n_outputs :]
    _require_condition(graph_types(op.condition, inputs, run_python)[0])
    try:
        return _settled(lambda carries: graph_types(op.body, [*carries, *fixed], run_python), init)
    except (IndexError, ValueError):  # That fails only the calls that enter the loop.
        return [x and replace(x, values=None) for x in init]


@rule(Gradient, takes_unknown=True)
def infer_gradient(node: Node, *inputs: Inferred | None, run_python: bool) -> Types:
    return [x and Inferred(x.dtype, x.shape, x.weak) for x in inputs[: node.op.n_primals]]
