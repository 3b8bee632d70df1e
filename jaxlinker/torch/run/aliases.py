"""Results of a pass that are views. PyTorch recomputes them from their bases after each call.

They then share memory, and have strides and offsets, as in eager mode. AOTAutograd reads those to
tell autograd that a result is a view of an argument or of another result.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jaxlinker.torch import upstream
from jaxlinker.torch.capture.graphs import call_with
from jaxlinker.torch.translate.translations.views import base_of


def _fills_its_storage(example: torch.Tensor) -> bool:
    size = example.numel() * example.itemsize
    return statically_known_true(example.untyped_storage().nbytes() == size)


class Aliases:
    """Rebuilds `results` from the arguments and from the nodes `computed`, which JAX returns.

    `given` maps nodes to the positions of the arguments whose memory they have.
    """

    def __init__(self, results: Sequence[object], given: Mapping[Node, int]) -> None:
        self.computed: list[Node] = []
        self._results = list(results)
        self._given: dict[Node, int] = {}
        self._views: list[Node] = []
        bases: dict[Node, Node] = {}

        def visit(node: Node) -> Node:
            if node in given:
                self._given[node] = given[node]
                return node
            if node in bases:
                return bases[node]
            bases[node] = node
            if _is_replayable_view(node):
                bases[node], *_ = map(visit, node.all_input_nodes)
                self._views.append(node)
            else:
                self.computed.append(node)
            return bases[node]

        nodes = [node for node in results if isinstance(node, Node)]
        users = Counter(map(visit, nodes))
        # An argument's new value, which is yet to be written to it.
        self.computed += [node for node in nodes if node in given and node.op != "placeholder"]
        # Autograd restricts what may be done to a view, and eager's result may not have been one.
        self._sole_views = {
            node for node in self._views if users[bases[node]] == 1 and bases[node] not in given
        }.intersection(nodes)

    def make(self, arguments: Sequence[object], computed: Sequence[object]) -> list[object]:
        """Return the results of one call."""
        made = dict(zip(self.computed, computed))
        values = made | {node: arguments[position] for node, position in self._given.items()}
        for node in self._views:
            view: Any = call_with(node.target, node, values)
            values[node] = view.data if node in self._sole_views else view
        values |= made
        return [values[x] if isinstance(x, Node) else x for x in self._results]


def _is_replayable_view(node: Node) -> bool:
    if (base := base_of(node)) is node:
        return False
    # JAX's results are dense, so offsets into a base with gaps would address other elements.
    reads_memory = upstream.schema(node.target) and upstream.reads_memory(node.target)
    return not reads_memory or base.op == "placeholder" or _fills_its_storage(base.meta["val"])
