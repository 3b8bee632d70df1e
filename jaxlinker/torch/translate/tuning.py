"""Layouts and options for XLA's CPU kernels. None changes what a user sees."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import torch

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.linker.plan.dialect import Dialect
from jaxlinker.numerics.cpu.device import on_cpu
from jaxlinker.ops import Tensor
from jaxlinker.torch.translate import types

# Marks a tensor that a forward pass saves, and a backward one gets, with its channels last.
CHANNELS_LAST = "jaxlinker_channels_last"

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
_POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d")


def _name(node: torch.fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _liked_order(user: torch.fx.Node, tied: list[torch.fx.Node]) -> tuple[int, ...] | None:
    name, rank = _name(user), tied[0].meta["val"].ndim
    if name in _CONVOLUTIONS and user.args[1] in tied:
        transposed = name == "convolution" and user.args[6]
        return None if transposed else (*range(2, rank), 1, 0)
    # A product reads the weights of one output fastest in a row, as ``nn.Linear`` has them.
    return (1, 0) if name == "addmm" and user.args[2] in tied else None


def stored_order(tied: list[torch.fx.Node]) -> tuple[int, ...] | None:
    """Return the order of axes in which every layer that reads a weight would like to find it."""
    orders = {_liked_order(user, tied) for weight in tied for user in weight.users}
    return orders.pop() if len(orders) == 1 and on_cpu() else None


class Layers(Dialect):
    """Lets activations use the widest registers, which the products between them use anyway."""

    pickled_as = "layers"
    cpu_options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}


def _is_batch_norm(node: torch.fx.Node) -> bool:
    return _name(node).startswith("_native_batch_norm_legit")


def _follows(node: torch.fx.Node) -> bool:
    """Whether a call can run with the channels last, and does not by itself."""
    return _is_batch_norm(node) or _keeps_axes(node)


def _images(graph: torch.fx.Graph) -> set[torch.fx.Node]:
    """Return the nodes whose first result has its channels last."""
    last: set[torch.fx.Node] = set()
    for node in graph.nodes if on_cpu() else ():
        given = node.op == "placeholder" and CHANNELS_LAST in node.meta
        if given or _name(node) in ("convolution", "convolution_backward"):
            last.add(node)
        elif not last.isdisjoint(node.all_input_nodes):
            is_first = (_name(node), *node.args[1:]) == ("getitem", 0)
            if is_first or _name(node) in _POOLS or _follows(node):
                last.add(node)
    return last


def after_convolutions(graph: torch.fx.Graph) -> set[torch.fx.Node]:
    """Return the calls to run with the channels last, as the convolutions before them do.

    Each then sits between two transposes, which XLA cancels against its neighbours'.
    """
    return {node for node in _images(graph) if node.op != "placeholder" and _follows(node)}


def save_channels_last(forward: torch.fx.Graph, backward: torch.fx.Graph, n_results: int) -> None:
    """Mark the images that only the backward pass reads, which need not be laid out as eager's."""
    outputs, images = forward.output_node().args[0], _images(forward)
    saved = {node.name: node for node in outputs[n_results:] if node not in outputs[:n_results]}
    for node in backward.find_nodes(op="placeholder"):
        if saved.get(node.name) in images:
            node.meta[CHANNELS_LAST] = saved[node.name].meta[CHANNELS_LAST] = True


def _keeps_axes(node: torch.fx.Node) -> bool:
    result = node.meta.get("val")
    if not isinstance(result, torch.Tensor) or result.ndim < 3:
        return False
    if _name(node) == "cat":
        return all(part.meta["val"].ndim == result.ndim for part in node.args[0])
    is_aten = getattr(node.target, "namespace", "") == "aten"
    return is_aten and torch.Tag.pointwise in node.target.tags


def with_channels_last(
    node: torch.fx.Node, translate: Callable[..., Any], args: list[Any], kwargs: Any, out: Any
) -> Any:
    """Translate one of the calls that `after_convolutions` chose."""
    rank = types.ndim(args[0]) if _is_batch_norm(node) else len(out.shape)
    order, back = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]

    def permuted(declared: TensorType) -> TensorType:
        shape = (1,) * (rank - len(declared.shape)) + declared.shape
        return TensorType(declared.dtype, tuple(shape[axis] for axis in order))

    def moved(x: Any) -> Any:
        if not isinstance(x, Tensor) or types.ndim(x) == 0:
            return x
        assert x.type is not None
        full = x if types.ndim(x) == rank else ops.expand_dims(x, range(rank - types.ndim(x)))
        return types.with_type(ops.transpose(full, order), permuted(x.type), fresh=True)

    if _is_batch_norm(node):
        *others, channels = lengths = types.sizes(x := moved(args[0]))
        rows = x.reshape(math.prod(others), channels)
        rows.type = TensorType(x.type.dtype, (None, x.type.shape[-1]))
        first, *rest = translate([rows, *args[1:]], kwargs, out=out)
        return [ops.transpose(first.reshape(lengths), back), *rest]
    if _name(node) == "cat":
        args = [args[0], order.index([*args, 0][1] % rank)]
    result = translate(*jax.tree.map(moved, (args, kwargs)), out=permuted(out))
    return result if result is NotImplemented else ops.transpose(result, back)
