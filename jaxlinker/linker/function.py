"""Function, which users call."""

import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
from jax.tree_util import PyTreeDef

from jaxlinker.graph import Port
from jaxlinker.linker.compile import process
from jaxlinker.linker.compile.signature import Signature, array_signature
from jaxlinker.linker.explain.explanation import Explanation
from jaxlinker.linker.explain.survey import survey
from jaxlinker.linker.export.axes import Axes, GivenArguments, open_axes
from jaxlinker.linker.export.save import Opened, Variant, save
from jaxlinker.linker.export.trees import numbered
from jaxlinker.linker.run.edits import edits_at_once
from jaxlinker.linker.run.history import History
from jaxlinker.linker.run.linked import CACHED_STAGES
from jaxlinker.linker.run.stateful import Cell, StatefulGraph, store
from jaxlinker.linker.trace.settings import are_strict, lenient
from jaxlinker.lowering.values import Value, is_traced
from jaxlinker.ops.arguments import coerce
from jaxlinker.ops.base import Tensor
from jaxlinker.ops.printing import listing
from jaxlinker.pickles import Portable
from jaxlinker.released import with_current_fields

P = TypeVar("P", bound=Port)


class Bound(NamedTuple):
    """One call's graph, its flat arguments, and what gives flat outputs their structure."""

    stateful: StatefulGraph
    arguments: list[Value]
    restructure: Callable[[list[Value]], object]


class Function(Portable):
    """A compiled graph, which you call with arrays.

    `jl.function`, `jl.load`, `jaxlinker.pytensor.link` and `jaxlinker.torch.compile` return one.
    Call it directly to get results, or give `jax_fn` or `apply` to JAX's transformations.
    """

    # The names that `apply` accepts in a state, and ignores.
    _spare_entries: tuple[str, ...] = ()
    _was_traced = False

    # A front end subclasses this with its own `_bind`.
    def __init__(self, cells: Mapping[str, Cell]) -> None:
        self._cells = dict(cells)
        self._lock = threading.RLock()

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Bound:
        """Check and flatten the arguments of a call. They may hold tracers."""
        raise NotImplementedError

    def _arguments_as_given(
        self, args: tuple[object, ...], kwargs: dict[str, object], flat: list[Value]
    ) -> GivenArguments:
        """For `export`: a call's arguments, with `flat` in place of those that `_bind` returns."""
        raise NotImplementedError

    def _results_as_given(
        self, args: tuple[object, ...], kwargs: dict[str, object], flat: list[Value]
    ) -> object:
        """For `export`: a call's results, with `flat` in place of their arrays."""
        return self._bind(args, kwargs).restructure(flat)

    def _with_open_axes(
        self, args: tuple[object, ...], kwargs: dict[str, object], axes: Axes
    ) -> Opened:
        """For `export`: the graphs with which these axes may have any length."""
        stateful, arguments, _ = self._bind(args, kwargs)
        results = partial(self._results_as_given, args, kwargs)
        return Opened(
            [Variant(stateful, arguments, results, dict.fromkeys(axes.values(), (1, None)))]
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(with_current_fields(state), _lock=threading.RLock())

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Check the arguments, run the graph, and store the new state.

        Such a *direct call* runs with 64-bit types, whatever JAX's setting is, and raises if a
        run-time check fails. With traced arguments, as under `jax.jit`, it is the same as `jax_fn`.

        An array is cast to the dtype of its input if no value can change, and refused otherwise: a
        `float64` array does not pass for `float32`. Python numbers and lists may also be rounded to
        a narrower float.

        Args:
            *args: The inputs, by position.
            **kwargs: The inputs, by name.

        Returns:
            JAX arrays, in the structure of the graph's outputs.

        Examples:
            >>> x = jl.tensor("x", "float32", (None,))
            >>> f = jl.function([x], {"total": x.sum()})
            >>> f(x=[1, 2, 3])
            {'total': Array(6., dtype=float32)}
        """
        if process.forked:
            raise process.fork_error()
        if is_traced((args, kwargs)):
            self._was_traced = True
            return self._with_current_state(*args, **kwargs)
        if are_strict():
            with lenient():
                return self(*args, **kwargs)
        with jax.enable_x64(True):
            stateful, arguments, restructure = self._bind(args, kwargs)
        with self._lock if stateful.writes else nullcontext():
            return restructure(stateful.call(arguments))

    @property
    def state(self) -> dict[str, Value]:
        """The shared variables, parameters and random keys, as a dict by name.

        Each read gives a new dict, so `f.state[name] = x` raises `TypeError`. Assign a dict
        instead: that replaces the entries that it has, and keeps the others.

        Examples:
            >>> scale, shift = jl.shared(2.0, "scale"), jl.shared(1.0, "shift")
            >>> x = jl.scalar("x")
            >>> f = jl.function([x], scale * x + shift)
            >>> f.state = {"scale": 10.0}
            >>> print(f(3.0), f.state["shift"])
            31.0 1.0
        """
        caller = sys._getframe(1)
        if edits_at_once(caller.f_code, caller.f_lasti):
            raise TypeError("f.state is a copy, whose edit would be lost: f.state = {name: value}")
        return self._current_state()

    @state.setter
    def state(self, values: Mapping[str, Value]) -> None:
        self._require_known(values)
        with self._lock:
            store(self._cells, values, self._current_state())
            if self._was_traced:  # Even a new ``jax.jit(f)`` would find the trace of the old state.
                self._was_traced = False
                jax.jit(self).clear_cache()  # type: ignore[attr-defined]

    def _current_state(self) -> dict[str, Value]:
        with self._lock:
            return {name: cell.get_value() for name, cell in self._cells.items()}

    def _require_known(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self._cells]:
            raise KeyError(f"the state has no {unknown}; it has {list(self._cells)}")

    def apply(
        self, state: Mapping[str, Value], /, *args: object, **kwargs: object
    ) -> tuple[Any, dict[str, Value]]:
        """Run the graph as a pure function of a state and the arguments.

        This is `jax_fn` with explicit state. Use it for gradients with respect to parameters, or to
        carry updates through `jax.jit`. It does not change `f.state`.

        Args:
            state: A dict with the names, shapes and dtypes of `f.state`. All three are checked.
            *args: The inputs, by position.
            **kwargs: The inputs, by name.

        Returns:
            The pair `(outputs, new_state)`.

        Examples:
            >>> total, x = jl.shared(np.float32(1), "total"), jl.scalar("x", "float32")
            >>> f = jl.function([x], total * x, updates={total: total + x})
            >>> y, state = jax.jit(f.apply)(f.state, 5.0)
            >>> print(y, state["total"], f.state["total"])
            5.0 6.0 1.0
        """
        stateful, arguments, restructure = self._bind(args, kwargs)
        self._require_known(name for name in state if name not in self._spare_entries)
        outputs, new_state = stateful.apply(state, arguments)
        return restructure(outputs), new_state

    @property
    def jax_fn(self) -> Callable[..., Any]:
        """The graph as a pure function, for `jax.jit`, `jax.grad` and `jax.vmap`.

        It takes the arguments of a direct call, reads the current state and changes none. It has
        64-bit types only if its caller has turned them on. Under `jax.jit` or `jax.vmap`, only
        [`checkify`](explain.md#checks-under-jaxjit) sees its run-time checks.

        Examples:
            >>> x = jl.tensor("x", "float32", (None,))
            >>> f = jl.function([x], (x**2).sum())
            >>> jax.jit(jax.grad(f.jax_fn))(jnp.array([1.0, 2.0]))
            Array([2., 4.], dtype=float32)
        """
        # A new object, or JAX would find the trace of an earlier one, with the state of that time.
        return partial(self._with_current_state)

    def _with_current_state(self, /, *args: object, **kwargs: object) -> Any:
        return self.apply(self._current_state(), *args, **kwargs)[0]

    def explain(self, /, *args: object, **kwargs: object) -> Explanation:
        """Report how a call is compiled, and what caused earlier compilations.

        It compiles and runs the call separately from other calls, and changes no state.
        [See inside a function](explain.md) tells how to read the report.

        Args:
            *args: The inputs of the call, by position.
            **kwargs: The inputs of the call, by name.

        Returns:
            The report, to print or to save as a picture.

        Examples:
            >>> n = jl.scalar("n", "int64")
            >>> print(jl.function([n], jl.eye(n).sum()).explain(3))
            2 nodes in 1 stage, 1 compile-time value, ...
        """
        with lenient(search=False):
            with jax.enable_x64(True):
                stateful, arguments, _ = self._bind(args, kwargs)
            state = self._current_state()
            values = [*arguments, *(state[name] for name in stateful.cells)]
            return Explanation(survey(stateful, values, len(arguments), self._history(stateful)))

    def _history(self, stateful: StatefulGraph) -> History:
        return stateful.history

    def export(
        self,
        path: str | os.PathLike[str],
        /,
        *args: object,
        symbolic_batch: bool | Sequence[int | str] = False,
        symbolic_axes: Mapping[int | str, Mapping[int, str]] | None = None,
        platforms: str | Sequence[str] | None = None,
        **kwargs: object,
    ) -> None:
        """Write the compiled program and the current state to a file, for `jl.load`.

        The file accepts the dtypes and shapes of the example arguments, except along the axes that
        you leave open. This needs the extra `export`. See [Export and load](export.md).

        Args:
            path: The file to write.
            *args: Example inputs, by position.
            symbolic_batch: `True` lets the first axis of every array argument have any length,
                the same for all. A list of positions or names does so for those arguments only.
            symbolic_axes: Other axes that may have any length, by argument, as in
                `{"ids": {0: "batch", 1: "length"}}`. Axes of one name have one length.
            platforms: Where the file must run: some of `"cpu"`, `"cuda"`, `"rocm"` and `"tpu"`. By
                default the CPU, CUDA and the current platform, as far as JAX can lower for them.
            **kwargs: Example inputs, by name.

        Raises:
            ExportError: A file cannot hold the program, for example because an Op runs as Python
                code.

        Examples:
            >>> x = jl.tensor("x", "float64", (None,))
            >>> jl.function([x], x.sum()).export("sum.jlx", np.ones(2), symbolic_batch=True)
            >>> print(jl.load("sum.jlx")(np.ones(5)))
            5.0
        """
        with jax.enable_x64(True), jax.core.eval_context(), lenient(search=False):
            stateful, arguments, _ = self._bind(args, kwargs)
            given = self._arguments_as_given(args, kwargs, numbered(arguments))
            labels, static = stateful.graph.inputs, stateful.linked.wanted
            axes = open_axes(arguments, labels, static, given, symbolic_batch, symbolic_axes or {})
            if axes:
                opened = self._with_open_axes(args, kwargs, axes)
            else:
                results = partial(self._results_as_given, args, kwargs)
                opened = Opened([Variant(stateful, arguments, results, {})])
            save(opened, self._current_state(), given, axes, Path(path), platforms)


class GraphFunction(Function):
    """A function of one graph, whose arguments go by position or by the names of its inputs."""

    pickled_as = "native function"

    def __init__(self, stateful: StatefulGraph, structure: PyTreeDef) -> None:
        super().__init__(stateful.cells)
        self._stateful = stateful
        self._structure = structure
        self._inputs = stateful.graph.inputs[: len(stateful.graph.inputs) - len(stateful.cells)]
        self._checked: set[Signature] = set()
        self._labels = [argument_label(i, v) for i, v in enumerate(self._inputs)]

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._stateful, self._structure)

    def __str__(self) -> str:
        graph = self._stateful.graph
        is_native = all(isinstance(v, Tensor) for v in graph.outputs)
        return listing(graph.outputs, graph.inputs) if is_native else repr(self)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        # Checking arguments costs as much as a small call, so each signature is checked only once.
        key = array_signature(args)
        if kwargs or key not in self._checked or (self._cells and are_strict()):
            return super().__call__(*args, **kwargs)
        stateful = self._stateful
        if not stateful.cells:
            return self._restructure(stateful.run(args, False, key))
        with self._lock if stateful.writes else nullcontext():
            return self._restructure(stateful.call(args))

    @cached_property
    def _restructure(self) -> Callable[[list[Value]], object]:
        return self._structure.unflatten

    def _coerce(self, value: object, variable: Any, label: str) -> Value:
        return coerce(value, variable.type, label)

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Bound:
        if kwargs or len(args) != len(self._inputs):
            args = by_position([v.name for v in self._inputs], args, kwargs)
        arguments = list(map(self._coerce, args, self._inputs, self._labels))
        key = array_signature(args)
        if jax.enable_x64.value and all(key) and all(map(operator.is_, args, arguments)):
            if len(self._checked) > CACHED_STAGES:
                self._checked.clear()
            self._checked.add(key)
        return Bound(self._stateful, arguments, self._restructure)

    def _arguments_as_given(
        self, args: object, kwargs: object, flat: list[Value]
    ) -> GivenArguments:
        return tuple(flat), {}, [variable.name for variable in self._inputs]

    def _results_as_given(self, args: object, kwargs: object, flat: list[Value]) -> object:
        return self._structure.unflatten(flat)


def argument_label(position: int, variable: Port) -> str:
    return f"argument {position}" + (f" ({variable.name!r})" if variable.name else "")


def by_position(
    names: Sequence[str | None], args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[object, ...]:
    """Return the arguments of a call in the order of their `names`, or say which do not fit."""
    labels = [name or f"argument {i}" for i, name in enumerate(names)]
    rest, left = range(len(args), len(names)), dict(kwargs)
    missing = [labels[i] for i in rest if names[i] not in left]
    values = (*args, *(left.pop(name) for name in names[len(args) :] if name and name in left))
    if left or len(values) != len(names):
        problem = f"; missing: {', '.join(missing)}" if missing else ""
        problem += f"; unexpected or repeated: {', '.join(left)}" if left else ""
        raise TypeError(
            f"expected {len(names)} arguments ({', '.join(labels)}), "
            f"got {len(args) + len(kwargs)}{problem}"
        )
    return values


def state_names(variables: Sequence[P]) -> dict[P, str]:
    """Return a distinct name for each shared variable, its own where that is free."""
    names: dict[P, str] = {}
    taken: dict[str, int] = {}
    for variable in variables:
        name = stem = variable.name or "shared"
        while name in taken:
            taken[stem] += 1
            name = f"{stem}_{taken[stem]}"
        names[variable], taken[name] = name, 0
    return names
