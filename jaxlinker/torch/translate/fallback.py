"""Running an operator without a translation in PyTorch, by a callback, with autograd's gradient."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.fx import Node

from jaxlinker.graph import TensorType
from jaxlinker.lowering.fallback import PythonCode, fallback
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import canonical
from jaxlinker.ops import Op, Tensor
from jaxlinker.torch import upstream
from jaxlinker.torch.run.calls import TorchCall
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import fresh_key
from jaxlinker.torch.translate.fx import Values, first_argument, has_tag, operator_of
from jaxlinker.torch.upstream import pytree


@dataclass(frozen=True, repr=False)
class InPyTorch(Op):
    """Runs `call` in PyTorch. `results` holds the types of its outputs."""

    name: str
    call: TorchCall
    results: tuple[TensorType, ...]

    @property
    def n_outputs(self) -> int:
        return len(self.results)

    def __repr__(self) -> str:
        return self.name


def _is_inexact(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


@jax_funcify.register(InPyTorch)
def lower_in_pytorch(op: InPyTorch) -> Lowering:
    def layouts(inputs: object) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(y.shape, canonical(y.dtype)) for y in op.results]

    def pullback(
        inputs: list[jax.Array],
        outputs: list[jax.Array],
        cotangents: list[jax.Array | None],
        wanted: list[bool],
    ) -> list[jax.Array | None]:
        primals = [i for i, x in enumerate(inputs) if wanted[i] and _is_inexact(x)]
        given = [i for i, g in enumerate(cotangents) if g is not None and _is_inexact(outputs[i])]
        if not (primals and given):
            return [None] * len(inputs)
        shapes = [jax.ShapeDtypeStruct(inputs[i].shape, inputs[i].dtype) for i in primals]
        backward = fallback(PythonCode(op.call.pullback(primals, given), lambda _: shapes))
        found = backward(*inputs, *(cotangents[i] for i in given))
        gradients = dict(zip(primals, found if len(primals) > 1 else [found]))
        return [gradients.get(i) for i in range(len(inputs))]

    is_static = all(None not in y.shape for y in op.results)
    return fallback(PythonCode(op.call.run, layouts if is_static else None, pullback))


def in_pytorch(node: Node, values: Values) -> Any:
    """Return the results of a call that PyTorch runs, or NotImplemented if it cannot."""
    operator, example = operator_of(node), node.meta.get("val", ())
    function, args = node.target, node.args
    has_token = str(node.target) == "with_effects"
    if has_token:
        function, args, example = operator, args[2:], example[1:]
    read = [x for x in pytree.tree_leaves((args, node.kwargs)) if isinstance(x, Node)]
    examples = [y for y in pytree.tree_leaves(example) if y is not None]
    results = types.type_of(examples)
    is_dense = all(getattr(y, "layout", torch.strided) is torch.strided for y in examples)
    has_values = all(isinstance(values[x], (Tensor, *types.NUMBERS)) for x in read)
    schema = upstream.schema(operator)
    if schema is None or not (results and all(results) and is_dense and has_values):
        return NotImplemented
    # PyTorch gets copies: their strides differ from eager's, and a write to one would be lost.
    if (function is operator and schema.is_mutable) or upstream.reads_memory(operator):
        return NotImplemented

    is_random = has_tag(operator, torch.Tag.nondeterministic_seeded)
    inputs = [values[x] for x in read]
    if is_random:
        inputs.append(fresh_key())
        results += (types.type_of(torch.get_rng_state()),)
    call = TorchCall.of(function, args, node.kwargs, Node, is_random)
    outputs = iter(InPyTorch(str(operator), call, results).make_node(*inputs).outputs)
    found = pytree.tree_map(lambda y: None if y is None else next(outputs), example)
    return [values[first_argument(node)], *found] if has_token else found
