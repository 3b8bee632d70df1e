"""The linker's loop: run steps in order, on the host where their inputs are known.

A slot holds a NumPy or Python value if that is known at compile time, and else a JAX array.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlinker.dispatch.masked import Masked
from jaxlinker.dispatch.scope import (
    PASSED,
    NeedsSize,
    Scope,
    Signal,
    current_scope,
    entering,
    failure_of,
    with_context,
)
from jaxlinker.dispatch.values import as_operand, cast, is_known, is_traced, to_device, to_host
from jaxlinker.linker import observe
from jaxlinker.linker.limits import require_sane
from jaxlinker.linker.program import Program, Step
from jaxlinker.linker.report import describe, title
from jaxlinker.linker.revise import Stuck, Unmask

# Beyond this many elements XLA makes an array from its sizes faster than it loads a constant.
_FOLDED_SIZE = 1 << 16
_ARRAYS = (jax.Array, np.ndarray, np.generic, bool, int, float, complex)


class Evaluation:
    """One run over some steps. `needed` holds the slots that must be worked out on the host."""

    def __init__(self, program: Program, values: dict[int, Any], needed: Container[int]) -> None:
        self.program = program
        self.dialect = program.dialect
        self.observer = observe.current.get()
        self.values = values
        self.needed = needed
        self.scope = current_scope()
        self._on_device: dict[int, Any] = {}

    def run(self, steps: Sequence[Step], dying: Sequence[Sequence[int]]) -> None:
        """Run each step under its name, and drop values after their last use."""
        for step, dead in zip(steps, dying):
            inputs = [self.values[slot] for slot in step.inputs]
            watched = nullcontext() if self.observer is None else self.observer.inside(step)
            name = title(self.dialect, step.node, self.dialect.name(step.node))
            try:
                with jax.named_scope(name), watched:
                    outputs = self._step(step, inputs)
                if self.observer is not None:
                    self.observer.saw(self.program, step, inputs, outputs)
            except (Stuck, Unmask):
                raise
            except Exception as error:
                raise self._failure(step, inputs, error) from error.__cause__
            for slot, value in zip(step.outputs, outputs):
                cut = slot in self.program.barriers and isinstance(value, jax.core.Tracer)
                self.values[slot] = jax.lax.optimization_barrier(value) if cut else value
            for slot in dead:
                del self.values[slot]
                self._on_device.pop(slot, None)

    def results(self, slots: Sequence[int]) -> list[Any]:
        """Return the values of slots that leave this run, and so need their true shapes."""
        values = [self.values[slot] for slot in slots]
        if origins := _origins(values):
            raise Unmask(origins)
        return values

    def _step(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        needed = any(slot in self.needed for slot in step.outputs)
        origins = _origins(inputs)
        if origins and (needed or step.lowering.masked is None or step.sizes):
            raise Unmask(origins)
        if self.scope.eager or (not origins and _folds(step, inputs, needed)):
            return self._on_host(step, inputs)
        if self.observer is not None:
            resolve = self.observer.resolve
            inputs = [resolve(x) if i in step.static else x for i, x in enumerate(inputs)]
        static = [*(inputs[i] for i in step.static), *(self.values[slot] for slot in step.sizes)]
        if static and is_traced(static):
            raise Stuck(step, inputs, None)
        function = step.lowering.masked if origins else step.lowering.fn
        outputs = self._call(step, function, inputs, self.scope)
        origins = origins or frozenset([step.node])
        return [replace(y, origins=origins) if isinstance(y, Masked) else y for y in outputs]

    def _on_host(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        """Run a step now, outside any trace."""
        found = None if step.reference is None or self.scope.eager else step.reference(inputs)
        if found is not None:
            return _typed(step, found)
        table = [] if jax.config.jax_enable_x64 else None  # type: ignore[var-annotated]
        scope = Scope(table, self.scope.checking or not self.scope.eager, eager=True)
        with jax.core.eval_context():
            outputs = self._call(step, step.lowering.fn, inputs, scope)
            if scope.table and (status := int(scope.status())) != PASSED:
                raise failure_of(status, scope.table)
        return (
            outputs
            if self.scope.eager
            else [_as_known(y, slot in self.needed) for y, slot in zip(outputs, step.outputs)]
        )

    def _call(self, step: Step, function: Any, inputs: list[Any], scope: Scope) -> Sequence[Any]:
        arguments = [self._argument(step, i, value, scope) for i, value in enumerate(inputs)]
        scope.sizes = [int(self.values[slot]) for slot in step.sizes]
        scope.may_mask = step.may_mask and not scope.eager
        scope.describe = lambda: describe(self.dialect, step.node, inputs)
        if step.measures:
            return [_measure(function, arguments, scope)]
        with entering(scope):
            result = function(*arguments)
        outputs = _typed(step, _as_outputs(step, result))
        for value in outputs:
            require_sane(value)
        if self.observer is not None:
            self.observer.called(step, function, inputs, arguments, outputs)
        return outputs

    def _argument(self, step: Step, position: int, value: Any, scope: Scope) -> Any:
        if position in step.static:
            return to_host(value)
        lowering = step.lowering
        if isinstance(value, jax.Array | Masked):
            return value
        if position in lowering.peek or position in lowering.wanted:
            return value
        if position in lowering.shape_only:
            return np.asarray(value) if np.isscalar(value) else value
        if scope.eager:
            return to_device(value)
        if step.eager:  # The last resort for a lowering that fails on tracers.
            with jax.core.eval_context():
                return to_device(value)
        slot = step.inputs[position]
        if slot not in self._on_device:
            self._on_device[slot] = as_operand(value)
        return self._on_device[slot]

    def _failure(self, step: Step, inputs: list[Any], error: Exception) -> BaseException:
        """Return what to raise for an error, or a request, that came out of a step."""
        if origins := _origins(inputs):
            return Unmask(origins)
        if isinstance(error, Signal):
            return Stuck(step, inputs, error)
        if isinstance(error, TypeError) and step.reference is not None:
            error = _error_of_reference(step, inputs) or error
        with_context(error, describe(self.dialect, step.node, inputs))
        return error if step.declared else Stuck(step, inputs, error)


def _origins(values: Sequence[Any]) -> frozenset[Any]:
    return frozenset(node for x in values if isinstance(x, Masked) for node in x.origins)


def _folds(step: Step, inputs: list[Any], needed: bool) -> bool:
    """Whether to run a step at compile time."""
    if step.lowering.shape_only or not all(map(is_known, inputs)):
        return False
    if needed:
        return True
    if step.has_inner_graph or step.lowering.fallback:
        return step.eager and not step.lowering.fallback
    if step.lowering.grows:
        sizes = (max(abs(n), 1) for i in step.static for n in np.ravel(inputs[i]).tolist())
        return math.prod(sizes) <= _FOLDED_SIZE
    return True


def _as_known(value: Any, needed: bool) -> Any:
    """Return a folded value in NumPy, unless that would change how it promotes."""
    if isinstance(value, jax.Array) and value.weak_type:
        if value.ndim == 0:
            return value.item()
        if not needed:
            return value
    return value if np.isscalar(value) else to_host(value)


def _measure(function: Any, arguments: list[Any], scope: Scope) -> Any:
    """Return the next size that a lowering asks for."""
    scope.measuring = True
    try:
        with entering(scope):
            function(*arguments)
    except NeedsSize as request:
        return request.size
    finally:
        scope.measuring = False
    return np.int64(0)  # With these shapes it asks for fewer.


def _as_outputs(step: Step, result: Any) -> Sequence[Any]:
    expected = len(step.outputs)
    if expected == 1:
        # Only a front end's own types, such as lists of arrays, are sequences themselves.
        dense = step.dtypes[0] is not None or step.node.outputs[0].type is None
        if not dense or not (result is None or isinstance(result, tuple | list)):
            return [result]
    elif isinstance(result, tuple | list) and len(result) == expected:
        return result
    found = "None" if result is None else "1 output"
    if isinstance(result, tuple | list):
        found = f"a {type(result).__name__} of {len(result)} outputs"
    name = type(step.node.op).__name__
    raise ValueError(f"the lowering of {name} returned {found}, but the Op declares {expected}")


def _typed(step: Step, outputs: Sequence[Any]) -> list[Any]:
    """Return outputs in the dtypes that their variables declare."""

    def typed(value: Any, dtype: str | None) -> Any:
        if dtype is not None and isinstance(value, Masked):
            return replace(value, data=cast(value.data, dtype))
        return cast(value, dtype) if dtype is not None and isinstance(value, _ARRAYS) else value

    return list(map(typed, outputs, step.dtypes))


def _error_of_reference(step: Step, inputs: list[Any]) -> Exception | None:
    """Return what NumPy raises for these shapes, where JAX has only TypeError."""

    def stand_in(x: Any) -> Any:
        return np.zeros(x.shape, x.dtype) if is_traced(x) else to_host(x)

    try:
        assert step.reference is not None
        step.reference(jax.tree.map(stand_in, inputs))
    except Exception as error:
        return error
    return None
