"""A forward or backward pass of AOTAutograd, as a function of tensors and Python numbers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.fx import GraphModule, Node

from jaxlinker import ops
from jaxlinker.graph import Graph, Port
from jaxlinker.linker.plan.lower import Varying
from jaxlinker.lowering.values import Array
from jaxlinker.ops import Tensor
from jaxlinker.ops.inferred import inferring
from jaxlinker.torch.capture.graphs import arg, placeholders, size_names
from jaxlinker.torch.run.aliases import Aliases
from jaxlinker.torch.run.aligned import align
from jaxlinker.torch.run.state import KEY, key_from
from jaxlinker.torch.run.stateful import Settings, TorchGraph
from jaxlinker.torch.run.tensors import borrow, to_torch
from jaxlinker.torch.translate.effects import recording
from jaxlinker.torch.translate.translations.views import base_of
from jaxlinker.torch.translate.tuning import CHANNELS_LAST, Layers
from jaxlinker.torch.translate.types import type_of
from jaxlinker.torch.translate.walk import Walker

aten = torch.ops.aten
# The key in an output node's `meta` for the number of results, without those saved for backward.
USER_OUTPUTS = "jaxlinker_user_outputs"
# Makes one result from a call's arguments and the outputs of its graph.
Maker = Callable[[Sequence[Any], list[jax.Array]], object]
# How to write to an argument, and its position.
Write = tuple[Callable[..., None], int]
# The value of a token, which orders effects and arrives as None.
_TOKEN = np.zeros(0, "float32")


def _copy(target: torch.Tensor, value: torch.Tensor) -> None:
    target.data.copy_(value)  # AOTAutograd itself bumps the version counter where needed.


def _assign(target: torch.Tensor, value: torch.Tensor) -> None:
    target.data = value


# The operators with which a pass ends by changing its arguments. The last needs PyTorch 2.14.
_WRITES = {
    "aten.copy_.default": _copy,
    "aten.set_.source_Tensor": _assign,
    "aten.shallow_copy_data_.default": _assign,
}


def _memory_order(node: Node, as_in_eager: bool = False) -> list[int] | None:
    """Return a tensor's axes by decreasing stride, or None if they are in that order already."""
    example = node.meta["val"]
    if not isinstance(example, torch.Tensor):
        return None
    if CHANNELS_LAST in node.meta and not as_in_eager:
        return [0, *range(2, example.ndim), 1]
    strides = [n if isinstance(n, int) else n.node.hint for n in example.stride()]
    if None in strides or 0 in strides:
        return None
    order = sorted(range(example.ndim), key=lambda axis: -strides[axis])
    return None if order == sorted(order) else order


def _functional(module: GraphModule) -> tuple[GraphModule, list[Write]]:
    """Return a copy that appends to its results what it would write, and the writes to make."""
    graph = torch.fx.Graph()
    end = graph.output(graph.graph_copy(module.graph, {}))
    inputs = graph.find_nodes(op="placeholder")
    writes: list[Write] = []
    for node in list(graph.nodes):
        if (write := _WRITES.get(str(node.target))) and node.args[0] in inputs:
            writes.append((write, inputs.index(node.args[0])))
            node.replace_all_uses_with(node.args[1])
            end.args = ([*arg(end), node.args[1]],)
            graph.erase_node(node)
    return GraphModule(module, graph), writes


def _arguments(
    module: GraphModule, descriptions: Sequence[object], writes: list[Write]
) -> dict[Node, int]:
    """Return the positions of the placeholders, and of the results that are copied into them.

    Those are the `writes`, and the ones that AOTAutograd makes itself, named in its `descriptions`.
    """
    nodes, ends = placeholders(module), arg(module.graph.output_node())
    positions = {node.meta.get("desc"): i for i, node in enumerate(nodes)}
    copied = [(y, i) for y, (write, i) in zip(ends[::-1], writes[::-1]) if write is _copy]
    for y, description in zip(ends, descriptions):
        if hasattr(description, "mutated_input") and description.mutated_input in positions:
            copied.append((y, positions[description.mutated_input]))

    def layout(node: Node) -> object:
        return str(node.meta["val"].shape), _memory_order(node)

    new = {y: i for y, i in copied if base_of(y) not in nodes and layout(y) == layout(nodes[i])}
    return new | {node: i for i, node in enumerate(nodes)}


def _varying(nodes: list[Node], inputs: list[Tensor], orders: list[list[int] | None]) -> Varying:
    """Name the sizes that Dynamo has seen change, and count the weights that a call reads whole."""
    names: dict[Port, list[str | None]] = {}
    weights = 0
    for node, variable, order in zip(nodes, inputs, orders):
        example = node.meta["val"]
        own = size_names(example)
        if any(own):
            names[variable] = [own[i] for i in order] if order else own
        elif isinstance(example, torch.Tensor):
            is_whole = any(user.target is not aten.embedding.default for user in node.users)
            weights += is_whole * math.prod(map(int, example.shape))
    return Varying(names, weights)


class Pass:
    """A compiled pass. Arguments and results keep their strides, which later views rely on."""

    @inferring("off")  # PyTorch has checked the graph, and gives its types.
    def __init__(self, module: GraphModule, options: Settings) -> None:
        meta = module.graph.output_node().meta
        module, self._writes = _functional(module)
        nodes, end = placeholders(module), module.graph.output_node()
        ends = arg(end)
        n_user = meta.get(USER_OUTPUTS, len(ends) - len(self._writes))
        given = _arguments(module, meta.get("desc", ()), self._writes)
        self._aliases = Aliases(ends[:n_user], given)
        end.args = ([*self._aliases.computed, *ends[n_user:]],)
        self._orders = [_memory_order(node) for node in nodes]
        inputs = [Tensor(type_of(node.meta["val"]), node.name) for node in nodes]
        values = list(inputs)
        for i, order in enumerate(self._orders):
            if order is not None:
                inputs[i] = Tensor(name=nodes[i].name)
                values[i] = ops.transpose(inputs[i], np.argsort(order).tolist())
        walker = Walker(options.fallback, differentiable=False)
        with recording(Tensor(name=KEY)) as effects:
            results = walker.run(module, *values)
        walker.report()

        written = {position for _, position in self._writes}
        unchanged = {node: i for i, node in enumerate(nodes) if i not in written}
        outputs: list[Tensor] = []
        count = len(self._aliases.computed)
        self._makers = [
            _view_of(node, nodes, unchanged) or _maker(result, node, outputs, i < count)
            for i, (result, node) in enumerate(zip(results, arg(end)))
        ]
        pad: bool | Varying = options.pad
        # The batches of a training loop mostly have two sizes, which deserve exact programs.
        if pad and USER_OUTPUTS not in meta:
            varying = _varying(nodes, inputs, self._orders)
            pad = varying if varying.names else pad
        self._draws = bool(effects.draws)
        if self._draws:
            inputs.append(effects.key)
        graph = Graph(inputs, effects.with_assertions(outputs or [ops.constant(0)]))
        self._stateful = TorchGraph(graph, dialect=Layers(), checks=options.checks, pad=pad)

    def __call__(self, *arguments: object) -> list[object]:
        values = list(map(_as_array, arguments, self._orders))
        arrays = self._stateful.run([*values, key_from(None)] if self._draws else values)
        results = [make(arguments, arrays) for make in self._makers]
        results[: len(self._aliases.computed)] = self._aliases.make(arguments, results)
        for write, position in reversed(self._writes):
            write(arguments[position], results.pop())
        return results


def _as_array(x: object, order: list[int] | None) -> Array:
    if type(x) is torch.nn.Parameter:
        align(x)
    if isinstance(x, torch.Tensor):
        return borrow(x if order is None else x.permute(order))
    return _TOKEN if x is None else np.asarray(x)


def _view_of(node: Node, inputs: list[Node], unchanged: dict[Node, int]) -> Maker | None:
    """Return what makes a result that is an argument, or a transposed one such as a weight."""
    if node in inputs:
        position = inputs.index(node)
        return lambda arguments, _: arguments[position]
    if getattr(node, "target", None) is aten.permute.default and arg(node) in unchanged:
        position, order = unchanged[arg(node)], list(arg(node, 1))
        return lambda arguments, _: arguments[position].permute(order)
    return None


def _maker(result: object, node: Node, outputs: list[Tensor], is_for_user: bool) -> Maker:
    """Add to `outputs` what one result needs, and return what makes it in a call."""
    if not isinstance(result, Tensor):
        return lambda *_: result
    position, example = len(outputs), node.meta["val"]
    order = _memory_order(node, as_in_eager=is_for_user)
    outputs.append(result if order is None else ops.transpose(result, order))
    if not isinstance(example, torch.Tensor):
        return lambda _, arrays: arrays[position].item()
    device = example.device
    if order is None:
        return lambda _, arrays: to_torch(arrays[position], device)
    inverse = np.argsort(order).tolist()
    # Autograd restricts what may be done to a view, so the result must not count as one.
    return lambda _, arrays: to_torch(arrays[position], device).permute(inverse).data
