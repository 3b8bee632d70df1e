"""A linked graph with its state: flat values in, flat values out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax

from jaxlinker.dispatch.scope import NeedsValue, Scope, entering
from jaxlinker.dispatch.values import is_traced, to_device, to_host
from jaxlinker.errors import TracedValueError
from jaxlinker.graph import Graph
from jaxlinker.linker import limits
from jaxlinker.linker.dialect import NATIVE, Dialect
from jaxlinker.linker.internals import restore_x64, swap_x64
from jaxlinker.linker.lower import Lowerer
from jaxlinker.linker.pause import collector_paused
from jaxlinker.linker.signature import LastSignature, Signature, signature

_MANY_CELLS = 16


class Cell(Protocol):
    """Where one piece of state lives between calls."""

    def get_value(self) -> Any: ...

    def set_value(self, value: Any) -> None: ...


def store(cells: Mapping[str, Cell], values: Mapping[str, Any], before: Mapping[str, Any]) -> None:
    """Set all of `values`, or none if one is refused or the process is interrupted."""
    try:
        for name, value in values.items():
            cells[name].set_value(value)
    except BaseException:
        for name in values:
            cells[name].set_value(before[name])
        raise


class Routine:
    """A graph whose last inputs are the values of `cells`, in order.

    Its last outputs are the new values of the cells that `writes` names.
    """

    def __init__(
        self,
        graph: Graph,
        cells: Mapping[str, Cell] | None = None,
        writes: Sequence[str] = (),
        dialect: Dialect = NATIVE,
        checks: bool = True,
        fallback: bool = True,
    ) -> None:
        self.graph = graph
        self.cells = dict(cells or {})
        self.writes = list(writes)
        self.n_outputs = len(graph.outputs) - len(self.writes)
        self.lowerer = Lowerer(dialect, checks, fallback)
        self._weights = LastSignature()
        self.executable = self.lowerer.link(graph.inputs, graph.outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.lowerer.dialect, self.lowerer.checks, self.lowerer.allow_fallback
        return type(self), (self.graph, self.cells, self.writes, *options)

    def run(
        self, values: Sequence[Any], to_numpy: bool = False, key: Signature | None = None
    ) -> list[Any]:
        """Compute the graph's outputs from concrete values of all its inputs, with checks.

        The outputs are finished JAX arrays, or with `to_numpy` NumPy arrays that the caller owns,
        which is faster than converting them. `key` is the values' signature, if it is at hand.
        """
        previous = swap_x64(True)
        try:
            return self.executable.run(values, to_numpy, key)
        except NeedsValue as request:
            raise NotImplementedError(
                "A shape can be found only by running a node, but its batch or loop is empty. "
                f"{request}"
            ) from request.__cause__
        finally:
            restore_x64(previous)

    def call(self, arguments: Sequence[Any]) -> list[Any]:
        """Compute the outputs from the stored state, which changes only if all goes well."""
        state = {name: cell.get_value() for name, cell in self.cells.items()}
        key = None
        if len(state) >= _MANY_CELLS and not self.writes:
            with jax.enable_x64(True):
                key = signature(arguments) + self._weights.of([*state.values()])
        outputs = self.run([*arguments, *state.values()], key=key)
        store(self.cells, dict(zip(self.writes, outputs[self.n_outputs :])), state)
        return outputs[: self.n_outputs]

    def trace(self, values: Sequence[Any]) -> list[Any]:
        """Run the graph in the caller's trace and precision, without run-time checks."""
        if limits.forked:
            raise limits.fork_error()
        if self.lowerer.wide and not jax.config.jax_enable_x64:
            raise TypeError(
                f"{self.lowerer.wide}, which JAX would narrow to 32 bits. Call this inside "
                "`with jax.enable_x64(True):`, around any jax.jit, jax.grad or jax.vmap."
            )
        with jax.core.eval_context():
            values = [x if is_traced(x) else to_device(jax.tree.map(_narrowed, x)) for x in values]
        try:
            with entering(Scope()), collector_paused():
                return self.executable.trace(values)
        except NeedsValue as request:
            raise TracedValueError(
                f"A shape depends on a value that JAX is tracing. {request}\n"
                "Call the function directly, which can read the value between compiled stages, or "
                "keep the value concrete: close over it, or name it in static_argnums."
            ) from request.__cause__

    def apply(
        self, state: Mapping[str, Any], arguments: Sequence[Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Like `trace`, with explicit state. Return the outputs and the new state."""
        if missing := [name for name in self.cells if name not in state]:
            raise KeyError(f"the state lacks {missing}: start from f.state")
        outputs = self.trace([*arguments, *(state[name] for name in self.cells)])
        written = dict(zip(self.writes, outputs[self.n_outputs :]))
        return outputs[: self.n_outputs], {**state, **written}


def _narrowed(value: Any) -> Any:
    """Return a concrete value in the caller's precision, unless an integer would change."""
    if jax.config.jax_enable_x64 or getattr(value, "dtype", None) not in ("int64", "uint64"):
        return value
    wide = to_host(value)
    narrow = wide.astype(jax.dtypes.canonicalize_dtype(wide.dtype))
    if (narrow != wide).any():
        raise OverflowError(
            "an integer needs 64 bits: call this inside `with jax.enable_x64(True):`"
        )
    return narrow
