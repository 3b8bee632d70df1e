"""Rules for the Ops that combine, read or make shapes."""

import math
import string
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jaxlinker.graph import Node
from jaxlinker.linker.infer.abstract import by_lowering, narrowed
from jaxlinker.linker.infer.nodes import rule, shape
from jaxlinker.ops import creation, elementwise, linalg, reduction
from jaxlinker.ops import shape as ops
from jaxlinker.ops.inferred import Inferred, Shape

_INT64 = np.dtype("int64")
_ON_LENGTHS = {"add", "subtract", "multiply", "floor_divide", "negative", "maximum", "minimum"}


def broadcast(*shapes: Shape) -> Shape:
    """``numpy.broadcast_shapes``. An unknown length is taken to fit."""
    result = []
    for lengths in zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(fixed := set(lengths) - {1, None}) > 1:
            shown = " ".join(map(str, shapes))
            raise ValueError(f"operands could not be broadcast together with shapes {shown}")
        result.append(fixed.pop() if fixed else None if None in lengths else 1)
    return tuple(reversed(result))


def same(lengths: Sequence[int | None], problem: str) -> int | None:
    """Return the one length that all must have."""
    if len(fixed := set(lengths) - {None}) > 1:
        raise ValueError(problem)
    return fixed.pop() if fixed else None


def require_fit(given: Shape, target: Shape) -> None:
    """Raise unless an array of the shape `given` can be broadcast to `target`."""
    pairs = zip(reversed(given), reversed(target))
    if len(given) > len(target) or any(m is not None and n not in (1, None, m) for n, m in pairs):
        raise ValueError(f"values of shape {given} do not broadcast to the shape {target}")


def lengths_of(parts: Sequence[Inferred]) -> Shape | None:
    """Return the shape that integer scalars and vectors spell, or None if its rank is not known."""
    lengths: list[Any] = []
    for part in parts:
        if len(shape(part)) > 1 or (
            part.dtype.kind not in "iu" and {0, None}.isdisjoint(shape(part))
        ):
            raise TypeError(f"a length must be an integer, got {part}")
        if (count := (*shape(part), 1)[0]) is None:
            return None
        lengths.extend(part.values or [None] * count)
    return tuple(lengths)


def new_shape(parts: Sequence[Inferred]) -> Shape | None:
    """Like `lengths_of`, for an array to be made."""
    lengths = lengths_of(parts)
    if any(n is not None and n < 0 for n in lengths or ()):
        raise ValueError(f"negative dimensions are not allowed, got shape {lengths}")
    return lengths


def _computed(node: Node, inputs: Sequence[Inferred], rank: int, result: Shape) -> Inferred | None:
    """Return a result of this shape, in the dtype that the lowering gives for single elements."""
    found = by_lowering(node, [Inferred(x.dtype, (1,) * rank, x.weak) for x in inputs])
    return found and replace(found[0], shape=result) or None


def _joined_values(inputs: Sequence[Inferred]) -> tuple[Any, ...] | None:
    """Return the elements of integer arrays, one array after another."""
    if any(x.dtype != _INT64 or (x.values is None and shape(x)) for x in inputs):
        return None
    return tuple(v for x in inputs for v in ([None] if x.values is None else x.values))


@rule(elementwise.Elementwise)
def infer_elementwise(node: Node, *inputs: Inferred) -> Inferred | None:
    result = _computed(node, inputs, 0, broadcast(*map(shape, inputs)))
    values = _joined_values(inputs) if node.op.name in _ON_LENGTHS else None
    if result is None or result.shape != () or values is None or None in values:
        return result
    with np.errstate(all="ignore"):
        value = getattr(np, node.op.name)(*values).item()
    return (
        result
        if node.op.name == "floor_divide" and not values[1]
        else replace(result, values=(value,))
    )


@rule(elementwise.Cast, takes_unknown=True)
def infer_cast(node: Node, x: Inferred | None, run_python: bool) -> Inferred:
    return Inferred(jnp.dtype(node.op.dtype), x.shape if x else None)


@rule(elementwise.Conform)
def infer_conform(node: Node, x: Inferred) -> list[Inferred] | None:
    # An update that is merely too wide still runs for a caller who has 64 bits off.
    return by_lowering(node, [narrowed(replace(x, values=None))])


@rule(reduction.Reduce)
def infer_reduce(node: Node, x: Inferred) -> list[Inferred] | None:
    found = by_lowering(node, [replace(x, values=None)])
    values = _joined_values([x])
    if found and node.op == reduction.Reduce("prod") and values is not None and None not in values:
        return [replace(found[0], values=(math.prod(values),))]  # This is ``x.size``.
    return found


@rule(linalg.MatMul)
def infer_matmul(node: Node, a: Inferred, b: Inferred) -> Inferred | None:
    left, right = shape(a), shape(b)
    problem = f"matmul: shapes {left} and {right} are not aligned"
    if not (left and right):
        raise ValueError(problem)
    same([left[-1], right[max(len(right) - 2, 0)]], problem)
    columns = right[-1:] if len(right) > 1 else ()
    return _computed(node, [a, b], 2, (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns))


@rule(linalg.Einsum)
def infer_einsum(node: Node, *inputs: Inferred) -> Inferred | None:
    # The lowering judges the subscripts and the ranks.
    found = by_lowering(node, [Inferred(x.dtype, (1,) * len(shape(x)), x.weak) for x in inputs])
    if not found:
        return None
    terms, arrow, result = node.op.subscripts.replace(" ", "").partition("->")
    lengths: dict[str, list[Shape]] = {"...": [()]}
    for term, x in zip(terms.split(","), inputs):
        before, _, after = term.partition("...")
        end = len(shape(x)) - len(after)
        lengths["..."].append(shape(x)[len(before) : end])
        for label, n in zip(before + after, shape(x)[: len(before)] + shape(x)[end:]):
            lengths.setdefault(label, []).append((n,))
    axes = {}
    for label, shapes in lengths.items():
        try:
            axes[label] = broadcast(*shapes)
        except ValueError:
            raise ValueError(f"einsum: the axes {label!r} have the shapes {shapes}") from None
    if not arrow:
        once = [label for label in sorted(string.ascii_letters) if terms.count(label) == 1]
        result = "..." + "".join(once)
    labels = ["..." if label == "." else label for label in result.replace("...", ".")]
    return replace(found[0], shape=tuple(n for label in labels for n in axes[label]))


@rule(ops.Shape, takes_unknown=True)
def infer_shape(node: Node, x: Inferred | None, run_python: bool) -> Inferred:
    if x is None or x.shape is None:
        return Inferred(_INT64, (None,))
    return Inferred(_INT64, (len(x.shape),), values=x.shape)


@rule(ops.Reshape)
def infer_reshape(node: Node, x: Inferred, *parts: Inferred) -> Inferred:
    if (asked := lengths_of(parts)) is None:
        return Inferred(x.dtype, None, x.weak)
    free = [n for n in asked if n is not None and n < 0]
    have = math.prod(n for n in shape(x) if n is not None)
    want = math.prod(n for n in asked if n is not None and n >= 0)
    is_fixed, is_open = None not in shape(x), bool(free) or None in asked
    if is_fixed:
        fits = have % want == 0 if is_open and want else have == want and not free
    else:
        fits = not (free and want == 0) if is_open else want % have == 0 if have else want == 0
    if len(free) > 1 or not fits:
        raise ValueError(f"cannot reshape an array of shape {x.shape} into shape {asked}")
    rest = have // want if free and is_fixed and None not in asked else None
    return Inferred(x.dtype, tuple(rest if n in free else n for n in asked), x.weak)


@rule(ops.BroadcastTo)
def infer_broadcast_to(node: Node, x: Inferred, *parts: Inferred) -> Inferred:
    if (target := new_shape(parts)) is not None:
        require_fit(shape(x), target)
    return Inferred(x.dtype, target, x.weak)


def _common_shape(inputs: Sequence[Inferred], skipped: int | None) -> list[int | None]:
    """Return the shape that all inputs have, apart from the axis `skipped`."""
    shapes = list(map(shape, inputs))
    problem = f"cannot join arrays of shapes {' '.join(map(str, shapes))}"
    same(list(map(len, shapes)), problem)
    return [None if i == skipped else same(ns, problem) for i, ns in enumerate(zip(*shapes))]


def _rank(inputs: Sequence[Inferred]) -> int:
    if not inputs:
        raise ValueError("need at least one array to join")
    return len(shape(inputs[0]))


@rule(ops.Concatenate)
def infer_concatenate(node: Node, *inputs: Inferred) -> Inferred | None:
    if node.op.axis is None:
        return next(iter(by_lowering(node, inputs) or ()), None)
    axis = normalize_axis_index(node.op.axis, rank := _rank(inputs))
    lengths = _common_shape(inputs, axis)
    parts: list[Any] = [shape(x)[axis] for x in inputs]
    lengths[axis] = None if None in parts else sum(parts)
    result = _computed(node, inputs, rank, tuple(lengths))
    return result and replace(result, values=_joined_values(inputs) if axis == 0 else None)


@rule(ops.Stack)
def infer_stack(node: Node, *inputs: Inferred) -> Inferred | None:
    axis = normalize_axis_index(node.op.axis, (rank := _rank(inputs)) + 1)
    lengths = _common_shape(inputs, None)
    result = _computed(node, inputs, rank, (*lengths[:axis], len(inputs), *lengths[axis:]))
    return result and replace(result, values=_joined_values(inputs) if axis == 0 else None)


@rule(creation.Eye)
def infer_eye(node: Node, n: Inferred, m: Inferred, k: Inferred) -> Inferred:
    if shape(k) or k.dtype.kind not in "iu":
        raise TypeError("the diagonal must be an integer scalar")
    return Inferred(jnp.dtype(node.op.dtype or "float64"), new_shape([n, m]) or (None, None))


@rule(creation.Arange)
def infer_arange(node: Node, *bounds: Inferred) -> Inferred:
    is_whole = all(x.dtype.kind in "biu" for x in bounds)
    dtype = jnp.dtype(node.op.dtype or ("int64" if is_whole else "float64"))
    if any(n not in (1, None) for x in bounds for n in shape(x)):
        raise ValueError("the bounds and the step of arange must be scalars")
    values: list[Any] = [x.values and x.values[0] for x in bounds]
    if None in values or not values[2] or not all(map(math.isfinite, values)):
        return Inferred(dtype, (None,))
    start, stop, step = values
    count = len(range(*values)) if is_whole else max(math.ceil((stop - start) / step), 0)
    return Inferred(dtype, (count,))


@rule(creation.Full)
def infer_full(node: Node, value: Inferred, *parts: Inferred) -> Inferred:
    target = infer_broadcast_to(node, value, *parts).shape
    return Inferred(jnp.dtype(node.op.dtype or value.dtype), target)
