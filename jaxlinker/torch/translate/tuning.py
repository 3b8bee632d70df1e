"""Layouts and options for XLA's CPU kernels. None changes what a user sees."""

import math
from collections.abc import Callable
from typing import Any, cast

import jax
import torch
from torch.fx import Node

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.linker.plan.dialect import Dialect
from jaxlinker.numerics.cpu.device import on_cpu
from jaxlinker.ops import Tensor
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.fx import has_tag, namespace_of

# The key in ``node.meta`` of a tensor that is saved for the backward pass with its channels last.
CHANNELS_LAST = "jaxlinker_channels_last"

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
_POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d")


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _preferred_order(user: Node, tied: list[Node]) -> tuple[int, ...] | None:
    """Return the order of a weight's axes that is fastest for one call, if it has a preference."""
    name, rank = _name(user), tied[0].meta["val"].ndim
    if name in _CONVOLUTIONS and user.args[1] in tied:
        transposed = name == "convolution" and user.args[6]
        return None if transposed else (*range(2, rank), 1, 0)
    # A product is fastest if the weights of one output are contiguous, as in ``nn.Linear``.
    return (1, 0) if name == "addmm" and user.args[2] in tied else None


def stored_order(tied: list[Node]) -> tuple[int, ...] | None:
    """Return the order of axes to store a weight in, if all calls that read it prefer the same."""
    orders = {_preferred_order(user, tied) for weight in tied for user in weight.users}
    return orders.pop() if len(orders) == 1 and on_cpu() else None


class Layers(Dialect):
    """Compiles with 512-bit vectors, which a model's matrix products use in any case."""

    pickled_as = "layers"
    cpu_options = {"xla_cpu_prefer_vector_width": 512}


def _is_batch_norm(node: Node) -> bool:
    return _name(node).startswith("_native_batch_norm_legit")


def _is_padding(node: Node) -> bool:
    return node.target is torch.ops.aten.constant_pad_nd.default and node.meta["val"].ndim >= 3


def _moves_channels_first(node: Node) -> bool:
    """Whether a call makes an image of pixels, as after a layer that works on the last axis."""
    if node.target is not torch.ops.aten.permute.default or (rank := node.meta["val"].ndim) < 4:
        return False
    return [axis % rank for axis in cast(list[int], node.args[1])] == [
        0,
        rank - 1,
        *range(1, rank - 1),
    ]


def _takes_either_layout(node: Node) -> bool:
    """Whether `with_channels_last` can run a call. Convolutions and pools transpose themselves."""
    return _is_batch_norm(node) or _is_padding(node) or _is_elementwise_or_cat(node)


def _channels_last_nodes(graph: torch.fx.Graph) -> set[Node]:
    """Return the nodes whose first result has its channels last."""
    last: set[Node] = set()
    for node in graph.nodes if on_cpu() else ():
        given = node.op == "placeholder" and CHANNELS_LAST in node.meta
        is_convolution = _name(node) in ("convolution", "convolution_backward")
        if given or is_convolution or _moves_channels_first(node):
            last.add(node)
        elif not last.isdisjoint(node.all_input_nodes):
            is_first = (_name(node), *node.args[1:]) == ("getitem", 0)
            if is_first or _name(node) in _POOLS or _takes_either_layout(node):
                last.add(node)
    return last


def after_convolutions(graph: torch.fx.Graph) -> set[Node]:
    """Return the calls to run with the channels last, as the convolutions before them do.

    Each then sits between two transposes, which XLA cancels against its neighbours'.
    """
    return {
        node
        for node in _channels_last_nodes(graph)
        if node.op != "placeholder" and _takes_either_layout(node)
    }


def save_channels_last(forward: torch.fx.Graph, backward: torch.fx.Graph, n_results: int) -> None:
    """Keep the channels last in tensors that only the backward pass reads. No user sees those."""
    outputs = cast(list[Node], forward.output_node().args[0])
    images = _channels_last_nodes(forward)
    saved = {node.name: node for node in outputs[n_results:] if node not in outputs[:n_results]}
    for node in backward.find_nodes(op="placeholder"):
        if saved.get(node.name) in images:
            node.meta[CHANNELS_LAST] = saved[node.name].meta[CHANNELS_LAST] = True


def _is_elementwise_or_cat(node: Node) -> bool:
    result = node.meta.get("val")
    if not isinstance(result, torch.Tensor) or result.ndim < 3:
        return False
    if _name(node) == "cat":
        return all(part.meta["val"].ndim == result.ndim for part in node.all_input_nodes)
    return namespace_of(node) == "aten" and has_tag(node.target, torch.Tag.pointwise)


def with_channels_last(
    node: Node, translate: Callable[..., Any], args: list[Any], kwargs: object, out: Any
) -> Any:
    """Translate a call that `after_convolutions` chose, between two transposes."""
    rank = types.ndim(args[0]) if _is_batch_norm(node) else len(out.shape)
    order = [0, *range(2, rank), 1]
    back = [0, rank - 1, *range(1, rank - 1)]

    def permuted(declared: TensorType) -> TensorType:
        shape = (1,) * (rank - len(declared.shape)) + declared.shape
        return TensorType(declared.dtype, tuple(shape[axis] for axis in order))

    def moved(x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or types.ndim(x) == 0:
            return x
        full = x if types.ndim(x) == rank else ops.expand_dims(x, range(rank - types.ndim(x)))
        declared = permuted(types.declared_type(x))
        return types.with_type(ops.transpose(full, order), declared, fresh=True)

    if _is_batch_norm(node):
        x = moved(args[0])
        lengths = types.sizes(x)
        rows = x.reshape(math.prod(lengths[:-1]), lengths[-1])
        rows.type = TensorType(types.dtype(x), (None, types.declared_type(x).shape[-1]))
        first, *rest = translate([rows, *args[1:]], kwargs, out=out)
        return [ops.transpose(first.reshape(lengths), back), *rest]
    if _name(node) == "cat":
        dim = args[1] if len(args) > 1 else 0
        args = [args[0], order.index(dim % rank)]
    if _is_padding(node):  # The widths come in pairs, from the last axis to the first.
        widths = [*args[1], *[0] * (2 * rank - len(args[1]))]
        pairs = (widths[2 * (rank - 1 - axis) :][:2] for axis in reversed(order))
        args = [args[0], [n for pair in pairs for n in pair], *args[2:]]
    result = translate(*jax.tree.map(moved, (args, kwargs)), out=permuted(out))
    return result if result is NotImplemented else ops.transpose(result, back)
