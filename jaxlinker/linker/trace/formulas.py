"""Shape arithmetic on symbolic sizes.

Such a size is traced, so what a graph computes from ``x.shape`` is not known at compile time. Its
formula is, though: each small integer step is traced once more, and its JAX primitives are applied
to object arrays of JAX's symbolic dimensions. None stands for an element with no formula.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

import jax
import numpy as np
from jax.errors import InconclusiveDimensionOperation
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxlinker.linker.plan.program import Step
from jaxlinker.linker.trace.observe import Observer
from jaxlinker.linker.upstream import Dim
from jaxlinker.lowering.masked import Masked
from jaxlinker.lowering.scope import Scope, entering
from jaxlinker.lowering.values import Value, is_traced

_MAX_SIZE = 64


class _NoFormula(Exception):
    pass


@dataclass(frozen=True)
class _Undecided:
    """A comparison that depends on the sizes: ``gap < 0``, or ``gap == 0``."""

    gap: Dim
    is_equality: bool = False


Condition: TypeAlias = bool | _Undecided | None
Element: TypeAlias = Dim | Condition


def _less(a: Dim, b: Dim) -> Condition:
    try:
        return a < b
    except InconclusiveDimensionOperation:
        return _Undecided(a - b)


def _equal(a: Dim, b: Dim) -> Condition:
    """``a == b`` for all sizes. JAX's own says False where it cannot tell."""
    if _less(a, b) is True or _less(b, a) is True:
        return False
    return True if a == b else _Undecided(a - b, is_equality=True)


def _not(a: Condition) -> Condition:
    if isinstance(a, _Undecided):
        return None if a.is_equality else _Undecided(-a.gap - 1)
    return None if a is None else not a


def _and(a: Condition, b: Condition) -> Condition:
    if a is False or b is True:
        return a
    return b if a is True or b is False else None


def _or(a: Condition, b: Condition) -> Condition:
    if a is True or b is False:
        return a
    return b if a is False or b is True else None


def _select(which: Condition, if_false: Element, if_true: Element) -> Element:
    """A choice between the two sides of an undecided comparison is their minimum or maximum."""
    if isinstance(which, bool):
        return if_true if which else if_false
    if not (_is_formula(if_false) and _is_formula(if_true)):
        return None
    change = if_true - if_false
    if change == 0:
        return if_false
    if which is None:
        return None
    if which.is_equality:
        return if_false if change in (which.gap, -which.gap) else None
    if change in (which.gap, which.gap + 1):
        return if_false + jax.core.min_dim(change, 0)
    if -change in (which.gap, which.gap + 1):
        return if_false + jax.core.max_dim(change, 0)
    return None


def _is_formula(element: Element) -> TypeGuard[Dim]:
    return element is not None and not isinstance(element, _Undecided)


def _if_positive(fn: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Element]:
    """XLA's division rounds towards zero, and Python's down."""
    return lambda a, b: fn(a, b) if a >= 0 and b >= 1 else None


_ELEMENTWISE: dict[str, Callable[..., Element]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg".split()},
    "lt": _less,
    "le": lambda a, b: _less(a, b + 1),
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _less(b, a + 1),
    "max": jax.core.max_dim,
    "min": jax.core.min_dim,
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "div": _if_positive(operator.floordiv),
    "rem": _if_positive(operator.mod),
    "abs": lambda a: a if a >= 0 else -a,
    "sign": lambda a: int(a > 0) - int(a < 0),
}
# On booleans. These can have an answer even if an operand has no formula.
_LOGICAL: dict[str, Callable[..., Element]] = {
    "not": _not,
    "and": _and,
    "or": _or,
    "select_n": _select,
}
_REDUCTIONS: dict[str, Callable[..., object]] = {"reduce_sum": np.sum, "reduce_prod": np.prod}
# Primitives that only move elements, with how many of their operands hold those (None: all).
_MOVES = {
    **dict.fromkeys("slice squeeze reshape broadcast_in_dim rev transpose copy".split(), 1),
    **dict.fromkeys("gather dynamic_slice split unstack".split(), 1),
    **dict.fromkeys("concatenate stack optimization_barrier".split(), None),
    "dynamic_update_slice": 2,
}


def _objects(value: object) -> np.ndarray:
    return np.asarray(value).astype(object)


def _numbers(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if not all(isinstance(x, int | float) for x in array.flat):
        raise _NoFormula
    return array.astype(dtype)


def _each(fn: Callable[..., Element], operands: list[np.ndarray], lenient: bool) -> np.ndarray:
    """Apply `fn` elementwise. Unless it is `lenient`, an operand without a formula gives None."""

    def one(*elements: Element) -> Element:
        with suppress(InconclusiveDimensionOperation):
            return fn(*elements) if lenient or all(map(_is_formula, elements)) else None
        return None

    return _objects(np.frompyfunc(one, len(operands), 1)(*operands))


def _bind(equation: JaxprEqn, operands: list[np.ndarray]) -> list[np.ndarray]:
    with jax.core.eval_context():
        results = equation.primitive.bind(*operands, **equation.params)
    return list(map(np.asarray, results if equation.primitive.multiple_results else [results]))


def _apply(equation: Any, operands: list[np.ndarray]) -> list[np.ndarray]:
    name, params = equation.primitive.name, equation.params
    dtypes = [variable.aval.dtype for variable in equation.invars]
    if name == "dim_as_value":
        return [np.array(params["dim"], object)]
    if name in ("jit", "custom_jvp_call"):
        return _evaluate(params.get("jaxpr") or params["call_jaxpr"], operands)
    if not all(type(n) is int for variable in equation.outvars for n in variable.aval.shape):
        raise _NoFormula
    with suppress(_NoFormula):
        return list(map(_objects, _bind(equation, list(map(_numbers, operands, dtypes)))))
    result = equation.outvars[0].aval.dtype
    if result.kind not in "ib" or (result.kind == "i" and result.itemsize < 4):
        raise _NoFormula
    if name == "convert_element_type" and result.kind == dtypes[0].kind:
        return operands
    if name in _ELEMENTWISE and dtypes[0].kind == "i":
        return [_each(_ELEMENTWISE[name], operands, False)]
    if name in _LOGICAL and dtypes[0].kind == "b":
        return [_each(_LOGICAL[name], operands, True)]
    if name in _REDUCTIONS and all(map(_is_formula, operands[0].flat)):
        return [_objects(_REDUCTIONS[name](operands[0], tuple(params["axes"])))]
    if name in _MOVES and result.kind == "i":
        return _moved(equation, operands, dtypes, _MOVES[name] or len(operands))
    raise _NoFormula


def _moved(
    equation: JaxprEqn, operands: list[np.ndarray], dtypes: list[np.dtype], count: int
) -> list[np.ndarray]:
    """Apply a primitive to the positions of the elements, and look those up."""
    elements, positions = [None], []
    for operand, dtype in zip(operands[:count], dtypes):
        own = np.arange(operand.size, dtype=dtype).reshape(operand.shape)
        positions.append(len(elements) + own)
        elements.extend(operand.flat)
    indices = list(map(_numbers, operands[count:], dtypes[count:]))
    table = np.array(elements, object)
    # A read out of range gives a negative filler.
    return [_objects(table[np.maximum(at, 0)]) for at in _bind(equation, positions + indices)]


def _evaluate(closed: ClosedJaxpr, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    jaxpr = closed.jaxpr
    if is_traced(closed.consts):
        raise _NoFormula
    values = dict(zip(jaxpr.constvars, map(_objects, closed.consts)))
    values.update(zip(jaxpr.invars, arguments))

    def read(atom: Var | Literal) -> np.ndarray:
        if isinstance(atom, Literal):
            return _objects(atom.val)
        if atom not in values:
            raise _NoFormula
        return values[atom]

    for equation in jaxpr.eqns:
        with suppress(_NoFormula):  # It may only feed a check.
            values.update(zip(equation.outvars, _apply(equation, list(map(read, equation.invars)))))
    return list(map(read, jaxpr.outvars))


def _could_be_sizes(x: object) -> bool:
    if not isinstance(x, jax.core.Tracer) or x.dtype.kind not in "ib":
        return False
    return all(type(n) is int for n in x.shape) and x.size <= _MAX_SIZE


class Formulas(Observer):
    """Knows the formulas of the traced integers that follow from shapes alone."""

    def __init__(self) -> None:
        super().__init__()
        # By the tracer's id. Holding the tracer keeps that id from being used again.
        self._known: dict[int, tuple[jax.Array, np.ndarray]] = {}

    def called(
        self,
        step: Step,
        fn: Callable[..., Value],
        inputs: Sequence[Value],
        arguments: Sequence[Value],
        outputs: Sequence[Value],
    ) -> Sequence[Value]:
        if not all(map(_could_be_sizes, outputs)) or step.sizes:
            return outputs
        read = [i for i in range(len(inputs)) if i not in step.lowering.shape_only]
        traced = [i for i in read if is_traced(arguments[i])]
        formulas = [found for i in traced if (found := self._formula(inputs[i])) is not None]
        if len(formulas) < len(traced) or any(isinstance(x, Masked) for x in inputs):
            return outputs

        def again(*values: jax.Array) -> Value:
            given = dict(zip(traced, values))
            with entering(Scope()):
                return fn(*(given.get(i, x) for i, x in enumerate(arguments)))

        closed = jax.make_jaxpr(again)(*(arguments[i] for i in traced))
        with suppress(_NoFormula):
            # What is the same for all sizes becomes known, so that its readers fold.
            known = list(map(self.assume, outputs, _evaluate(closed, formulas)))
            return [y if y.weak_type else number for y, number in zip(outputs, known)]
        return outputs

    def _formula(self, value: Value) -> np.ndarray | None:
        if is_traced(value):
            return self._known.get(id(value), (None, None))[1]
        return _objects(value) if np.size(value) <= _MAX_SIZE else None

    def of(self, value: Value) -> np.ndarray:
        """Return the formulas of a small integer array."""
        formula = self._formula(value)
        return np.full(np.shape(value), None) if formula is None else formula

    def assume(self, tracer: jax.Array, formula: np.ndarray) -> Value:
        """Take `formula` to hold for a tracer. Return its numbers if it has no symbol."""
        self._known[id(tracer)] = tracer, formula
        found = self.resolve(tracer)
        return tracer if found is formula else found

    def resolve(self, value: Value) -> Value:
        formula = self._formula(value) if is_traced(value) else None
        if formula is None or not all(map(_is_formula, formula.flat)):
            return value
        try:
            return _numbers(formula, value.dtype)
        except _NoFormula:
            return formula
