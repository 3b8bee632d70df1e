"""From an ExportedProgram to a graph of native Ops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import jax
import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from jaxlinker import ops, released
from jaxlinker.graph import Graph, TensorType
from jaxlinker.linker.plan.lower import Varying
from jaxlinker.lowering.values import Array
from jaxlinker.ops import Tensor
from jaxlinker.ops.gradients import RefuseGradient
from jaxlinker.ops.inferred import inferring
from jaxlinker.pickles import Portable
from jaxlinker.torch import upstream
from jaxlinker.torch.capture import caches
from jaxlinker.torch.capture.backward import no_gradient_message
from jaxlinker.torch.capture.decompose import functional
from jaxlinker.torch.capture.graphs import arg, inputs_of, size_names, user_inputs
from jaxlinker.torch.capture.marks import NOTES, Notes
from jaxlinker.torch.run.arguments import FlatCall, MemoryLayout
from jaxlinker.torch.run.state import Slot, State
from jaxlinker.torch.run.stateful import Settings, TorchGraph
from jaxlinker.torch.run.tensors import borrow, from_numpy
from jaxlinker.torch.run.trees import Structure
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import recording
from jaxlinker.torch.translate.translations.views import base_of
from jaxlinker.torch.translate.tuning import Layers
from jaxlinker.torch.translate.walk import Walker, constant


@dataclass(frozen=True)
class Translated(Portable):
    """A program's native graph, and how its inputs and outputs map to the leaves of a call."""

    pickled_as = "translated program"

    stateful: TorchGraph
    # The positions of the arguments that are inputs of the graph. The others are baked in.
    passed: list[int]
    # The leaves of the results, with Ellipsis for each that the graph computes.
    leaves: list[object]
    structure: Structure
    layouts: dict[int, MemoryLayout]  # By the position of the argument.
    # The lengths that depend on data, and the programs for when one is 0 or 1, by number and value.
    lengths: list[Tensor]
    variants: dict[tuple[int, int], Translated] = field(default_factory=dict)
    is_open: bool = False  # It has dynamic sizes.
    is_last_resort: bool = False  # It replaces a program that failed its audit.
    has_rules: bool = False  # Its markers refer to Python objects, as in `Notes.rules`.
    # The positions of the arguments that it writes to. Their new values are the last outputs.
    written: list[int] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    # For each kind of call that was audited, what differed from eager mode, or None.
    audits: dict[Hashable, str | None] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        """Forget the passed audits: where a pickle is opened, the module's code may differ."""
        return vars(self) | {"audits": {kind: text for kind, text in self.audits.items() if text}}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(released.translated_program(state))

    def arguments(self, call: FlatCall) -> list[Array]:
        """Return the graph's inputs for a call, without the state."""
        for position, layout in self.layouts.items():
            layout.require(call.leaves[position], call.label(position))
        for position in self.written:
            _require_own_memory(call, position)
        return [_as_array(call.leaves[position]) for position in self.passed]

    def write_back(self, call: FlatCall, outputs: list[jax.Array]) -> None:
        """Change the tensors among the arguments as eager does. Arrays stay as they are."""
        for position, value in zip(self.written, outputs[-len(self.written) :]):
            if isinstance(tensor := call.leaves[position], torch.Tensor):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(from_numpy(value))

    @cached_property
    def _measures(self) -> list[TorchGraph]:
        inputs, cells = self.stateful.graph.inputs, self.stateful.cells
        return [TorchGraph(Graph(inputs, [n]), cells, checks=False) for n in self.lengths]

    def short_length(self, arguments: list[Array], start: int) -> tuple[int, int] | None:
        """Return the number and value of a call's first length of 0 or 1, from `start` on."""
        for number, measure in enumerate(self._measures[start:], start):
            if (length := int(measure.call(arguments)[0])) < 2:
                return number, length
        return None

    def results(self, outputs: Iterator[object]) -> list[object]:
        """Return the leaves of the results. This consumes as many `outputs` as they need."""
        return [next(outputs) if x is ... else x for x in self.leaves]

    def restructure(self, outputs: Sequence[object]) -> object:
        return self.structure.build(self.results(iter(outputs)))


def _as_array(value: torch.Tensor | Array | int) -> Array:
    if isinstance(value, torch.Tensor):
        return borrow(value)
    return np.asarray(value) if isinstance(value, int) else value


def _require_own_memory(call: FlatCall, position: int) -> None:
    """Raise if a write to an argument would show in another, which the program would miss."""
    if not isinstance(x := call.leaves[position], torch.Tensor):
        return
    for other, y in enumerate(call.leaves):
        if isinstance(y, torch.Tensor) and y is not x and _overlap(x, y):
            raise NotImplementedError(
                f"the module writes to {call.label(position)}, which shares its memory with "
                f'{call.label(other)}: pass a clone, or use torch.compile(backend="jaxlinker")'
            )


def _overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    if x.untyped_storage().data_ptr() != y.untyped_storage().data_ptr():
        return False
    return not x.is_cpu or np.shares_memory(borrow(x), borrow(y))


def _variable(name: str, slot: Slot) -> Tensor:
    if slot.order is None:
        return Tensor(slot.type, name)
    variable = ops.transpose(Tensor(name=name), np.argsort(slot.order).tolist())
    variable.type, variable.name = slot.type, name
    return variable


@inferring("off")  # PyTorch has checked the program, and gives its types.
def translate(
    program: ExportedProgram,
    state: State,
    options: Settings,
    name_of: Callable[[torch.Tensor], str | None] = lambda tensor: None,
    is_open: bool = False,
) -> Translated:
    """Translate and link a program whose parameters and buffers are in `state`.

    `name_of` recognizes those of them that the program holds as constants. If it `is_open`, its
    dynamic sizes are known to vary.
    """
    # Decomposing copies the constants that need gradients.
    known = {target: name_of(tensor) for target, tensor in program.constants.items()}
    layouts = _layouts(program)
    notes = program.graph_module.meta.get(NOTES) or Notes()
    # A buffer that an eager call has made or grown since is a cache, and no part of the state.
    others = {name: x for name, x in program.named_buffers() if not state.has(name, x)}
    names = {name: first for name, first in state.names.items() if name not in others}
    program = functional(program, names)
    signature = program.graph_signature
    values: list[object] = []
    arguments: list[Any] = []
    variables: dict[str, Tensor] = {}
    for spec, node in inputs_of(program):
        target = known.get(spec.target) or spec.target
        if spec.kind is InputKind.USER_INPUT:
            declared = types.type_of(node.meta.get("val"))
            baked = getattr(spec.arg, "value", None)
            arguments.append(Tensor(declared, node.name) if declared else baked)
            values.append(arguments[-1])
        elif target in others:
            values.append(constant(others[target]))
        elif target in names:
            name = names[target]
            if name not in variables:
                variables[name] = _variable(name, state.slots[name])
            values.append(variables[name])
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            values.append(constant(program.constants[target]))
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            raise NotImplementedError(f"{target!r} is not a plain tensor of the compiled module")
        else:
            values.append(None)  # A token or a script object, which no translation reads.

    walker = Walker(options.fallback, notes.rules)
    with recording(Tensor(name=state.key_name)) as effects:
        results = walker.run(program.graph_module, *values)
    walker.report()

    leaves: list[object] = []
    updates: dict[str, Tensor] = {}
    written: dict[int, Tensor] = {}
    given = [spec.arg.name for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
    in_caches = caches.positions_inside(program.call_spec.in_spec)
    ends = list(zip(signature.output_specs, arg(program.graph.output_node())))
    returned = {_copied(node) for spec, node in ends if spec.kind is OutputKind.USER_OUTPUT}
    for (spec, node), value in zip(ends, results):
        if notes.dropped and isinstance(value, Tensor):
            refusing = RefuseGradient(no_gradient_message(notes.dropped))(value)
            value = types.with_type(refusing, cast(TensorType, value.type), fresh=True)
        if spec.kind is OutputKind.USER_OUTPUT:
            leaves.append(value)
        elif spec.kind is OutputKind.USER_INPUT_MUTATION:
            if (position := given.index(spec.target)) not in in_caches:
                written[position] = types.with_type(value, arguments[position].type)
            elif _copied(node) not in returned:
                raise caches.not_returned(in_caches[position])
        elif spec.kind is not OutputKind.TOKEN:
            if spec.target not in names:
                message = f"the program changes {spec.target!r}: register it as a buffer"
                raise NotImplementedError(message)
            name = names[spec.target]
            updates[name] = types.with_type(value, state.slots[name].type)
    if effects.draws:
        state.add_key()
        variables[state.key_name], updates[state.key_name] = effects.key, effects.next_key()

    passed = [i for i, value in enumerate(arguments) if isinstance(value, Tensor)]
    computed = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    inputs = [*(arguments[i] for i in passed), *variables.values()]
    graph = Graph(
        inputs, effects.with_assertions([*computed, *written.values(), *updates.values()])
    )
    cells = {name: state.slots[name] for name in variables}
    pad: bool | Varying = options.pad
    if pad and is_open:
        names_of = [size_names(node.meta.get("val")) for node in user_inputs(program)]
        pad = Varying({arguments[i]: names_of[i] for i in passed}, weights=0)
    stateful = TorchGraph(graph, cells, list(updates), Layers(), options.checks, pad=pad)
    template = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    structure = Structure(program.call_spec.out_spec)
    parts = stateful, passed, template, structure, layouts, effects.lengths
    has_rules, notes = bool(notes.rules), replace(notes, rules=[])
    return Translated(
        *parts, is_open=is_open, has_rules=has_rules, written=list(written), notes=notes
    )


def _copied(node: Any) -> object:
    """Return the node whose value a result has."""
    while getattr(node, "target", None) is torch.ops.aten.copy.default:
        node = node.args[1]
    return node


def _layouts(program: ExportedProgram) -> dict[int, MemoryLayout]:
    """Return the layouts of the arguments whose memory the user's own code addresses."""
    arguments = user_inputs(program)
    layouts: dict[int, MemoryLayout] = {}
    for node in program.graph.nodes:
        if str(node.target).startswith("aten.as_strided") and base_of(node.args[0]) in arguments:
            base = base_of(node.args[0])
            position, layout = arguments.index(base), MemoryLayout.of(base.meta["val"])
            has_all = len(node.args) >= len(upstream.schema(node.target).arguments)
            if has_all and node.args[-1] is not None:  # It gives ``storage_offset``.
                layouts[position] = layout
            else:
                layouts.setdefault(position, layout._replace(offset=None))
    return layouts
