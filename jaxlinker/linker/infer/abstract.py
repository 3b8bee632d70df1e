"""A node's types from its lowering, which JAX traces on shapes alone.

Lengths that are not known are tried as symbols and as a few numbers. A length of an output is
static only if all those traces agree on it.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, starmap
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.graph import Graph, Node, Port
from jaxlinker.linker.pad.buckets import PREFIX
from jaxlinker.linker.pad.guards import Guards
from jaxlinker.linker.plan.dialect import NATIVE
from jaxlinker.linker.plan.lower import Options
from jaxlinker.linker.plan.stages import is_small
from jaxlinker.linker.run.linked import LinkContext, LinkedGraph
from jaxlinker.linker.trace.observe import observing
from jaxlinker.linker.trace.settings import lenient
from jaxlinker.linker.trace.trials import REFUSES_A_TRACER
from jaxlinker.linker.upstream import Dim
from jaxlinker.lowering.fallback import dummy, perform
from jaxlinker.lowering.registry import Factory, Lowering, call_factory, is_builtin, pack
from jaxlinker.lowering.scope import Scope, entering
from jaxlinker.lowering.values import Value, to_device
from jaxlinker.ops.inferred import Inferred, Shape, from_layout
from jaxlinker.ops.lifted import Call, Lifted, result_structure

# The errors by which NumPy and JAX refuse a shape or a dtype, and Python a misspelt name.
MISTAKES = (TypeError, ValueError, IndexError, AttributeError, NameError)
_ORDINARY_LENGTH = 12
_DIVISIBLE_LENGTH = 5040
_REMEMBERED = 1024
_Result = tuple[Any, list[Inferred]]  # The structure of what a function returns, and its leaves.
_results: WeakKeyDictionary[Any, dict[object, _Result | None]] = WeakKeyDictionary()


@contextmanager
def as_in_a_call() -> Iterator[None]:
    """Give JAX the settings of a direct call. Naming the CPU spares starting its backends."""
    with jax.enable_x64(True), jax.default_device("cpu"), lenient(False), observing(None):
        with np.errstate(all="ignore"):
            yield


def narrowed(x: Inferred) -> Inferred:
    """Return a type as it is for a caller of ``jax_fn`` who has 64 bits off."""
    with jax.enable_x64(False):
        return replace(x, dtype=jax.dtypes.canonicalize_dtype(x.dtype))


def joined(first: Shape | None, second: Shape | None) -> Shape | None:
    """Return what two shapes have in common."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(n if n == m else None for n, m in zip(first, second))


def by_lowering(
    node: Node, inputs: Sequence[Inferred], run_python: bool = False
) -> list[Inferred] | None:
    """Return the types of a node's outputs, or None if its lowering does not show them."""
    op, factory = node.op, NATIVE.factory(node)
    if isinstance(op, Lifted):
        found = _of_call(op.call, inputs, run_python)
        return found[1] if found and found[0] is not None and found[0] == op.structure else None

    def infer() -> _Result | None:
        if factory is not None:
            lowering = _lowering(factory, node)
        elif run_python and hasattr(op, "perform"):
            lowering = Lowering(
                lambda *xs: pack(perform(node, list(map(np.array, xs)))), eager=True
            )
        else:
            return None
        is_users = factory is None or not is_builtin(factory)
        return _infer(lowering, inputs, run_python, is_users) if lowering else None

    fields = (type(op), *_with_types([*vars(op), *vars(op).values()]))
    found = _remembered(factory, (fields, *inputs, run_python), infer)
    # Anything else, such as a dict, is a value that only the user's own Ops can read.
    if not found or len(found[1]) != len(node.outputs):
        return None
    holder = found[0].node_data()
    is_sequence = holder is not None and issubclass(holder[0], tuple | list)
    return found[1] if holder is None or (is_sequence and len(node.outputs) > 1) else None


def _of_call(call: Call, inputs: Sequence[Inferred], run_python: bool) -> _Result | None:
    key = call.structure, _with_types(call.leaves), *inputs, run_python
    return _remembered(call.function, key, lambda: _infer(Lowering(call), inputs, run_python, True))


@result_structure.register(Call)
def _result_structure(call: Call, inputs: Sequence[Inferred]) -> Any:
    ranked = [replace(x, shape=(None, None)) if x.shape is None else x for x in inputs]
    try:
        found = _of_call(call, ranked, False) or _of_call(call, ranked, True)
    except MISTAKES:  # The node raises it, or leaves it to a call.
        return None
    if found and found[0] is None:
        raise TypeError("a lifted function's number of results must not depend on a length of None")
    return found and found[0]


def _with_types(values: Sequence[object]) -> tuple[object, ...]:
    """Return a part of a key, which tells 1 from 1.0 and True."""
    return (*values, *map(type, jax.tree.leaves(list(values))))


def _remembered(owner: object, key: object, infer: Callable[[], _Result | None]) -> _Result | None:
    """Return ``infer()``, which is kept under `key` for as long as the function `owner` lives."""
    try:
        results = _results.setdefault(owner, {})
        if key in results:
            return results[key]
    except TypeError:  # An array is among the Op's fields, or there is no function.
        return infer()
    if len(results) >= _REMEMBERED:
        results.clear()
    return results.setdefault(key, infer())


def _lowering(factory: Factory, node: Node) -> Lowering | None:
    def link(inputs: Sequence[Port], outputs: Sequence[Port]) -> LinkedGraph:
        return LinkContext(Options(NATIVE)).lowered(Graph(inputs, outputs))

    storage = [[None] for _ in node.outputs]
    try:
        found = call_factory(factory, node.op, node=node, output_storage=storage, link=link)
    except Exception:  # `jl.function` reports it, unless the user registers another first.
        return None
    return found if isinstance(found, Lowering) else Lowering(found) if callable(found) else None


def _infer(
    lowering: Lowering, inputs: Sequence[Inferred], run_python: bool, is_users: bool
) -> _Result | None:
    """Trace a lowering as it declares, then with its small inputs known, and at last run it."""
    positions = range(len(inputs))
    declared = frozenset(i for i in positions if i in lowering.static)
    small = frozenset(i for i in positions if is_users and _is_small(inputs[i]))
    with as_in_a_call():
        for static in dict.fromkeys([declared, declared | small]):
            trial = _Trial(lowering.fn, inputs, static)
            if found := None if lowering.eager else trial.traced():
                return _doubted(found) if is_users and trial.guesses else found
        if mistake := None if lowering.eager else trial.mistake(is_users):
            raise mistake
        return trial.computed() if run_python else None


def _is_small(x: Inferred) -> bool:
    return None not in (x.shape or ()) and is_small(jax.ShapeDtypeStruct(x.shape, x.dtype))


class _Trial:
    """Calls of a function on stand-ins for its inputs, of which those at `static` get values."""

    def __init__(
        self, function: Callable[..., Value], inputs: Sequence[Inferred], static: frozenset[int]
    ) -> None:
        self.function, self.inputs, self.static = function, inputs, static
        lengths = [n for x in inputs for n in x.shape or ()]
        self.n_unknown = lengths.count(None)
        self.fixed = sorted({n for n in lengths if n is not None})
        self.guesses = any(None in (inputs[i].values or [None]) for i in static)

    def traced(self) -> _Result | None:
        """Return what the traces for all lengths have in common, or None if none succeeds."""
        found = self._for_any_lengths() if self.n_unknown else next(self._successes([[]]), None)
        return found and (_forgetting(found) if self.guesses else found)

    def _for_any_lengths(self) -> _Result | None:
        symbols = jax.export.symbolic_shape(", ".join(f"n{i}" for i in range(self.n_unknown)))
        tied, numbers = (
            [symbols[0]] * len(symbols),
            self._tied(_ORDINARY_LENGTH, *self.fixed, 1, _DIVISIBLE_LENGTH),
        )
        found = next(
            chain(
                self._successes([symbols]),
                # If it needs equal lengths, or numbers, a new length may come from that choice.
                (_forgetting(y, self.fixed) for y in self._successes([tied])),
                (_doubted(_forgetting(y)) for y in self._successes(numbers)),
            ),
            None,
        )
        # JAX takes a symbol to be positive, to differ from 1, and to need wide indices.
        others = self._successes(self._tied(0, 1, _ORDINARY_LENGTH))
        return found and functools.reduce(_common, others, found)

    def computed(self) -> _Result | None:
        """Return the dtypes and ranks from runs on dummy values."""
        found = []
        for lengths in self._tied(*self.fixed, 2, 3) if self.n_unknown else [[]]:
            with suppress(Exception):
                found.append(_doubted(_forgetting(self._run(lengths))))
        return functools.reduce(_common, found) if found else None

    def mistake(self, is_users: bool) -> Exception | None:
        """Return the error that the function raises for any lengths and values, if that is sure."""
        example = [_ORDINARY_LENGTH] * self.n_unknown
        error = _error_of(self._trace, example)
        if self.guesses or not isinstance(error, MISTAKES) or isinstance(error, REFUSES_A_TRACER):
            return None
        if self.n_unknown:
            names = [f"{PREFIX}{i}" for i in range(self.n_unknown)]
            guards = Guards(example, names)
            with guards.symbols() as symbols:
                general = _error_of(self._trace, symbols)
            # It must have compared no length. One alone has failed as 0 and as 1 too.
            harmless = {*names, f"{names[0]} - 1", f"- {names[0]} + 1"} if len(names) == 1 else ()
            compared = {*guards.not_negative} - {*names} or {*guards.not_zero} - {*harmless}
            text = re.sub(rf"{PREFIX}\d+", str(_ORDINARY_LENGTH), str(general))
            if compared or text != str(error):
                return None
            error.args = (re.sub(rf"{PREFIX}\d+", "?", str(general)),)
        # Code that fails only on JAX's tracers runs as Python code.
        if is_users and type(_error_of(self._run, example)) is not type(error):
            return None
        return error

    def _tied(self, *lengths: int) -> list[list[int]]:
        return [[n] * self.n_unknown for n in dict.fromkeys(lengths)]

    def _successes(self, tried: Sequence[Sequence[Dim]]) -> Iterator[_Result]:
        for lengths in tried:
            try:
                found = self._trace(lengths)
            except Exception:
                continue
            yield found

    def _layouts(self, lengths: Sequence[Dim]) -> list[jax.ShapeDtypeStruct]:
        rest = iter(lengths)
        return [
            jax.ShapeDtypeStruct(
                [next(rest) if n is None else n for n in x.shape or ()], x.dtype, weak_type=x.weak
            )
            for x in self.inputs
        ]

    def _value(self, position: int, layout: jax.ShapeDtypeStruct) -> np.ndarray:
        if (values := self.inputs[position].values) is None:
            return dummy(layout)
        return np.array([1 if v is None else v for v in values], layout.dtype).reshape(layout.shape)

    def _trace(self, lengths: Sequence[Dim]) -> _Result:
        layouts = dict(enumerate(self._layouts(lengths)))
        known = {i: self._value(i, layouts.pop(i)) for i in self.static}

        def call(traced: dict[int, jax.Array]) -> Value:
            return self.function(*map((traced | known).get, range(len(self.inputs))))

        with entering(Scope()):
            return _types(jax.eval_shape(call, layouts))

    def _run(self, lengths: Sequence[int]) -> _Result:
        values: list[Value] = list(starmap(self._value, enumerate(self._layouts(lengths))))
        for i, x in enumerate(self.inputs):
            if x.weak and x.shape == () and i not in self.static:
                values[i] = values[i].item()
        with entering(Scope(concrete=True)), jax.core.eval_context():
            given = [x if i in self.static else to_device(x) for i, x in enumerate(values)]
            return _types(jax.tree.map(jnp.asarray, self.function(*given)))


def _forgetting(found: _Result, kept: Sequence[int] = ()) -> _Result:
    """Return a result in which only the lengths `kept` are still static."""
    shapes = [y.shape and tuple(n if n in kept else None for n in y.shape) for y in found[1]]
    return found[0], [replace(y, shape=shape) for y, shape in zip(found[1], shapes)]


def _doubted(found: _Result) -> _Result:
    return found[0], [replace(y, doubtful=True) for y in found[1]]


def _types(results: object) -> _Result:
    leaves, structure = jax.tree.flatten(results)
    return structure, list(map(from_layout, leaves))


def _common(first: _Result, second: _Result) -> _Result:
    """Return what two results share, in the dtypes of the second."""
    if first[0] is None or first[0] != second[0]:
        return None, []
    pairs = zip(first[1], second[1])
    return first[0], [
        replace(b, shape=joined(a.shape, b.shape), doubtful=a.doubtful) for a, b in pairs
    ]


def _error_of(call: Callable[[Any], object], lengths: Sequence[Dim]) -> Exception | None:
    try:
        call(lengths)
    except Exception as error:
        return error
    return None
