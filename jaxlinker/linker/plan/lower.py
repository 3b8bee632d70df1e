"""From a graph to a program: each node finds its lowering."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxlinker.errors import FallbackWarning, MissingInputError, warn
from jaxlinker.graph import Graph, Node, Port, toposort
from jaxlinker.linker.plan.describe import describe, located
from jaxlinker.linker.plan.dialect import Dialect
from jaxlinker.linker.plan.program import Program, Step
from jaxlinker.lowering.fallback import fallback
from jaxlinker.lowering.registry import (
    Factory,
    Link,
    Linked,
    Lowering,
    call_factory,
    is_builtin,
    unsupported,
)
from jaxlinker.lowering.values import Value
from jaxlinker.ops.lifted import Lifted
from jaxlinker.pickles import Portable

_WIDE_DTYPES = ("float64", "complex128")
_INTERNED_BYTES = 1 << 12


@dataclass(frozen=True)
class Chunked:
    """How to pad a graph that is called many times in a row for one result.

    No size but the first gets an exact program, so all those calls run the same one. If a length is
    expected to be `changing`, even the first call is padded wherever that occurs.
    """

    changing: int | None = None


@dataclass(frozen=True)
class Varying(Portable):
    """How to pad a graph whose sizes are known to vary: from the first call on, in wide buckets.

    `names` has a name for each axis of an input, or for the value of a scalar. Sizes of one name
    are equal, and None is fixed. Each call reads `weights` elements, whatever the sizes.
    """

    names: Mapping[Port, Sequence[str | None]]
    weights: int


@dataclass(frozen=True)
class Options:
    """What the user chose: the front end, and the keywords of `jl.function`."""

    dialect: Dialect
    checks: bool = True
    fallback: bool = True
    pad: bool | Chunked | Varying = True


@dataclass
class Findings:
    """What lowering has found in one graph and in those inside it.

    `wide` describes a value that 32-bit JAX would narrow, if there is one. `fallbacks` holds the
    nodes that run as Python code, `missing` those that cannot run, and `arrays` small constants.
    """

    wide: str | None = None
    fallbacks: list[Node] = field(default_factory=list)
    missing: list[Node] = field(default_factory=list)
    arrays: dict[object, np.ndarray] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def note_dtype(self, dtype: object, what: object) -> None:
        if self.wide is None and dtype is not None and str(dtype) in _WIDE_DTYPES:
            self.wide = f"{what} is {dtype}"

    def interned(self, value: Value) -> Value:
        """Return one object for equal arrays. JAX's program, a cache key, tells two apart."""
        if type(value) is not np.ndarray or value.nbytes > _INTERNED_BYTES:
            return value
        return self.arrays.setdefault((value.shape, value.dtype, value.tobytes()), value)

    def report(self, options: Options) -> None:
        """Raise one error for all Ops that cannot run, and warn of new Python fallbacks."""
        refused = [] if options.fallback else self.fallbacks
        if self.missing or refused:
            reason = "no lowering (and fallback=False)" if refused else "no lowering"
            raise unsupported([node.op for node in (*self.missing, *refused)], reason)
        self.warn_of(self.fallbacks, options, "No lowering, so Python code runs on the host for")

    def warn_of(self, nodes: Sequence[Node], options: Options, message: str) -> None:
        if names := set(map(options.dialect.name, nodes)) - self._warned:
            self._warned |= names
            warn(f"{message}: {', '.join(sorted(names))}", FallbackWarning)


def lower(
    graph: Graph, options: Options, findings: Findings, link: Callable[[Program], Linked]
) -> Program:
    """Return a graph as a program. `link` makes a function of the program of an inner graph."""
    dialect = options.dialect
    slots = {variable: slot for slot, variable in enumerate(graph.inputs)}
    constants: dict[int, Value] = {}
    scalars: dict[str, int] = {}
    seen: dict[object, Step] = {}
    steps, n_slots = [], len(graph.inputs)
    for variable in graph.inputs:
        findings.note_dtype(dialect.dtype(variable), f"the input {variable}")

    def slot_of(variable: Port, reader: Node | None) -> int:
        nonlocal n_slots
        if variable not in slots:
            if not dialect.is_constant(variable):
                where = "" if reader is None else "\n" + describe(dialect, reader)
                raise MissingInputError(f"{variable} is needed but is not among the inputs{where}")
            value = findings.interned(dialect.constant(variable))
            findings.note_dtype(dialect.dtype(variable), "a constant")
            is_number = type(value) in (bool, int, float)
            slots[variable] = scalars.setdefault(repr(value), n_slots) if is_number else n_slots
            constants[slots[variable]] = value
            n_slots += 1
        return slots[variable]

    for node in toposort(graph.outputs, graph.inputs):
        read = tuple(slot_of(variable, node) for variable in node.inputs)
        step = lower_node(node, read, n_slots, options, findings, link)
        n_slots += len(node.outputs)
        # Masked values combine only if they share a mask, so equal nodes are merged.
        same = seen.setdefault((node.op, read), step) if step.lowering.masked else step
        if same is step or same.dtypes != step.dtypes:
            same = step
            steps.append(step)
        for variable, slot in zip(node.outputs, same.outputs):
            slots.setdefault(variable, slot)
    results = tuple(slot_of(variable, None) for variable in graph.outputs)
    return Program(dialect, tuple(graph.inputs), constants, tuple(steps), results, n_slots)


def lower_node(
    node: Node,
    inputs: tuple[int, ...],
    first_output: int,
    options: Options,
    findings: Findings,
    link: Callable[[Program], Linked],
) -> Step:
    """Return the step of a node that reads the slots `inputs`."""
    dialect = options.dialect
    has_inner_graph = finished = False

    def link_inner(inputs: Sequence[Port], outputs: Sequence[Port]) -> Linked:
        nonlocal has_inner_graph
        has_inner_graph = True
        program = lower(Graph(inputs, outputs), options, findings, link)
        if finished:  # A gradient is linked only once it is asked for.
            findings.report(options)
        return link(program)

    factory = dialect.factory(node)
    with located(dialect, node):
        found = None if factory is None else _call(factory, node, link_inner)
        ours = found is not None and factory is not None and is_builtin(factory)
        ours = ours and not isinstance(node.op, Lifted)
        if found is None and (code := dialect.python_code(node, link_inner)) is not None:
            found = fallback(code)
    finished = True
    if found is None:  # Lowering goes on, so that all such Ops are reported at once.
        findings.missing.append(node)
        found = Lowering(NotImplementedError)
    lowering = found if isinstance(found, Lowering) else Lowering(found)
    if lowering.fallback:
        findings.fallbacks.append(node)
    dtypes = tuple(map(dialect.dtype, node.outputs))
    for dtype in (*dtypes, getattr(node.op, "dtype", None)):
        findings.note_dtype(dtype, node.op)

    def positions(declared: Collection[int]) -> frozenset[int]:
        return frozenset(i for i in range(len(inputs)) if i in declared)

    plain = ours and not (has_inner_graph or lowering.shape_only or lowering.fallback)
    return Step(
        node,
        lowering,
        inputs,
        tuple(range(first_output, first_output + len(dtypes))),
        dtypes,
        static=positions(lowering.static),
        wanted=positions(lowering.wanted),
        eager=lowering.eager,
        declared=ours or isinstance(found, Lowering),
        has_inner_graph=has_inner_graph,
        reference=dialect.reference(node) if plain else None,
    )


def _call(factory: Factory, node: Node, link: Link) -> Callable[..., Value] | None:
    """Return a node's function. One of our factories declines a node with NotImplemented."""
    storage = [[None] for _ in node.outputs]
    found = call_factory(factory, node.op, node=node, output_storage=storage, link=link)
    if found is NotImplemented:
        return None
    if not callable(found):
        raise TypeError(f"a lowering must return a function of arrays, got {found!r}")
    return found
