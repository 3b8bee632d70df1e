"""Checking the shapes of a user's translation, and giving it its operator's backward pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from jaxlinker import ops
from jaxlinker.dispatch.elementwise import broadcasting
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import Array
from jaxlinker.ops import Op, Tensor
from jaxlinker.ops.gradients import RefuseGradient, with_backward
from jaxlinker.torch.capture.decompose import pullback
from jaxlinker.torch.capture.modes import is_differentiable
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import Subgraph, assert_that, in_subgraph
from jaxlinker.torch.translate.fx import Values, operator_of
from jaxlinker.torch.translate.registry import Numeric
from jaxlinker.torch.upstream import pytree

_ARITHMETIC = {"Add": ops.add, "Mul": ops.multiply, "FloorDiv": ops.floor_divide}


@dataclass(frozen=True)
class CheckShape(Op):
    """Returns its input, a result of the translation of `operator`, or raises for its shape."""

    pickled_as = "ResultOf"

    operator: str
    shape: tuple[int | None, ...]


@jax_funcify.register(CheckShape)
def lower_check_shape(op: CheckShape) -> Lowering:
    def require(x: Array) -> Array:
        found = np.shape(x)
        if len(found) != len(op.shape) or any(n not in (None, m) for n, m in zip(op.shape, found)):
            raise ValueError(
                f"the translation of {op.operator} gives the shape {found}, but the operator "
                f"declares {op.shape}"
            )
        return x

    return broadcasting(require)


def with_checked_shapes(node: Node, result: Any, values: Values) -> Any:
    """Return the result of a call's translation, which must have the shapes that export found."""
    name, lengths = str(operator_of(node)), _dynamic_lengths(node, values)

    def check(y: Any, example: object) -> Any:
        if isinstance(example, list | tuple):
            if not isinstance(y, list | tuple) or len(y) != len(example):
                raise TypeError(f"the translation of {name} must return {len(example)} values")
            return list(map(check, y, example))
        if not isinstance(example, torch.Tensor):
            return y
        if y is None or isinstance(y, list | tuple):
            raise TypeError(f"the translation of {name} must return a tensor, got {y!r}")
        y = CheckShape(name, types.type_of(example).shape)(y)
        for dim, n in enumerate(example.shape):
            declared = _evaluate(n.node.expr, lengths) if isinstance(n, torch.SymInt) else None
            if declared is not None:
                message = f"the translation of {name} gives axis {dim} another length than declared"
                assert_that(ops.equal(ops.shape_of(y)[dim], declared), message)
        return y

    if node.target is torch.ops.higher_order.with_effects:
        return [result[0], *check(result[1:], node.meta["val"][1:])]
    return check(result, node.meta.get("val"))


def _dynamic_lengths(node: Node, values: Values) -> dict[sympy.Expr, Numeric]:
    """Return the dynamic lengths of a call's arguments that do not depend on data."""
    found: list[tuple[object, Numeric]] = []
    for source in node.all_input_nodes:
        example, x = source.meta.get("val"), values[source]
        if isinstance(example, torch.Tensor) and isinstance(x, Tensor):
            found += zip(example.shape, types.sizes(x))
        else:
            found.append((example, x))
    dynamic = [(n, x) for n, x in found if isinstance(n, torch.SymInt)]
    return {n.node.expr: x for n, x in dynamic if not has_free_unbacked_symbols(n)}


def _evaluate(length: sympy.Expr, known: Mapping[sympy.Expr, Numeric]) -> Numeric | None:
    """Compute a length from the known ones. Return None if that takes more than +, * and //."""
    if length in known:
        return known[length]
    if length.is_Integer:
        return int(length)
    rule = _ARITHMETIC.get(type(length).__name__)
    parts = [_evaluate(part, known) for part in length.args]
    found = [part for part in parts if part is not None]
    return reduce(rule, found) if rule and len(found) == len(parts) else None


def with_registered_backward(
    node: Node, result: object, values: Values, run: Subgraph | None
) -> object:
    """Return the typed result of a call's translation, with the operator's own backward pass.

    ``run(graph, *inputs)`` translates that pass. If `run` is None, a derivative raises.
    """
    leaves, spec = pytree.tree_flatten(result)
    positions = [
        i for i, y in enumerate(pytree.tree_leaves(node.meta["val"])) if is_differentiable(y)
    ]
    primals = [values[x] for x in node.all_input_nodes if is_differentiable(x.meta.get("val"))]
    results = [leaves[i] for i in positions]
    if not (positions and primals):
        return result

    def replaced(outputs: list[Tensor]) -> object:
        new = dict(zip(positions, outputs))
        return spec.unflatten([new.get(i, y) for i, y in enumerate(leaves)])

    def refused(reason: str) -> object:
        refuse = RefuseGradient(
            f"JAX cannot differentiate {operator_of(node)} as autograd would, for its registered "
            f"backward pass cannot be traced ({reason}). Leave it without a translation, or use "
            'torch.compile(module, backend="jaxlinker").'
        )
        return replaced(with_backward(lambda *_: primals, results, list(map(refuse, primals))))

    if run is None:
        return refused("it calls the operator, and this is a third derivative")
    try:
        graph = pullback(node)
    except Exception as error:  # The forward pass still works, so only a derivative raises.
        return refused(str(error).partition("\n")[0])

    def backward(cotangents: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        read = [values[x] for x in node.all_input_nodes]
        return in_subgraph(0, run, graph, replaced(outputs), *cotangents, *read)

    return replaced(with_backward(backward, results, primals))
