"""Reading FX graphs, and editing them temporarily."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import GraphModule, Node, map_arg

from jaxlinker.torch.capture.modes import Args, Func, Kwargs, base_name

_GRAD_REGION = "wrap_with_set_grad_enabled"


def arg(node: Node, position: int = 0) -> Any:
    """Return an argument of a node. Its type follows from the operator, which FX cannot state."""
    return node.args[position]


def arguments_with(node: Node, values: Mapping[Node, Any]) -> tuple[Args, Kwargs]:
    """Return the arguments and keywords of a node, with `values` in the place of input nodes."""
    return map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[return-value]


def call_with(function: Any, node: Node, values: Mapping[Node, object]) -> object:
    """Call a function, such as the node's target, with those arguments."""
    args, kwargs = arguments_with(node, values)
    return function(*args, **kwargs)


def placeholders(module: GraphModule | ExportedProgram) -> list[Node]:
    return module.graph.find_nodes(op="placeholder")


def inputs_of(program: ExportedProgram) -> list[tuple[InputSpec, Node]]:
    """Return each input of a program's signature with its placeholder."""
    return list(zip(program.graph_signature.input_specs, placeholders(program)))


def size_names(example: object) -> list[str | None]:
    """Return the formula of each symbolic length of a tensor, or of a symbolic integer."""
    sizes = example.shape if isinstance(example, torch.Tensor) else [example]
    formulas = [n.node.expr if isinstance(n, torch.SymInt) else None for n in sizes]
    return [str(n) if n is not None and n.free_symbols else None for n in formulas]


def user_inputs(program: ExportedProgram) -> list[Node]:
    """Return the placeholders for the leaves of the arguments."""
    return [node for spec, node in inputs_of(program) if spec.kind is InputKind.USER_INPUT]


def is_region(node: Node) -> bool:
    """Whether a node calls the subgraph that export makes of a grad-mode or autocast block."""
    return base_name(node.target) in (_GRAD_REGION, "wrap_with_autocast")


def is_no_grad_region(node: Node) -> bool:
    return base_name(node.target) == _GRAD_REGION and not node.args[0]


def region_body(module: GraphModule, node: Node) -> tuple[GraphModule, int]:
    """Return the subgraph of a region, and its position in ``node.args``. The operands follow."""
    at = next(i for i, x in enumerate(node.args) if isinstance(x, Node) and x.op == "get_attr")
    return getattr(module, arg(node, at).target), at


class Edits(ExitStack):
    """Changes to a graph module, which may be the user's own. They are undone on exit.

    `modules` has the module and all those nested in it. Call `recompile` after the last change.
    """

    def __init__(self, root: GraphModule) -> None:
        super().__init__()
        self.modules = [module for module in root.modules() if isinstance(module, GraphModule)]
        self._changed: list[Node] = []
        self.callback(self.recompile)

    def insert(self, before: Node, target: Func, *args: Node, meta: Mapping[str, object]) -> Node:
        """Add a call to the graph of `before`."""
        with before.graph.inserting_before(before):
            node = before.graph.call_function(target, args)
        node.meta.update(meta)
        self._changed.append(node)
        self.callback(before.graph.erase_node, node)
        return node

    def changing(self, node: Node) -> Node:
        """Return a node whose target and arguments may now be changed."""
        self._changed.append(node)
        for name in ("target", "args", "kwargs"):
            self.callback(setattr, node, name, getattr(node, name))
        return node

    def replace_uses(self, old: Node, new: Node) -> None:
        for user in list(old.users):
            if user is not new:
                self.changing(user).replace_input_with(old, new)

    def recompile(self) -> None:
        graphs = {node.graph for node in self._changed}
        for module in self.modules:
            if module.graph in graphs:
                module.recompile()
