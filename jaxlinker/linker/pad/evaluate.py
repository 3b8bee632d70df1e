"""Running a jaxpr of symbolic shapes on padded arrays."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxlinker.linker import upstream
from jaxlinker.linker.pad import arithmetic, control, moves  # noqa: F401  They register the rules.
from jaxlinker.linker.pad.buckets import Shape, ShapeSpec
from jaxlinker.linker.pad.context import RULES, Dims, Padder, RuleContext, fitted, shape_of, varies
from jaxlinker.linker.pad.exported import ExportedCall
from jaxlinker.linker.upstream import Dim

# The cost of one multiplication in a matrix product, relative to one elementwise operation.
_PRODUCT_TERM = 1 / 16


def _work(equation: JaxprEqn) -> Iterator[tuple[Dims, float]]:
    """Yield the shapes that an equation loops over, each with the cost of one element."""
    name, results = equation.primitive.name, list(map(shape_of, equation.outvars))
    yield from ((shape, 1) for shape in results)
    if name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        yield (*results[0], *(shape_of(equation.invars[0])[i] for i in summed)), _PRODUCT_TERM
    elif name in ("cholesky", "lu", "triangular_solve"):
        yield (*results[0], shape_of(equation.invars[0])[-1]), _PRODUCT_TERM / 2


class SymbolicJaxpr:
    """A jaxpr with symbolic shapes, and what varies in it and in the jaxprs inside it.

    `lengths` holds the symbolic lengths, and `elements` counts the computed elements by the
    lengths that they are a multiple of.
    """

    def __init__(self, closed: ClosedJaxpr) -> None:
        self.closed = closed
        self.lengths: dict[Dim, None] = {}
        self.elements: defaultdict[tuple[Dim, ...], float] = defaultdict(float)
        self._varying: set[int] = set()
        self._expansions: dict[int, ClosedJaxpr] = {}
        self._exported: dict[int, ExportedCall] = {}
        self._visit(closed)

    def spec(self) -> ShapeSpec:
        """Return the lengths, the shapes and the work, with no guards."""
        place = {length: i for i, length in enumerate(self.lengths)}
        return ShapeSpec(
            tuple(map(str, self.lengths)),
            (),
            (),
            tuple(map(_as_text, self.closed.jaxpr.invars)),
            tuple(map(_as_text, self.closed.jaxpr.outvars)),
            tuple((n, tuple(place[a] for a in axes)) for axes, n in self.elements.items()),
        )

    def _note(self, variables: Iterable[Var | Literal]) -> bool:
        found = [n for variable in variables for n in shape_of(variable) if varies(n)]
        self.lengths.update(dict.fromkeys(found))
        return bool(found)

    def _visit(self, closed: Jaxpr | ClosedJaxpr) -> bool:
        """Record a jaxpr's lengths and work, and return whether anything in it varies."""
        jaxpr = getattr(closed, "jaxpr", closed)
        found = self._note([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            if self._visit_equation(equation):
                self._varying.add(id(equation))
                found = True
        return found

    def _visit_equation(self, equation: JaxprEqn) -> bool:
        parameters = list(equation.params.values())
        parts = jax.tree.leaves(parameters, is_leaf=lambda x: not isinstance(x, tuple | list))
        if id(equation) not in self._expansions and (inner := upstream.expansion(equation)):
            self._expansions[id(equation)] = inner
        if id(equation) in self._expansions:
            parts = [self._expansions[id(equation)]]
        nested = [self._visit(part) for part in parts if isinstance(part, Jaxpr | ClosedJaxpr)]
        work = () if nested else _work(equation)
        if (call := ExportedCall.of(equation)) is not None:
            self._exported[id(equation)], work = call, call.work()
            self.lengths.update(dict.fromkeys(filter(varies, call.lengths)))
        for shape, weight in work:
            if lengths := tuple(filter(varies, shape)):
                self.elements[lengths] += weight * math.prod(n for n in shape if not varies(n))
        found = self._note([*equation.invars, *equation.outvars])
        return found or any(nested) or any(map(varies, parts))

    def evaluate(
        self, padder: Padder, outer: str, closed: Jaxpr | ClosedJaxpr, *operands: Array
    ) -> list[Array]:
        """Return the padded results of the jaxpr, or of one inside it."""
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.constvars, getattr(closed, "consts", []), strict=True))
        for variable, operand in zip(jaxpr.invars, operands, strict=True):
            values[variable] = in_padded_shape(padder, operand, shape_of(variable))

        def read(atom: Any) -> Array:
            value = atom.val if isinstance(atom, Literal) else values[atom]
            return value if isinstance(value, Array) else jnp.asarray(value, atom.aval.dtype)

        for equation in jaxpr.eqns:
            place = "/".join(filter(None, [outer, str(equation.source_info.name_stack)]))
            ctx = RuleContext(equation, padder, partial(self.evaluate, padder, place), place)
            with equation.ctx.manager:
                results = self._apply(ctx, list(map(read, equation.invars)))
            for variable, result in zip(equation.outvars, results, strict=True):
                values[variable] = in_padded_shape(padder, result, shape_of(variable))
        return list(map(read, jaxpr.outvars))

    def _apply(self, ctx: RuleContext, operands: list[Array]) -> Sequence[Array]:
        equation, name = ctx.equation, ctx.name
        if id(equation) in self._expansions:
            return ctx.run(self._expansions[id(equation)], *operands)
        if id(equation) in self._exported:
            return self._exported[id(equation)].padded(ctx, operands)
        # A call with a custom derivative cannot be bound from its parameters alone.
        if id(equation) not in self._varying and (name == "jit" or name not in control.CALLS):
            result = ctx.bind(*operands)
        elif name in RULES:
            result = RULES[name](ctx, *operands)
        else:
            raise ctx.refusal("has no rule for padding")
        return result if equation.primitive.multiple_results else [result]


def _as_text(variable: Var | Literal) -> Shape:
    return tuple(str(n) if varies(n) else int(n) for n in shape_of(variable))


def in_padded_shape(padder: Padder, x: Array, shape: Dims) -> Array:
    """Return a value in the padded shape that its readers expect."""
    return fitted(x, padder.padded_shape(shape)) if shape else x
