"""Branches, loops and assertions.

A body is a Python function that is called on placeholders. Each outer variable that it reads
becomes a further input of the node, so an inner graph has no free variables.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxlinker.graph import Apply, Graph, toposort
from jaxlinker.ops.base import Constant, Op, Tensor, TensorLike, as_tensor, placeholder
from jaxlinker.ops.inferred import Inferred, inference, inferring, type_of

__all__ = ["check", "cond", "scan", "while_loop"]


@dataclass(frozen=True)
class Cond(Op):
    """Inputs: the predicate, then the inputs of both branches. Only one branch runs."""

    if_true: Graph
    if_false: Graph

    @property
    def n_outputs(self) -> int:
        return len(self.if_true.outputs)


@dataclass(frozen=True)
class Scan(Op):
    """Inputs: the length if `counted`, carries, sequences, then what every step reads.

    `body` takes the last three groups and returns the carries and the values to stack.
    """

    body: Graph
    n_carries: int
    n_sequences: int
    counted: bool = False
    reverse: bool = False

    @property
    def n_outputs(self) -> int:
        return len(self.body.outputs)


@dataclass(frozen=True)
class WhileLoop(Op):
    """Inputs: the carries, then what every step reads. Both graphs take them all."""

    condition: Graph
    body: Graph
    max_steps: int | None = None

    @property
    def n_outputs(self) -> int:
        return len(self.body.outputs)


@dataclass(frozen=True)
class Check(Op):
    """Returns its first input, and raises unless all of the second is true."""

    error: type[Exception]
    message: str


class TracedBody(NamedTuple):
    """A body's placeholders, the outer variables that it reads, and the pytree that it returns."""

    arguments: list[Tensor]
    outer: list[Tensor]
    result: object


def copy_node(node: Apply, copies: dict[Tensor, Tensor]) -> list[Tensor]:
    """Return the outputs of a node like `node` that reads the `copies` of its inputs."""
    made = [Tensor(v.type, v.name) for v in node.outputs]
    for old, new in zip(node.outputs, made):
        new.inferred, new.was_inferred = old.inferred, old.was_inferred
    return Apply(node.op, [copies.get(v, v) for v in node.inputs], made, node.source).outputs


def _type(x: object) -> Inferred | None:
    return None if inference.get() == "off" else type_of(as_tensor(x))


def row_of(sequence: Inferred | None) -> Inferred | None:
    """Return the type of what one step of a scan gets of a sequence."""
    return sequence and replace(sequence, shape=sequence.shape and sequence.shape[1:], values=None)


def _detach(arguments: list[Tensor], outer: list[Tensor], outputs: list[Tensor]) -> Graph:
    """Return a copy of a graph that has placeholders in the place of `outer`."""
    copies = {v: placeholder(_type(v), v.name) for v in outer}
    for node in toposort(outputs, [*arguments, *outer]):
        for old, new in zip(node.outputs, copy_node(node, copies)):
            copies.setdefault(old, new)
    return Graph([*arguments, *(copies[v] for v in outer)], [copies.get(v, v) for v in outputs])


def trace_body(
    body: Callable[..., object], *trees: object, types: Sequence[Inferred | None] | None = None
) -> TracedBody:
    """Call `body` on pytrees of placeholders like `trees`, or with other `types` if given."""
    flat, structure = jax.tree.flatten(trees)
    arguments = list(map(placeholder, map(_type, flat) if types is None else types))
    first_new = Tensor().serial
    result = jax.tree.map(as_tensor, body(*jax.tree.unflatten(structure, arguments)))
    # Every node that the body built stays inside it, so that a body that never runs never fails.
    outer = []
    stack, seen = jax.tree.leaves(result), set(arguments)
    while stack:
        variable = stack.pop()
        if variable not in seen and not isinstance(variable, Constant):
            seen.add(variable)
            if variable.serial < first_new or variable.owner is None:
                outer.append(variable)
            else:
                stack.extend(variable.owner.inputs)
    return TracedBody(arguments, outer, result)


def closed_graphs(*traces: TracedBody) -> tuple[list[Graph], list[Tensor]]:
    """Return a graph for each body, and the outer variables that all take as further inputs."""
    outer = list(dict.fromkeys(v for _, read, _ in traces for v in read))
    return [_detach(args, outer, jax.tree.leaves(result)) for args, _, result in traces], outer


def _require_same_structure(first: object, second: object, what: str) -> None:
    found: list[object] = [jax.tree.structure(tree) for tree in (first, second)]
    if found[0] != found[1]:
        raise TypeError(f"{what} must have the same structure, got {found[0]} and {found[1]}")


def _apply(op: Op, inputs: Sequence[TensorLike], like: object) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), op.make_node(*inputs).outputs)


def cond(
    predicate: TensorLike,
    if_true: Callable[..., object],
    if_false: Callable[..., object],
    *operands: object,
) -> Any:
    """Return `if_true(*operands)` or `if_false(*operands)`. Only that branch runs.

    A mistake in one branch raises only in the calls that take it.

    Args:
        predicate: A tensor of one element.
        if_true: A function that returns tensors, perhaps in tuples, lists or dicts.
        if_false: A function whose result has the same structure. In a direct call the shapes may
            differ.
        operands: The arguments of both.

    Examples:
        >>> x = jl.scalar("x")
        >>> print(jl.function([x], jl.cond(x > 0, jl.sqrt, jl.negative, x))(-4))
        4.0
    """
    with inferring("lenient"):
        first, second = trace_body(if_true, *operands), trace_body(if_false, *operands)
    _require_same_structure(first.result, second.result, "the results of both branches")
    graphs, outer = closed_graphs(first, second)
    return _apply(Cond(*graphs), [predicate, *jax.tree.leaves(operands), *outer], first.result)


def scan(
    step: Callable[..., object],
    init: object,
    xs: object = None,
    length: TensorLike | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Loop `carry, y = step(carry, x)` over `xs`. Return the last carry and the stacked `y`.

    Args:
        step: A function of tensors, which builds the body. Its carry has the dtype of `init`. It is
            called a second time if the carry's static shape turns out to change.
        init: The first carry.
        xs: Sequences, which are read along their first axis.
        length: The number of steps, which is needed if there are no `xs`.
        reverse: Whether to go from the last row to the first.

    Examples:
        >>> last, before = jl.scan(lambda total, x: (total + x, total), 0, jl.arange(1, 4))
        >>> print(*jl.function([], [last, before])())
        6 [0 1 3]
    """
    if length is None and not jax.tree.leaves(xs):
        raise TypeError("scan needs xs or length")
    xs = jax.tree.map(as_tensor, xs)  # An array is copied once, for its type and for the node.
    return _loop(partial(_scan, step, init, xs, length, reverse), init)


def _loop(build: Callable[[list[Inferred | None]], Any], init: object) -> Any:
    """Return ``build(types)`` for the carries' first types, or for wider ones if shapes change."""
    first = [x and replace(x, values=None) for x in map(_type, jax.tree.leaves(init))]
    result = build(first)
    settled = map(_type, jax.tree.leaves(result))
    wider = [replace(a, shape=b.shape) if a and b else a for a, b in zip(first, settled)]
    return result if wider == first else build(wider)


def _scan(
    step: Callable[..., object],
    init: object,
    xs: object,
    length: TensorLike | None,
    reverse: bool,
    types: list[Inferred | None],
) -> tuple[Any, Any]:
    carries, sequences = jax.tree.leaves(init), jax.tree.leaves(xs)
    traced = trace_body(step, init, xs, types=[*types, *(row_of(_type(x)) for x in sequences)])
    result = traced.result
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("the step of a scan must return a pair: (carry, output)")
    _require_same_structure(init, result[0], "the initial carry and the one that a step returns")
    (body,), outer = closed_graphs(traced)
    op = Scan(body, len(carries), len(sequences), length is not None, reverse)
    counts = [] if length is None else [length]
    return _apply(op, [*counts, *carries, *sequences, *outer], tuple(result))


def while_loop(
    condition: Callable[..., object],
    body: Callable[..., object],
    init: object,
    max_steps: int | None = None,
) -> Any:
    """Repeat `carry = body(carry)` while `condition(carry)`, and return the last carry.

    Args:
        condition: A function that returns a tensor of one element.
        body: A function that returns the next carry. A mistake of shape in it raises only in the
            calls that enter the loop.
        init: The first carry.
        max_steps: The loop ends after this many steps. `jax.grad` needs it. `jl.grad` does not, but
            is faster with it and needs less memory.

    Examples:
        >>> print(jl.function([], jl.while_loop(lambda n: n < 100, lambda n: n * 3, 1))())
        243
    """
    return _loop(partial(_while_loop, condition, body, init, max_steps), init)


def _while_loop(
    condition: Callable[..., object],
    body: Callable[..., object],
    init: object,
    max_steps: int | None,
    types: list[Inferred | None],
) -> Any:
    test = trace_body(condition, init, types=types)
    with inferring("lenient"):
        step = trace_body(body, init, types=types)
    _require_same_structure(
        init, step.result, "the initial carry and the one that the body returns"
    )
    (first, second), outer = closed_graphs(test, step)
    return _apply(WhileLoop(first, second, max_steps), [*jax.tree.leaves(init), *outer], init)


def check(
    x: TensorLike, condition: TensorLike, message: str, error: type[Exception] = AssertionError
) -> Tensor:
    """Return `x`. A call that computes it raises unless all of `condition` is true.

    Args:
        x: The value to pass on.
        condition: What must hold.
        message: The error's text.
        error: Its class.

    Examples:
        >>> x = jl.scalar("x")
        >>> jl.function([x], jl.check(x, x > 0, "not positive", ValueError))(0)
        Traceback (most recent call last):
        ValueError: not positive
        ...
    """
    return Check(error, message)(x, condition)
