"""One step: folding it on the host or tracing it, and checking what its lowering returns."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxlinker.errors import with_context
from jaxlinker.linker.plan.describe import describe, layout, size_in_bytes, title
from jaxlinker.linker.plan.dialect import Dialect
from jaxlinker.linker.plan.program import Step
from jaxlinker.linker.plan.revise import Revise
from jaxlinker.linker.trace import observe
from jaxlinker.linker.trace.trials import error_of_reference, is_fault
from jaxlinker.linker.trace.values import Values, origins
from jaxlinker.lowering import bounds
from jaxlinker.lowering.checks import PASSED, failure_of
from jaxlinker.lowering.masked import Masked
from jaxlinker.lowering.scope import NeedsSize, Scope, Signal, StepScope, entering
from jaxlinker.lowering.values import Value, cast, eagerly, is_known, is_traced, to_device, to_host

# Beyond this many elements XLA makes an array from its sizes faster than it loads a constant.
_FOLDED_SIZE = 1 << 16
# XLA need not store a value in the middle of a graph, but would never finish one of this size.
_ABSURD_BYTES = 1 << 42
_ARRAYS = (jax.Array, np.ndarray, np.generic, bool, int, float, complex)
# Takes a lowering and concrete arguments, and returns its result.
FoldRunner = Callable[..., Value]


@contextmanager
def running(step: Step, values: Values) -> Iterator[None]:
    """Run a step in its ``jax.named_scope``. An error names the node, or becomes a `Revise`."""
    program, inputs = values.stage.program, values.read(step.inputs)
    observer = observe.current.get()
    name = title(program.dialect, step.node, program.dialect.name(step.node))
    try:
        with jax.named_scope(name), nullcontext() if observer is None else observer.inside(step):
            yield
        if observer is not None:
            observer.saw(program, step, inputs, values.read(step.outputs))
    except Revise:
        raise
    except Exception as error:
        raise _failure(program.dialect, step, inputs, error) from error.__cause__


def _failure(dialect: Dialect, step: Step, inputs: list[Value], error: Exception) -> Exception:
    if masked := origins(inputs):
        return Revise(unmask=masked)
    if isinstance(error, Signal):
        return Revise(step, inputs, error)
    if isinstance(error, TypeError) and step.reference is not None:
        error = error_of_reference(step.reference, inputs) or error
    trial = partial(is_fault, step, inputs, error, error.args)
    with_context(error, describe(dialect, step.node, inputs))
    return error if step.declared else Revise(step, inputs, error, trial)


def _is_needed(step: Step, values: Values) -> bool:
    return any(slot in values.stage.needed for slot in step.outputs)


def folds(step: Step, values: Values, scope: Scope) -> bool:
    """Whether to run a step now, outside any trace."""
    if scope.concrete:
        return True
    inputs = values.read(step.inputs)
    if step.lowering.shape_only or origins(inputs) or not all(map(is_known, inputs)):
        return False
    if _is_needed(step, values):
        return True
    if step.has_inner_graph or step.lowering.fallback:
        return step.eager and not step.lowering.fallback
    if step.lowering.grows:
        sizes = (max(abs(n), 1) for i in step.static for n in np.ravel(inputs[i]).tolist())
        return math.prod(sizes) <= _FOLDED_SIZE
    return True


def fold(step: Step, values: Values, scope: Scope, run_folded: FoldRunner) -> Sequence[Value]:
    """Run a step now. Inside a trace, its outputs are known values."""
    inputs = values.read(step.inputs)
    found = None if step.reference is None or scope.concrete else step.reference(inputs)
    if found is not None:
        return _typed(step, found)
    checking = scope.checking or not scope.concrete
    own = Scope([] if jax.enable_x64.value else None, checking, concrete=True)
    function = step.lowering.fn
    is_compilable = not (step.eager or step.has_inner_graph or step.is_python)
    if is_compilable and not (scope.concrete or step.sizes or step.measures):
        function = partial(run_folded, function)
    with eagerly():
        outputs = _call(step, function, inputs, values, own)
        if own.table and (status := int(own.status())) != PASSED:
            raise failure_of(status, own.table)
    if scope.concrete:
        return outputs
    return [_as_known(y, slot in values.stage.needed) for y, slot in zip(outputs, step.outputs)]


def trace(step: Step, values: Values, scope: Scope) -> Sequence[Value]:
    """Add a step's operations to the current trace."""
    inputs, lowering = values.read(step.inputs), step.lowering
    function = lowering.fn
    if masked := origins(inputs):
        if lowering.masked is None or step.sizes or _is_needed(step, values):
            raise Revise(unmask=masked)
        function = lowering.masked
    inputs = [_resolved(x) if i in step.static else x for i, x in enumerate(inputs)]
    static = [*(inputs[i] for i in step.static), *map(_resolved, values.read(step.sizes))]
    takes_bounds = isinstance(lowering, bounds.Slicing) and bounds.current.get() and not step.sizes
    if static and is_traced(static) and not takes_bounds:
        raise Revise(step, inputs)
    outputs = _call(step, function, inputs, values, scope)
    masked = masked or frozenset([step.node])
    return [replace(y, origins=masked) if isinstance(y, Masked) else y for y in outputs]


def _resolved(value: Value) -> Value:
    """Return a traced value as an array of symbolic sizes, if it follows from those alone."""
    return value if (observer := observe.current.get()) is None else observer.resolve(value)


def _call(
    step: Step, function: Callable[..., Value], inputs: list[Value], values: Values, scope: Scope
) -> Sequence[Value]:
    arguments = [_argument(step, i, value, values, scope) for i, value in enumerate(inputs)]
    own = StepScope(
        sizes=[np.asarray(_resolved(size)).item() for size in values.read(step.sizes)],
        measuring=step.measures,
        may_mask=step.may_mask and not scope.concrete,
        describe=partial(describe, values.stage.program.dialect, step.node, inputs),
        resolve=_resolved,
    )
    with entering(scope, own):
        if step.measures:
            return [_next_size(function, arguments)]
        outputs = _typed(step, _as_outputs(step, function(*arguments)))
    for value in outputs:
        _require_possible_size(value)
    if (traced := bounds.current.get()) and not (step.has_inner_graph or step.is_python):
        traced.note(function, inputs, arguments, outputs)
    if (observer := observe.current.get()) is not None:
        return observer.called(step, function, inputs, arguments, outputs)
    return outputs


def _argument(step: Step, position: int, value: Value, values: Values, scope: Scope) -> Value:
    if position in step.static:
        return value if is_traced(value) else to_host(value)
    lowering = step.lowering
    if isinstance(value, jax.Array | Masked):
        return value
    if position in lowering.peek or position in lowering.wanted:
        return value
    if position in lowering.shape_only:
        return np.asarray(value) if np.isscalar(value) else value
    if scope.concrete or step.eager:  # A lowering that fails on tracers ends up as eager.
        with jax.core.eval_context():
            return to_device(value)
    return values.on_device(step.inputs[position])


def _next_size(function: Callable[..., Value], arguments: list[Value]) -> Value:
    try:
        function(*arguments)
    except NeedsSize as request:
        return request.size
    return np.int64(0)  # With these shapes it reads fewer sizes.


def _as_known(value: Value, needed: bool) -> Value:
    """Return a folded value in NumPy, unless that would change how it promotes."""
    if isinstance(value, jax.Array) and value.weak_type:
        if value.ndim == 0:
            return value.item()
        if not needed:
            return value
    return value if np.isscalar(value) else to_host(value)


def _as_outputs(step: Step, result: Value) -> Sequence[Value]:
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


def _typed(step: Step, outputs: Sequence[Value]) -> list[Value]:
    """Return outputs in the dtypes that their variables declare."""

    def typed(value: Value, dtype: str | None) -> Value:
        if dtype is not None and isinstance(value, Masked):
            return replace(value, data=cast(value.data, dtype))
        return cast(value, dtype) if dtype is not None and isinstance(value, _ARRAYS) else value

    return list(map(typed, outputs, step.dtypes))


def _require_possible_size(value: Value) -> None:
    """Refuse an array that no device could hold."""
    if isinstance(value, jax.core.Tracer) and type(count := math.prod(value.shape)) is int:
        size = count * value.dtype.itemsize
        if size > _ABSURD_BYTES and size > _ABSURD_BYTES * jax.device_count():
            raise MemoryError(f"an array of {layout(value)} would take {size_in_bytes(size)}")
