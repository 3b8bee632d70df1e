"""Translating an FX graph of functional operators into a native graph, node by node."""

import itertools
import operator
import os
import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from jaxlinker import ops
from jaxlinker.errors import UnsupportedOpError, with_context
from jaxlinker.ops import Tensor
from jaxlinker.ops.base import building_at
from jaxlinker.ops.gradients import checkpoint
from jaxlinker.torch import upstream
from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.decompose import expand
from jaxlinker.torch.run.tensors import to_numpy
from jaxlinker.torch.translate import custom, types
from jaxlinker.torch.translate.fallback import in_pytorch
from jaxlinker.torch.translate.fx import Values, first_argument, has_tag, namespace_of, operator_of
from jaxlinker.torch.translate.registry import TRANSLATIONS, Translation, is_user_defined, translate
from jaxlinker.torch.translate.tuning import after_convolutions, with_channels_last
from jaxlinker.torch.upstream import pytree

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


def _module_path(node: Node) -> str:
    """Return the path and class of the innermost module that called a node."""
    path, cls = [("", "the model"), *node.meta.get("nn_module_stack", {}).values()][-1]
    name = cls.rpartition(".")[2] if isinstance(cls, str) else cls.__name__
    return f"{path} ({name})" if path else name


def _source_of(node: Node) -> str:
    """Return the user's line that made a node, then its operator and module."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    line = ":".join(frames[-1]) if frames else "an unknown line"
    return f"{line}\n  for {node.target} in {_module_path(node)}"


class Walker:
    """Translates a graph and those inside it, and gathers the calls that it cannot translate.

    With `fallback` it leaves those to PyTorch where it can. The operators of capture/marks.py hold
    positions in `rules`. JAX may take derivatives of a graph that is `differentiable`.
    """

    def __init__(
        self, fallback: bool = True, rules: Sequence[Any] = (), differentiable: bool = True
    ) -> None:
        self.fallback = fallback
        self.rules = rules
        self._differentiable = differentiable
        # For each operator without a translation, the modules that call it, as an ordered set.
        self._missing: dict[str, dict[str, None]] = {}
        # The calls whose decomposition or backward pass is being translated, outermost first.
        self._expanding: list[Node] = []
        self._channels_last: set[Node] = set()

    def report(self) -> None:
        """Raise the error that lists every operator without a translation, if there is one."""
        if not self._missing:
            return
        rows = "".join(f"\n  {name}, in {', '.join(at)}" for name, at in self._missing.items())
        raise UnsupportedOpError(
            f"There is no translation for:{rows}\nRegister each like this:\n"
            f"\n    @jaxlinker.torch.translates(torch.ops.{next(iter(self._missing)).split()[0]})"
            "\n    def translate(*args):"
            "\n        return ...  # jaxlinker tensors in, jaxlinker tensors out"
        )

    def run(self, module: GraphModule, *inputs: object) -> list[Any]:
        """Return the flat outputs of a graph."""
        graph = module.graph
        values: dict[Node, Any] = {}
        unread_inputs = iter(inputs)
        # Each input of ``torch.autograd.grad`` needs a variable that no other node shares.
        grad_calls = graph.find_nodes(op="call_function", target=marks.gradients)
        grad_inputs = {x for node in grad_calls for x in node.args[0]}
        duplicates = _duplicate_calls(graph, grad_inputs)
        self._channels_last |= after_convolutions(graph)

        def value_of(node: Node) -> Any:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return pytree.tree_leaves(args)
            if node.op == "placeholder":
                return _typed(next(unread_inputs), node.meta.get("val"))
            if node.op == "get_attr":
                return self._attribute(operator.attrgetter(str(node.target))(module))
            if node.target is operator.getitem:
                return values[first_argument(node)][args[1]]
            if node in duplicates:
                return values[duplicates[node]]
            with building_at(_source_of(self._outermost(node))):
                result = self._call(node, _plain(args), _plain(kwargs), values)
                return _typed(result, node.meta.get("val"), fresh=True)

        def walk(nodes: list[Node], results: Sequence[Node] = ()) -> list[Tensor]:
            for node in nodes:
                values[node] = value_of(node)
                if node in grad_inputs:
                    copy = ops.astype(values[node], types.dtype(values[node]))
                    values[node] = _typed(copy, node.meta["val"], fresh=True)
            return [values[node] for node in results]

        # A list, since PyTorch's iterator starts again after its end.
        for block, group in itertools.groupby(list(graph.nodes), _block_of):
            nodes = list(group)
            results = [] if block is None or grad_inputs else _results_of_block(nodes)
            if not results:
                walk(nodes)
                continue
            for node, value in zip(results, checkpoint(partial(walk, nodes, results))):
                values[node] = _typed(value, node.meta["val"], fresh=True)
        return values[graph.output_node()]

    def _outermost(self, node: Node) -> Node:
        """Return the call in the user's graph that `node` is, or is a part of."""
        return self._expanding[0] if self._expanding else node

    def _run_for(self, node: Node, module: GraphModule, *inputs: object) -> list[Tensor]:
        """Translate the decomposition or the backward pass of a call."""
        self._expanding.append(node)
        outputs = self.run(module, *inputs)
        self._expanding.pop()
        return outputs

    def _attribute(self, value: object) -> object:
        if isinstance(value, GraphModule):
            return partial(self.run, value)
        return constant(value) if isinstance(value, torch.Tensor) else value

    def _call(self, node: Node, args: object, kwargs: object, values: Values) -> object:
        """Try a call's translation, then PyTorch's decomposition of it, then the fallback."""
        example = node.meta.get("val")
        call: Translation = partial(translate, node.target, node=node, values=values, walker=self)
        if node in self._channels_last:
            call = partial(with_channels_last, node, call)
        try:
            result = call(args, kwargs, out=types.type_of(example))
        except Exception as error:
            with_context(error, f"  at {_source_of(self._outermost(node))}")
            raise
        if result is not NotImplemented and not is_user_defined(operator_of(node)):
            return result
        # A decomposition or a backward pass may call its own operator again, and do so for ever.
        may_expand = sum(outer.target is node.target for outer in self._expanding) < 2
        if result is not NotImplemented:
            result = custom.with_checked_shapes(node, result, values)
            if not (self._differentiable and upstream.has_own_backward(operator_of(node))):
                return result
            run = partial(self._run_for, node) if may_expand else None
            return custom.with_registered_backward(node, _typed(result, example), values, run)
        expansion = expand(node) if may_expand else None
        if expansion is None or any(map(_is_untranslated_prim, expansion[0].graph.nodes)):
            result = in_pytorch(node, values) if self.fallback else NotImplemented
            return self._record_missing(node) if result is NotImplemented else result
        module, sources = expansion
        outputs = self._run_for(node, module, *(values[source] for source in sources))
        return outputs if isinstance(example, list | tuple) else next(iter(outputs), None)

    def _record_missing(self, node: Node) -> object:
        """Note a call for `report`, and return placeholders so that the walk can find the rest."""
        first = self._outermost(node)
        via = "" if first.target is node.target else f" (part of {first.target})"
        self._missing.setdefault(f"{operator_of(node)}{via}", {})[_module_path(first)] = None
        return pytree.tree_map(lambda x: None if x is None else Tensor(), node.meta.get("val"))


def _block_of(node: Node) -> int | None:
    """Return the number of the checkpointed block that a call belongs to."""
    is_call = node.op == "call_function"
    return node.meta.get("custom", {}).get(marks.CHECKPOINT) if is_call else None


def _results_of_block(nodes: list[Node]) -> list[Node]:
    """Return the float tensors that leave a block, or none if a length in it depends on data."""
    examples = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    if has_free_unbacked_symbols([x for x in examples if types.type_of(x) is not None]):
        return []
    inside = set(nodes)
    leaving = [node for node in nodes if not inside.issuperset(node.users)]
    tensors = [node for node in leaving if isinstance(node.meta.get("val"), torch.Tensor)]
    return [node for node in tensors if node.meta["val"].is_floating_point()]


def _duplicate_calls(graph: torch.fx.Graph, excluded: Collection[Node]) -> dict[Node, Node]:
    """Map each call that repeats an earlier one to that one: common subexpression elimination.

    ``x[mask]`` keeps a fixed shape only if it is written back through the very same variable.
    """
    duplicates: dict[Node, Node] = {}
    first: dict[tuple[object, str], Node] = {}
    for node in graph.nodes:
        is_random = has_tag(node.target, torch.Tag.nondeterministic_seeded)
        if namespace_of(node) == "aten" and not is_random and node not in excluded:
            read = torch.fx.map_arg((node.args, node.kwargs), lambda n: duplicates.get(n, n))
            earlier = first.setdefault((node.target, repr(read)), node)
            if earlier is not node:
                duplicates[node] = earlier
    return duplicates


def _is_untranslated_prim(node: Node) -> bool:
    """Whether a node makes a decomposition useless: ``torch.ops.prims`` decompose no further."""
    return namespace_of(node) == "prims" and node.target not in TRANSLATIONS


def constant(tensor: torch.Tensor) -> Tensor:
    """Return a copy of a PyTorch tensor as a constant."""
    return ops.constant(to_numpy(tensor), types.name_of(tensor.dtype))


def _plain(value: object) -> object:
    """Return arguments with lists and dicts for FX's immutable ones, and names for dtypes."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return types.name_of(value) if isinstance(value, torch.dtype) else value


def _typed(value: Any, example: object, fresh: bool = False) -> Any:
    """Give a value the type of its ``node.meta["val"]``. For `fresh`, see `types.with_type`."""
    declared = types.type_of(example)
    if declared is None or value is None:
        return value
    if isinstance(example, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(declared):
            raise TypeError(f"a translation must return {len(declared)} values, got {value!r}")
        return list(map(_typed, value, example))
    if not isinstance(example, torch.Tensor):
        return value if types.is_number(value) else types.as_number(value, declared.dtype)
    return types.with_type(value, declared, fresh)
