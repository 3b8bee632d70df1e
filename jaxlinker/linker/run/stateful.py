"""A linked graph with its state: flat values in, flat values out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import jax
import numpy as np

from jaxlinker.errors import TracedValueError
from jaxlinker.graph import Graph, Port, TensorType
from jaxlinker.linker.compile import process
from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.linker.compile.signature import LastSignature, Signature, signature
from jaxlinker.linker.plan.dialect import NATIVE, Dialect
from jaxlinker.linker.plan.lower import Chunked, Options, Varying
from jaxlinker.linker.run.checkable import checkable
from jaxlinker.linker.run.entries import as_given, checked_entry, require_alive
from jaxlinker.linker.run.linked import link
from jaxlinker.linker.trace.settings import are_strict, lenient, standard
from jaxlinker.linker.upstream import restore_x64, swap_x64
from jaxlinker.lowering import bounds
from jaxlinker.lowering.meshes import on_automatic_axes
from jaxlinker.lowering.scope import NeedsValue, Scope, entering
from jaxlinker.lowering.values import Value, is_traced, to_device, to_host
from jaxlinker.pickles import Portable

_MANY_CELLS = 16


class Cell(Protocol):
    """Where one piece of state lives between calls."""

    def get_value(self) -> Value: ...

    def set_value(self, value: Value) -> None: ...


def store(
    cells: Mapping[str, Cell], values: Mapping[str, Value], before: Mapping[str, Value]
) -> None:
    """Set all of `values`, or none if one is refused or the process is interrupted."""
    try:
        for name, value in values.items():
            cells[name].set_value(value)
    except BaseException:
        for name in values:
            cells[name].set_value(before[name])
        raise


class StatefulGraph(Portable):
    """A graph whose last inputs are the values of `cells`, in order.

    Its last outputs are the new values of the cells that `writes` names.
    """

    pickled_as = "graph with state"

    def __init__(
        self,
        graph: Graph,
        cells: Mapping[str, Cell] | None = None,
        writes: Sequence[str] = (),
        dialect: Dialect = NATIVE,
        checks: bool = True,
        fallback: bool = True,
        pad: bool | Chunked | Varying = True,
    ) -> None:
        self.graph = graph
        self.cells = dict(cells or {})
        self.writes = list(writes)
        self.n_outputs = len(graph.outputs) - len(self.writes)
        self.options = Options(dialect, checks, fallback, pad)
        self._weights = LastSignature()
        with lenient(search=False):
            self.linked = link(graph, self.options)
        self.findings, self.history = self.linked.context.findings, self.linked.context.history

    def __reduce__(self) -> tuple[object, ...]:
        options = self.options.dialect, self.options.checks, self.options.fallback, self.options.pad
        return type(self), (self.graph, self.cells, self.writes, *options)

    def run(
        self, values: Sequence[Value], to_numpy: bool = False, key: Signature | None = None
    ) -> list[Value]:
        """Compute the graph's outputs from concrete values of all its inputs, with checks.

        The outputs are ready JAX arrays, or with `to_numpy` NumPy arrays that the caller owns,
        which is faster than converting them. `key` is the values' signature, if it is at hand.
        """
        if are_strict():
            with lenient():
                return self.run(values, to_numpy, key)
        previous = swap_x64(True)
        try:
            return self.linked.run(values, to_numpy, key)
        except NeedsValue as request:
            raise NotImplementedError(
                "A shape can be found only by running a node, but its batch or loop is empty. "
                f"{request}"
            ) from request.__cause__
        finally:
            restore_x64(previous)

    def call(self, arguments: Sequence[Value]) -> list[Value]:
        """Compute the outputs from the stored state, which changes only if all goes well."""
        state = {name: cell.get_value() for name, cell in self.cells.items()}
        key = None
        try:
            if len(state) >= _MANY_CELLS and not self.writes:
                with jax.enable_x64(True):
                    key = signature(arguments) + self._weights.of([*state.values()])
            outputs = self.run([*arguments, *state.values()], key=key)
        except (RuntimeError, ValueError):
            require_alive(state)
            raise
        store(self.cells, dict(zip(self.writes, outputs[self.n_outputs :])), state)
        return outputs[: self.n_outputs]

    def trace(self, values: Sequence[Value], scope: Scope | None = None) -> list[Value]:
        """Run the graph in the caller's trace and precision.

        Its checks go to `scope`. Without one, they are as `checkable` describes.
        """
        if process.forked:
            raise process.fork_error()
        if self.findings.wide and not jax.enable_x64.value:
            raise TypeError(
                f"{self.findings.wide}, which JAX would narrow to 32 bits. Call this inside "
                "`with jax.enable_x64(True):`, around any jax.jit, jax.grad or jax.vmap."
            )
        with jax.core.eval_context(), standard():
            values = [x if is_traced(x) else to_device(jax.tree.map(_narrowed, x)) for x in values]
        values = [_narrowed(x) if isinstance(x, jax.core.Tracer) else x for x in values]
        if scope is None and self.options.checks:
            return checkable(self._trace, values, self._run_widened)
        with entering(scope or Scope()):
            return self._trace(values)

    def _run_widened(self, values: Sequence[Value]) -> list[Value]:
        """`run`, for values in the caller's precision."""
        dtypes = map(self.options.dialect.dtype, self.graph.inputs)
        return self.run([_widened(x, dtype) for x, dtype in zip(values, dtypes)])

    def _trace(self, values: Sequence[Value]) -> list[Value]:
        places = {name: i for i, name in enumerate(self.cells, len(values) - len(self.cells))}
        updates = {i: places[name] for i, name in enumerate(self.writes, self.n_outputs)}
        return on_automatic_axes(self._trace_steps, values, updates)

    def _trace_steps(self, values: Sequence[Value]) -> list[Value]:
        try:
            with collector_paused(), standard():
                with suppress(NeedsValue):
                    return self.linked.trace(values)
                with bounds.allowed():
                    return self.linked.trace(values)
        except NeedsValue as request:
            raise TracedValueError(
                f"A shape depends on a value that JAX is tracing. {request}\n"
                "Call the function directly, which can read the value between compiled stages, or "
                "keep the value concrete: close over it, or name it in static_argnums."
            ) from request.__cause__

    def apply(
        self, state: Mapping[str, Value], arguments: Sequence[Value]
    ) -> tuple[list[Value], dict[str, Value]]:
        """Like `trace`, with explicit state. Return the outputs and the new state."""
        if missing := [name for name in self.cells if name not in state]:
            raise KeyError(f"the state lacks {missing}: start from f.state")
        require_alive({name: state[name] for name in self.cells})
        entries = zip(self.cells, self.graph.inputs[len(arguments) :])
        outputs = self.trace([*arguments, *(self._entry(k, state[k], v) for k, v in entries)])
        written = {k: as_given(state[k], y) for k, y in zip(self.writes, outputs[self.n_outputs :])}
        return outputs[: self.n_outputs], {**state, **written}

    def _entry(self, name: str, value: Value, variable: Port) -> Value:
        if (dtype := self.options.dialect.dtype(variable)) is None:
            return value
        return checked_entry(name, value, TensorType(dtype, getattr(variable.type, "shape", ())))


def _widened(value: Value, dtype: str | None) -> Value:
    is_narrow = isinstance(value, jax.Array) and dtype is not None and value.dtype != dtype
    return np.asarray(value, dtype) if is_narrow else value


def _narrowed(value: Value) -> Value:
    """Return a value in the caller's precision, unless a known integer would change."""
    if jax.enable_x64.value or getattr(value, "dtype", None) not in ("int64", "uint64"):
        return value
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if is_traced(value):  # The result of a direct call keeps its 64 bits in a trace.
        return jax.lax.convert_element_type(value, dtype)
    wide = to_host(value)
    narrow = wide.astype(dtype)
    if (narrow != wide).any():
        raise OverflowError(
            "an integer needs 64 bits: call this inside `with jax.enable_x64(True):`"
        )
    return narrow
