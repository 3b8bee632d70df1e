"""Higher-order operators: branches and loops. An inner graph arrives as a function."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.node import Target

from jaxlinker import ops
from jaxlinker.ops import Tensor
from jaxlinker.ops.base import as_tensor
from jaxlinker.torch import upstream
from jaxlinker.torch.translate.effects import Subgraph, in_subgraph
from jaxlinker.torch.translate.registry import Numeric, translate, translates
from jaxlinker.torch.translate.types import cast, dtype, is_number
from jaxlinker.torch.upstream import associative_scan_op, map_impl, scan_op

higher_order = torch.ops.higher_order
Tensors = list[Tensor]
# A loop carries the number of the step, which selects its random keys, and the user's values.
State = tuple[Tensor, Tensors]
_FIRST_STEP = np.int32(0)


def _carried(values: Sequence[Numeric]) -> Tensors:
    """Give numbers a fixed dtype, which a loop's carry must keep from step to step."""
    return [cast(x, dtype(x)) if is_number(x) else as_tensor(x) for x in values]


@translates(higher_order.cond)
def cond(predicate: Numeric, if_true: Subgraph, if_false: Subgraph, operands: Tensors) -> Tensors:
    return ops.cond(
        predicate,
        lambda: in_subgraph(0, if_true, *operands),
        lambda: in_subgraph(0, if_false, *operands),
    )


@translates(higher_order.while_loop)
def while_loop(condition: Subgraph, body: Subgraph, carries: Tensors, fixed: Tensors) -> Tensors:
    def test(state: State) -> Tensor:
        return in_subgraph(state[0], condition, *state[1], *fixed)[0]

    def advance(state: State) -> State:
        return state[0] + 1, _carried(in_subgraph(state[0], body, *state[1], *fixed))

    return ops.while_loop(test, advance, (_FIRST_STEP, _carried(carries)))[1]


@translates(scan_op)
def scan(body: Subgraph, carries: Tensors, sequences: Tensors, fixed: Tensors) -> Tensors:
    def advance(state: State, xs: Tensors) -> tuple[State, Tensors]:
        results = in_subgraph(state[0], body, *state[1], *xs, *fixed)
        return (state[0] + 1, results[: len(carries)]), results[len(carries) :]

    (_, last), stacked = ops.scan(advance, (_FIRST_STEP, carries), sequences)
    return [*last, *stacked]


@translates(map_impl)
def map_over(body: Subgraph, sequences: Tensors, fixed: Tensors) -> Tensors:
    return scan(body, [], sequences, fixed)


@translates(associative_scan_op)
def associative_scan(combine: Subgraph, sequences: Tensors, fixed: Tensors) -> Tensors:
    def body(*inputs: Tensor) -> Tensors:
        return combine(*inputs) * 2  # Once as the carry, and once as the step's output.

    rest = scan(body, [x[0] for x in sequences], [x[1:] for x in sequences], fixed)
    return [ops.concatenate([x[:1], y]) for x, y in zip(sequences, rest[len(sequences) :])]


@translates(higher_order.invoke_subgraph)
def invoke_subgraph(body: Subgraph, name: str, *operands: Numeric) -> Tensors:
    return body(*operands)


@translates(higher_order.hints_wrapper)
def hints_wrapper(body: Subgraph, args: Tensors, kwargs: object, hints: object) -> Tensors:
    return body(*args)


@translates(higher_order.with_effects)
def with_effects(token: None, operator: Target, *args: object, **kwargs: object) -> object:
    """A call that export keeps for its side effect, such as a check. Tokens only fix the order."""
    results = translate(operator, args, kwargs)
    if results is NotImplemented:
        return results
    return [token, *results] if len(upstream.schema(operator).returns) > 1 else [token, results]


@translates(higher_order.auto_functionalized, higher_order.auto_functionalized_v2)
def mutating_custom_op(operator: Target, **given: Any) -> object:
    """A custom operator that mutates. Its translation returns its results, then the new values."""
    schema = upstream.schema(operator)
    bases = given.pop("_all_bases", None)
    changed = [p.name for p in schema.arguments if p.alias_info and p.alias_info.is_write]
    if bases is not None:
        positions = [given.pop(f"_{name}_base_index", None) for name in changed]
        if positions != list(range(len(bases))) or any(name[0] == "_" for name in given):
            return NotImplemented  # It writes to views.
        given.update(zip(changed, bases))
    results = translate(operator, [], given)
    if results is NotImplemented:
        return results
    results = list(results) if isinstance(results, list | tuple) else [results]
    return results if schema.returns else [None, *results]
