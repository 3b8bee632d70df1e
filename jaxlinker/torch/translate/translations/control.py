"""Higher-order operators: branches and loops. An inner graph arrives as a function."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from jaxlinker import ops
from jaxlinker.torch import upstream
from jaxlinker.torch.translate.effects import within
from jaxlinker.torch.translate.registry import translate, translates
from jaxlinker.torch.translate.types import cast, dtype, is_number
from jaxlinker.torch.upstream import associative_scan_op, map_impl, scan_op

higher_order = torch.ops.higher_order
Body = Callable[..., list[Any]]
_FIRST_STEP = np.int32(0)


def _carried(values: list[Any]) -> list[Any]:
    return [cast(x, dtype(x)) if is_number(x) else x for x in values]


@translates(higher_order.cond)
def cond(predicate: Any, if_true: Body, if_false: Body, operands: list[Any]) -> list[Any]:
    return ops.cond(
        predicate, lambda: within(0, if_true, *operands), lambda: within(0, if_false, *operands)
    )


@translates(higher_order.while_loop)
def while_loop(condition: Body, body: Body, carries: list[Any], fixed: list[Any]) -> list[Any]:
    def goes_on(state: Any) -> Any:
        return within(state[0], condition, *state[1], *fixed)[0]

    def advance(state: Any) -> Any:
        return state[0] + 1, _carried(within(state[0], body, *state[1], *fixed))

    return ops.while_loop(goes_on, advance, (_FIRST_STEP, _carried(carries)))[1]


@translates(scan_op)
def scan(body: Body, carries: list[Any], sequences: list[Any], fixed: list[Any]) -> list[Any]:
    def advance(state: Any, xs: list[Any]) -> Any:
        results = within(state[0], body, *state[1], *xs, *fixed)
        return (state[0] + 1, results[: len(carries)]), results[len(carries) :]

    (_, last), stacked = ops.scan(advance, (_FIRST_STEP, carries), sequences)
    return [*last, *stacked]


@translates(map_impl)
def map_over(body: Body, sequences: list[Any], fixed: list[Any]) -> list[Any]:
    return scan(body, [], sequences, fixed)


@translates(associative_scan_op)
def associative_scan(combine: Body, sequences: list[Any], fixed: list[Any]) -> list[Any]:
    def body(*inputs: Any) -> list[Any]:
        return combine(*inputs) * 2

    rest = scan(body, [x[0] for x in sequences], [x[1:] for x in sequences], fixed)
    return [ops.concatenate([x[:1], y]) for x, y in zip(sequences, rest[len(sequences) :])]


@translates(higher_order.invoke_subgraph)
def invoke_subgraph(body: Body, name: str, *operands: Any) -> list[Any]:
    return body(*operands)


@translates(higher_order.hints_wrapper)
def hints_wrapper(body: Body, args: list[Any], kwargs: Any, hints: Any) -> list[Any]:
    return body(*args)


@translates(higher_order.with_effects)
def with_effects(token: None, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """A call that export keeps for its effect, such as a check. The token only orders those."""
    results = translate(operator, args, kwargs)
    if results is NotImplemented:
        return results
    return [token, *results] if len(upstream.schema(operator).returns) > 1 else [token, results]


@translates(higher_order.auto_functionalized, higher_order.auto_functionalized_v2)
def mutating_custom_op(operator: Any, **given: Any) -> Any:
    """A custom Op that mutates: its translation returns its results, then the new values."""
    parameters, bases = upstream.schema(operator).arguments, given.pop("_all_bases", None)
    changed = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    if bases is not None:
        positions = [given.pop(f"_{name}_base_index", None) for name in changed]
        if positions != list(range(len(bases))) or any(name[0] == "_" for name in given):
            return NotImplemented  # It writes to views.
        given.update(zip(changed, bases))
    results = translate(operator, [], given)
    if results is NotImplemented:
        return results
    results = list(results) if isinstance(results, list | tuple) else [results]
    return results if upstream.schema(operator).returns else [None, *results]
