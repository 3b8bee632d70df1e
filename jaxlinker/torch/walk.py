"""From an FX graph of functional operators to a native graph."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from jaxlinker import ops
from jaxlinker.dispatch.scope import with_context
from jaxlinker.errors import UnsupportedOpError
from jaxlinker.ops import Tensor
from jaxlinker.ops.base import building_at
from jaxlinker.torch import types
from jaxlinker.torch.decompose import expand
from jaxlinker.torch.registry import TRANSLATIONS, translate
from jaxlinker.torch.tensors import to_numpy
from jaxlinker.torch.tuning import after_convolutions, with_channels_last

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


def module_path(node: torch.fx.Node) -> str:
    """Return the path and class of the innermost module that called a node."""
    path, cls = [("", "the model"), *node.meta.get("nn_module_stack", {}).values()][-1]
    name = cls.rpartition(".")[2] if isinstance(cls, str) else cls.__name__
    return f"{path} ({name})" if path else name


def source_of(node: torch.fx.Node) -> str:
    """Return the user's line that made a node, then its operator and module."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    line = ":".join(frames[-1]) if frames else "an unknown line"
    return f"{line}\n  for {node.target} in {module_path(node)}"


class Walker:
    """Translates a graph and those inside it, and gathers the calls that it cannot translate."""

    def __init__(self) -> None:
        self._missing: dict[str, dict[str, None]] = {}
        self._expanding: list[torch.fx.Node] = []
        self._channels_last: set[torch.fx.Node] = set()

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

    def run(self, module: torch.fx.GraphModule, *inputs: Any) -> list[Any]:
        """Return the flat outputs of a graph."""
        values: dict[torch.fx.Node, Any] = {}
        rest, twins = iter(inputs), _twins(module.graph)
        self._channels_last |= after_convolutions(module.graph)
        for node in module.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return pytree.tree_leaves(args)
            if node.op == "placeholder":
                values[node] = _typed(next(rest), node.meta.get("val"))
            elif node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.target is operator.getitem:
                values[node] = args[0][args[1]]
            elif node in twins:
                values[node] = values[twins[node]]
            else:
                with building_at(source_of([*self._expanding, node][0])):
                    result = self._call(node, _plain(args), _plain(kwargs), values)
                    values[node] = _typed(result, node.meta.get("val"), fresh=True)
        raise ValueError("the graph has no output")

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, torch.fx.GraphModule):
            return partial(self.run, value)
        return constant(value) if isinstance(value, torch.Tensor) else value

    def _call(
        self, node: torch.fx.Node, args: Sequence[Any], kwargs: Any, values: dict[Any, Any]
    ) -> Any:
        example = node.meta.get("val")
        call = partial(translate, node.target, node=node, values=values)
        if node in self._channels_last:
            call = partial(with_channels_last, node, call)
        try:
            result = call(args, kwargs, out=types.type_of(example))
        except Exception as error:
            with_context(error, f"  at {source_of([*self._expanding, node][0])}")
            raise
        if result is not NotImplemented:
            return result
        nested = sum(outer.target is node.target for outer in self._expanding)
        # A decomposition may call its own operator in a simpler form, or in the same one for ever.
        expansion = expand(node) if nested < 2 else None
        if expansion is None or not all(map(_may_follow, expansion[0].graph.nodes)):
            first = [*self._expanding, node][0]
            via = "" if first.target is node.target else f" (part of {first.target})"
            wraps = str(node.target).startswith(("auto_functionalized", "with_effects"))
            name = (
                next(x for x in node.args if not isinstance(x, torch.fx.Node))
                if wraps
                else node.target
            )
            self._missing.setdefault(f"{name}{via}", {})[module_path(first)] = None
            return pytree.tree_map(lambda x: None if x is None else Tensor(), example)
        self._expanding.append(node)
        outputs = self.run(expansion[0], *(values[source] for source in expansion[1]))
        self._expanding.pop()
        return outputs if isinstance(example, list | tuple) else [*outputs, None][0]


def _twins(graph: torch.fx.Graph) -> dict[torch.fx.Node, torch.fx.Node]:
    """Map each call that repeats an earlier one to that.

    ``x[mask]`` keeps a fixed shape only if its mask is the very one that writes it back.
    """
    twins: dict[torch.fx.Node, torch.fx.Node] = {}
    first: dict[Any, torch.fx.Node] = {}
    for node in graph.nodes:
        is_aten = getattr(node.target, "namespace", "") == "aten"
        if is_aten and torch.Tag.nondeterministic_seeded not in node.target.tags:
            read = torch.fx.map_arg((node.args, node.kwargs), lambda n: twins.get(n, n))
            if (earlier := first.setdefault((node.target, repr(read)), node)) is not node:
                twins[node] = earlier
    return twins


def _may_follow(node: torch.fx.Node) -> bool:
    """Whether a decomposition leads somewhere: below the primitives there is nothing."""
    return getattr(node.target, "namespace", "") != "prims" or node.target in TRANSLATIONS


def constant(tensor: torch.Tensor) -> Tensor:
    """Return a copy of a PyTorch tensor as a constant."""
    return ops.constant(to_numpy(tensor), types.name_of(tensor.dtype))


def _plain(value: Any) -> Any:
    """Return arguments with plain containers, and with names for dtypes."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return types.name_of(value) if isinstance(value, torch.dtype) else value


def _typed(value: Any, example: Any, fresh: bool = False) -> Any:
    """Return a value with the type of the example that export left for it.

    The linker casts to a declared type, so a `fresh` tensor, which nothing reads yet, needs no
    node for that.
    """
    declared = types.type_of(example)
    if declared is None or value is None:
        return value
    if isinstance(declared, tuple):
        if not isinstance(value, list | tuple) or len(value) != len(declared):
            raise TypeError(f"a translation must return {len(declared)} values, got {value!r}")
        return list(map(_typed, value, example))
    if not isinstance(example, torch.Tensor):
        return value if types.is_number(value) else types.as_number(value, declared.dtype)
    return types.with_type(value, declared, fresh)
