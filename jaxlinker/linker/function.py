"""Function, which users call, and `function`, which makes one from a native graph."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxlinker.dispatch.values import is_traced
from jaxlinker.graph import Graph, leaves
from jaxlinker.linker import limits
from jaxlinker.linker.executable import CACHED_VARIANTS
from jaxlinker.linker.explain.explanation import Explanation
from jaxlinker.linker.explain.survey import survey
from jaxlinker.linker.export.save import save
from jaxlinker.linker.history import History
from jaxlinker.linker.routine import Cell, Routine, store
from jaxlinker.linker.signature import array_signature
from jaxlinker.ops.arguments import coerce
from jaxlinker.ops.base import Constant, Shared, Tensor, as_tensor
from jaxlinker.ops.elementwise import Conform


class Bound(NamedTuple):
    """One call's routine, its flat arguments, and what gives flat outputs their structure."""

    routine: Routine
    arguments: list[Any]
    restructure: Callable[[list[Any]], Any]


class Function:
    """A compiled graph. Calling it checks the arguments and returns JAX arrays.

    `jl.function`, `jaxlinker.pytensor.link` and `jaxlinker.torch.compile` make one.
    """

    # A front end subclasses this with its own `_bind`.
    def __init__(self, cells: Mapping[str, Cell]) -> None:
        self._cells = dict(cells)
        self._lock = threading.RLock()

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        """Check and flatten the arguments of a call. They may hold tracers."""
        raise NotImplementedError

    def _arguments_as_given(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], flat: list[Any]
    ) -> tuple[Any, Any, list[Any]]:
        """For `export`: a call with `flat` for its bound arguments, and the positions' names."""
        raise NotImplementedError

    def _results_as_given(self, args: tuple[Any, ...], kwargs: dict[str, Any], flat: Any) -> Any:
        """For `export`: the structure of a call's results, around stand-ins."""
        return self._bind(args, kwargs).restructure(flat)

    def _for_any_batch(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], batched: list[int]
    ) -> tuple[Routine, tuple[int, Any]]:
        """For `export`: a routine with the first axes of `batched` free, and their range."""
        return self._bind(args, kwargs).routine, (1, None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if limits.forked:
            raise limits.fork_error()
        if is_traced((args, kwargs)):
            return self.jax_fn(*args, **kwargs)
        with jax.enable_x64(True):
            routine, arguments, restructure = self._bind(args, kwargs)
        with self._lock if routine.writes else nullcontext():
            return restructure(routine.call(arguments))

    @property
    def state(self) -> dict[str, Any]:
        """The current values of shared variables, parameters and random keys, by name.

        Assigning a mapping replaces the entries that it names.
        """
        with self._lock:
            return {name: cell.get_value() for name, cell in self._cells.items()}

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        if unknown := [name for name in values if name not in self._cells]:
            raise KeyError(f"the state has no {unknown}; it has {list(self._cells)}")
        with self._lock:
            store(self._cells, values, self.state)

    def apply(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The pure function with explicit state. Return the outputs and the new state."""
        routine, arguments, restructure = self._bind(args, kwargs)
        outputs, new_state = routine.apply(state, arguments)
        return restructure(outputs), new_state

    def jax_fn(self, /, *args: Any, **kwargs: Any) -> Any:
        """The pure function, for ``jax.jit``, ``jax.grad`` and ``jax.vmap``.

        It reads the current state and changes none, follows its caller's precision, and leaves
        out run-time checks.
        """
        return self.apply(self.state, *args, **kwargs)[0]

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Return how a call with these arguments is compiled, and why earlier ones were.

        It compiles and runs the call apart from the usual ones, and changes no state.
        """
        with jax.enable_x64(True):
            routine, arguments, _ = self._bind(args, kwargs)
        state = self.state
        values = [*arguments, *(state[name] for name in routine.cells)]
        return Explanation(survey(routine, values, len(arguments), self._history(routine)))

    def _history(self, routine: Routine) -> History:
        return routine.lowerer.history

    def export(
        self,
        path: str | os.PathLike[str],
        /,
        *args: Any,
        symbolic_batch: bool | Sequence[int | str] = False,
        **kwargs: Any,
    ) -> None:
        """Write the program for arguments like these, and the current state, for `jl.load`.

        `symbolic_batch` leaves the length of the first axis open: of every array argument, or of
        the arguments that it lists by position or name.
        """
        with jax.enable_x64(True), jax.core.eval_context():
            save(self, Path(path), args, kwargs, symbolic_batch)


class GraphFunction(Function):
    """A function of one graph, whose arguments go by position or by the names of its inputs."""

    def __init__(self, routine: Routine, structure: Any) -> None:
        super().__init__(routine.cells)
        self._routine = routine
        self._structure = structure
        self._inputs = routine.graph.inputs[: len(routine.graph.inputs) - len(routine.cells)]
        self._clean: set[Any] = set()
        self._labels = [
            f"argument {i}" + (f" ({v.name!r})" if v.name else "")
            for i, v in enumerate(self._inputs)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._routine, self._structure)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Checking arguments costs as much as a small call, so each form is checked only once.
        key = array_signature(args)
        if kwargs or key not in self._clean:
            return super().__call__(*args, **kwargs)
        routine = self._routine
        if not routine.cells:
            return self._restructure(routine.run(args, False, key))
        with self._lock if routine.writes else nullcontext():
            return self._restructure(routine.call(args))

    @cached_property
    def _restructure(self) -> Callable[[list[Any]], Any]:
        return self._structure.unflatten

    def _coerce(self, value: Any, variable: Any, label: str) -> Any:
        return coerce(value, variable.type, label)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        if kwargs or len(args) != len(self._inputs):
            args = self._by_position(args, dict(kwargs))
        arguments = list(map(self._coerce, args, self._inputs, self._labels))
        key = array_signature(args)
        if jax.config.jax_enable_x64 and all(key) and all(map(operator.is_, args, arguments)):
            if len(self._clean) > CACHED_VARIANTS:
                self._clean.clear()
            self._clean.add(key)
        return Bound(self._routine, arguments, self._restructure)

    def _arguments_as_given(self, args: Any, kwargs: Any, flat: list[Any]) -> Any:
        return tuple(flat), {}, [variable.name for variable in self._inputs]

    def _results_as_given(self, args: Any, kwargs: Any, flat: Any) -> Any:
        return self._structure.unflatten(flat)

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest, count = self._inputs[len(args) :], len(args) + len(kwargs)
        missing = [v for v in rest if v.name not in kwargs]
        args += tuple(kwargs.pop(v.name) for v in rest if v.name in kwargs)
        if kwargs or len(args) != len(self._inputs):
            names = ", ".join(map(str, self._inputs))
            problem = f"; missing: {', '.join(map(str, missing))}" if missing else ""
            problem += f"; unexpected or repeated: {', '.join(kwargs)}" if kwargs else ""
            raise TypeError(
                f"expected {len(self._inputs)} arguments ({names}), got {count}{problem}"
            )
        return args


def state_names(variables: Sequence[Any]) -> dict[Any, str]:
    """Return a distinct name for each shared variable, its own where that is free."""
    names: dict[Any, str] = {}
    taken: dict[str, int] = {}
    for variable in variables:
        name = stem = variable.name or "shared"
        while name in taken:
            taken[stem] += 1
            name = f"{stem}_{taken[stem]}"
        names[variable], taken[name] = name, 0
    return names


def function(
    inputs: Sequence[Tensor],
    outputs: Any,
    *,
    updates: Mapping[Shared, Any] | None = None,
    checks: bool = True,
    fallback: bool = True,
) -> Function:
    """Compile a native graph.

    `outputs` is a tensor, or a list, tuple or dict of them; a call returns the same structure.
    `updates` gives shared variables their values after each call. ``checks=False`` leaves out
    run-time checks, and ``fallback=False`` refuses Ops that would run as Python code.
    """
    _require_inputs(inputs)
    new_values = {}
    for variable, value in dict(updates or {}).items():
        if not isinstance(variable, Shared):
            raise TypeError(f"only a shared variable can be updated, got {variable!r}")
        new_values[variable] = Conform(variable.type.dtype, len(variable.type.shape))(value)
    flat, structure = jax.tree.flatten(outputs)
    results = [*map(as_tensor, flat), *new_values.values()]
    found = [v for v in leaves(results, inputs) if isinstance(v, Shared)]
    names = state_names(list(dict.fromkeys([*found, *new_values])))
    routine = Routine(
        Graph([*inputs, *names], results),
        cells={name: variable for variable, name in names.items()},
        writes=[names[variable] for variable in new_values],
        checks=checks,
        fallback=fallback,
    )
    return GraphFunction(routine, structure)


def _require_inputs(inputs: Sequence[Tensor]) -> None:
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs must be a list of variables, got {inputs!r}")
    seen = set()
    for variable in inputs:
        plain = isinstance(variable, Tensor) and not isinstance(variable, Constant | Shared)
        if not plain or variable.type is None:
            raise TypeError(f"an input must come from jl.tensor or jl.scalar, got {variable!r}")
        if variable in seen:
            raise ValueError(f"the input {variable!r} is listed twice")
        seen.add(variable)
