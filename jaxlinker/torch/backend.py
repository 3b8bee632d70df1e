"""The backend of ``torch.compile(module, backend="jaxlinker")``.

AOTAutograd splits each graph into a forward and a backward one and keeps the books on mutation
and aliasing, so both are plain functions of tensors here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.attention import SDPBackend, sdpa_kernel

from jaxlinker import ops
from jaxlinker.graph import Graph
from jaxlinker.ops import Tensor
from jaxlinker.torch.decompose import decompositions
from jaxlinker.torch.effects import recording
from jaxlinker.torch.routine import TorchRoutine
from jaxlinker.torch.state import KEY, key_from
from jaxlinker.torch.tensors import borrow, to_torch
from jaxlinker.torch.types import type_of
from jaxlinker.torch.walk import Walker


def backend(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """Compile one graph that Dynamo has captured."""
    compiler = aot_autograd(fw_compiler=_compile, decompositions=decompositions())
    # Fused attention kernels hand private buffers to their backward passes.
    with sdpa_kernel(SDPBackend.MATH):
        return compiler(module, examples)


def _compile(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    with unset_fake_temporarily():  # The graph's constants are real.
        return make_boxed_func(_Compiled(module))


def _memory_order(example: torch.Tensor) -> list[int]:
    """Return a tensor's axes from the outermost in memory, which later views rely on."""
    strides = [n if isinstance(n, int) else n.node.hint for n in example.stride()]
    if None in strides or 0 in strides:
        return list(range(example.ndim))
    return sorted(range(example.ndim), key=lambda axis: -strides[axis])


class _Compiled:
    """A functional graph as a function of tensors and Python numbers."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        nodes = module.graph.find_nodes(op="placeholder")
        inputs = [Tensor(type_of(node.meta["val"]), node.name) for node in nodes]
        walker = Walker()
        with recording(Tensor(name=KEY)) as effects:
            results = walker.run(module, *inputs)
        walker.report()

        outputs: list[Tensor] = []
        self._makers = [
            self._maker(result, node, nodes, outputs)
            for result, node in zip(results, module.graph.output_node().args[0])
        ]
        self._draws = bool(effects.draws)
        inputs += [effects.key] * self._draws
        self._routine = TorchRoutine(Graph(inputs, effects.guarded(outputs or [ops.constant(0)])))

    @staticmethod
    def _maker(
        result: Any, node: Any, placeholders: list[Any], outputs: list[Tensor]
    ) -> Callable[[Sequence[Any], list[Any]], Any]:
        """Add to `outputs` what one result needs, and return what makes it in a call."""
        if node in placeholders:
            at = placeholders.index(node)
            return lambda arguments, _: arguments[at]
        if not isinstance(result, Tensor):
            return lambda *_: result
        position, example = len(outputs), node.meta["val"]
        if not isinstance(example, torch.Tensor):
            outputs.append(result)
            return lambda _, arrays: arrays[position].item()
        order, device = _memory_order(example), example.device
        outputs.append(result if order == sorted(order) else ops.transpose(result, order))
        inverse = np.argsort(order).tolist()
        # Autograd restricts what may be done to a view, so the result must not count as one.
        return lambda _, arrays: to_torch(arrays[position], device).permute(inverse).data

    def __call__(self, *arguments: Any) -> list[Any]:
        values = [borrow(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in arguments]
        arrays = self._routine.run([*values, key_from(None)] if self._draws else values)
        return [make(arguments, arrays) for make in self._makers]
