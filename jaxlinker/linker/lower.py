"""From a graph to a program: each node finds its lowering."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxlinker.dispatch.fallback import fallback
from jaxlinker.dispatch.registry import Lowering, call_factory, is_builtin, unsupported
from jaxlinker.errors import FallbackWarning, MissingInputError
from jaxlinker.graph import toposort
from jaxlinker.linker.dialect import Dialect
from jaxlinker.linker.executable import Executable
from jaxlinker.linker.history import History
from jaxlinker.linker.program import Program, Step
from jaxlinker.linker.report import describe, located

_WIDE_DTYPES = ("float64", "complex128")
_INTERNED_BYTES = 1 << 12


class Lowerer:
    """Lowers one graph and those inside it, and gathers what must be said about them all.

    `wide` describes a value that 32-bit JAX would narrow, if there is one. `fallbacks` holds the
    nodes that run as Python code.
    """

    def __init__(self, dialect: Dialect, checks: bool, allow_fallback: bool) -> None:
        self.dialect = dialect
        self.checks = checks
        self.allow_fallback = allow_fallback
        self.wide: str | None = None
        self.fallbacks: list[Any] = []
        self.history = History()
        self._missing: list[Any] = []
        self._depth = 0
        self._links = 0
        self._warned: set[str] = set()
        self._arrays: dict[Any, Any] = {}

    def link(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Executable:
        """Return a graph as a function of arrays. Lowerings get this as `link`."""
        self._links += 1
        self._depth += 1
        try:
            program = self._program(inputs, outputs)
        finally:
            self._depth -= 1
        if self._depth == 0:
            self._report()
        return Executable(program, self.checks, self.history)

    def _report(self) -> None:
        refused = [] if self.allow_fallback else [node.op for node in self.fallbacks]
        if self._missing or refused:
            reason = "no lowering (and fallback=False)" if refused else "no lowering"
            raise unsupported([*self._missing, *refused], reason)
        names = {self.dialect.name(node) for node in self.fallbacks} - self._warned
        if names:
            self._warned |= names
            message = (
                f"No lowering, so Python code runs on the host for: {', '.join(sorted(names))}"
            )
            warnings.warn(message, FallbackWarning, stacklevel=5)

    def _program(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Program:
        slots = {variable: slot for slot, variable in enumerate(inputs)}
        constants: dict[int, Any] = {}
        scalars: dict[str, int] = {}
        seen: dict[Any, Step] = {}
        steps, n_slots = [], len(inputs)
        for variable in inputs:
            self._note_dtype(self.dialect.dtype(variable), f"the input {variable}")

        def slot_of(variable: Any, reader: Any) -> int:
            nonlocal n_slots
            if variable not in slots:
                if not self.dialect.is_constant(variable):
                    raise self._missing_input(variable, reader)
                value = self._interned(self.dialect.constant(variable))
                self._note_dtype(self.dialect.dtype(variable), "a constant")
                is_number = type(value) in (bool, int, float)
                slots[variable] = scalars.setdefault(repr(value), n_slots) if is_number else n_slots
                constants[slots[variable]] = value
                n_slots += 1
            return slots[variable]

        for node in toposort(outputs, inputs):
            read = tuple(slot_of(variable, node) for variable in node.inputs)
            step = self._step(node, read, tuple(range(n_slots, n_slots + len(node.outputs))))
            n_slots += len(node.outputs)
            # Masked values combine only if they share a mask, so a mask spelt twice becomes one.
            same = seen.setdefault((node.op, read), step) if step.lowering.masked else step
            if same is step or same.dtypes != step.dtypes:
                steps.append(same := step)
            for variable, slot in zip(node.outputs, same.outputs):
                slots.setdefault(variable, slot)
        results = tuple(slot_of(variable, None) for variable in outputs)
        return Program(self.dialect, tuple(inputs), constants, tuple(steps), results, n_slots)

    def _interned(self, value: Any) -> Any:
        """Make one array of equal ones, since JAX's program, a cache key, tells them apart."""
        if type(value) is not np.ndarray or value.nbytes > _INTERNED_BYTES:
            return value
        return self._arrays.setdefault((value.shape, value.dtype, value.tobytes()), value)

    def _missing_input(self, variable: Any, reader: Any) -> MissingInputError:
        context = "" if reader is None else "\n" + describe(self.dialect, reader)
        return MissingInputError(f"{variable} is needed but is not among the inputs{context}")

    def _note_dtype(self, dtype: Any, what: Any) -> None:
        if self.wide is None and dtype is not None and str(dtype) in _WIDE_DTYPES:
            self.wide = f"{what} is {dtype}"

    def _step(self, node: Any, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Step:
        links = self._links
        factory = self.dialect.factory(node)
        with located(self.dialect, node):
            found = None if factory is None else self._call(factory, node)
            ours = found is not None and factory is not None and is_builtin(factory)
            found = self._fall_back(node) if found is None else found
        lowering = found if isinstance(found, Lowering) else Lowering(found)
        if lowering.fallback:
            self.fallbacks.append(node)
        dtypes = tuple(map(self.dialect.dtype, node.outputs))
        for dtype in (*dtypes, getattr(node.op, "dtype", None)):
            self._note_dtype(dtype, node.op)

        def positions(declared: Collection[int]) -> frozenset[int]:
            return frozenset(i for i in range(len(inputs)) if i in declared)

        has_inner_graph = self._links > links
        plain = ours and not (has_inner_graph or lowering.shape_only or lowering.fallback)
        return Step(
            node,
            lowering,
            inputs,
            outputs,
            dtypes,
            static=positions(lowering.static),
            wanted=positions(lowering.wanted),
            eager=lowering.eager,
            declared=ours or isinstance(found, Lowering),
            has_inner_graph=has_inner_graph,
            reference=self.dialect.reference(node) if plain else None,
        )

    def _call(self, factory: Any, node: Any) -> Any:
        """Return a node's function. One of our factories declines a node with NotImplemented."""
        storage = [[None] for _ in node.outputs]
        found = call_factory(factory, node.op, node=node, output_storage=storage, link=self.link)
        if found is NotImplemented:
            return None
        if not callable(found):
            raise TypeError(f"a lowering must return a function of arrays, got {found!r}")
        return found

    def _fall_back(self, node: Any) -> Lowering:
        code = self.dialect.python_code(node, self.link)
        if code is not None:
            return fallback(code)
        # Lowering goes on, so that all such Ops are reported at once. This is never called.
        self._missing.append(node.op)
        return Lowering(NotImplementedError)
