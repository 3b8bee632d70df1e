"""What has no translation runs in PyTorch, through a callback. Its gradient is autograd's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jaxlinker.graph import TensorType
from jaxlinker.lowering.fallback import PythonCode, fallback
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import canonical
from jaxlinker.ops import Op, Tensor
from jaxlinker.torch import upstream
from jaxlinker.torch.run.calls import TorchCall
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import fresh_key
from jaxlinker.torch.upstream import pytree


@dataclass(frozen=True, repr=False)
class InPyTorch(Op):
    """Makes `call`, for results of the types `results`."""

    name: str
    call: TorchCall
    results: tuple[TensorType, ...]

    @property
    def n_outputs(self) -> int:
        return len(self.results)

    def __repr__(self) -> str:
        return self.name


@jax_funcify.register(InPyTorch)
def lower_in_pytorch(op: InPyTorch) -> Lowering:
    def layouts(inputs: list[Any]) -> list[Any]:
        return [jax.ShapeDtypeStruct(y.shape, canonical(y.dtype)) for y in op.results]

    def pullback(inputs: Any, outputs: Any, cotangents: Any, wanted: Any) -> list[Any]:
        def moves(x: Any) -> bool:
            return jnp.issubdtype(x.dtype, jnp.inexact)

        moving = [i for i, x in enumerate(inputs) if wanted[i] and moves(x)]
        given = [i for i, g in enumerate(cotangents) if g is not None and moves(outputs[i])]
        if not (moving and given):
            return [None] * len(inputs)
        shapes = [jax.ShapeDtypeStruct(inputs[i].shape, inputs[i].dtype) for i in moving]
        backward = fallback(PythonCode(op.call.pullback(moving, given), lambda _: shapes))
        found = backward(*inputs, *(cotangents[i] for i in given))
        gradients = dict(zip(moving, found if len(moving) > 1 else [found]))
        return [gradients.get(i) for i in range(len(inputs))]

    is_static = all(None not in y.shape for y in op.results)
    return fallback(PythonCode(op.call.run, layouts if is_static else None, pullback))


def operator_of(node: torch.fx.Node) -> Any:
    """Return the operator that a node calls, which export may have wrapped."""
    if str(node.target).startswith(("auto_functionalized", "with_effects")):
        return next(x for x in node.args if not isinstance(x, torch.fx.Node))
    return node.target


def in_pytorch(node: torch.fx.Node, values: dict[torch.fx.Node, Any]) -> Any:
    """Return the results of a call that PyTorch makes, or NotImplemented if it cannot."""
    operator, example = operator_of(node), node.meta.get("val")
    function, args = node.target, node.args
    if has_token := str(node.target) == "with_effects":
        function, args, example = operator, args[2:], example[1:]
    read = [x for x in pytree.tree_leaves((args, node.kwargs)) if isinstance(x, torch.fx.Node)]
    examples = [y for y in pytree.tree_leaves(example) if y is not None]
    results = types.type_of(examples)
    is_dense = all(getattr(y, "layout", torch.strided) is torch.strided for y in examples)
    has_values = all(isinstance(values[x], (Tensor, *types.NUMBERS)) for x in read)
    if upstream.schema(operator) is None or not (results and all(results)):
        return NotImplemented
    # PyTorch gets copies, which lie otherwise in memory, and a write to which would be lost.
    writes = function is operator and upstream.schema(operator).is_mutable
    if not (is_dense and has_values) or writes or upstream.reads_memory(operator):
        return NotImplemented

    draws = torch.Tag.nondeterministic_seeded in operator.tags
    inputs = [values[x] for x in read] + ([fresh_key()] if draws else [])
    state = (types.type_of(torch.get_rng_state()),) if draws else ()
    call = TorchCall.of(function, args, node.kwargs, torch.fx.Node, draws)
    rest = iter(apply(str(operator), call, inputs, (*results, *state)))
    found = pytree.tree_map(lambda y: None if y is None else next(rest), example)
    return [values[node.args[0]], *found] if has_token else found


def apply(name: str, call: TorchCall, inputs: Sequence[Any], results: Any) -> list[Tensor]:
    """Return the outputs of a node that makes `call`."""
    return InPyTorch(name, call, tuple(results)).make_node(*inputs).outputs
