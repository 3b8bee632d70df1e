"""LSTM, GRU and plain recurrent layers, each as a scan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.nn import Linear
from jaxlinker.torch.translate.registry import translate, translates
from jaxlinker.torch.translate.translations.dense import allows_tf32, require_one_dtype
from jaxlinker.torch.translate.types import size, with_type

aten = torch.ops.aten

# A cell takes the input's and the hidden state's shares of its gates, the states, and their width.
Cell = Callable[[Tensor, Tensor, list[Tensor], int], list[Tensor]]


def _gates(x: Tensor, count: int, width: int) -> list[Tensor]:
    return [x[:, i * width : (i + 1) * width] for i in range(count)]


def _lstm(fed: Tensor, hidden: Tensor, states: list[Tensor], width: int) -> list[Tensor]:
    admit, forget, candidate, emit = _gates(fed + hidden, 4, width)
    memory = ops.sigmoid(forget) * states[1] + ops.sigmoid(admit) * ops.tanh(candidate)
    return [ops.sigmoid(emit) * ops.tanh(memory), memory]


def _gru(fed: Tensor, hidden: Tensor, states: list[Tensor], width: int) -> list[Tensor]:
    reset, keep = map(ops.sigmoid, _gates(fed + hidden, 2, width))
    candidate = ops.tanh(fed[:, 2 * width :] + reset * hidden[:, 2 * width :])
    return [candidate + keep * (states[0] - candidate)]


def _tanh(fed: Tensor, hidden: Tensor, states: list[Tensor], width: int) -> list[Tensor]:
    return [ops.tanh(fed + hidden)]


def _relu(fed: Tensor, hidden: Tensor, states: list[Tensor], width: int) -> list[Tensor]:
    total = fed + hidden
    return [ops.where(total <= 0, 0, total)]


def _direction(
    cell: Callable[..., list[Tensor]],
    linear: Linear,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    reverse: bool,
) -> tuple[list[Tensor], Tensor]:
    """Run one layer one way. The weights are two matrices, two biases or none, and a projection."""
    biases = weights[2:4] if len(weights) > 3 else []

    def step(states: list[Tensor], fed: Tensor) -> tuple[list[Tensor], Tensor]:
        hidden, *others = cell(fed, linear(states[0], weights[1], *biases[1:]), states)
        hidden = linear(hidden, weights[-1]) if len(weights) % 2 else hidden
        return [hidden, *others], hidden

    return ops.scan(step, states, linear(x, weights[0], *biases[:1]), reverse=reverse)


def _recurrent(
    cell: Cell,
    x: Tensor,
    initial: Any,
    weights: list[Tensor],
    has_biases: bool,
    n_layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    node: Any,
    out: Any,
) -> list[Tensor]:
    initial = initial if isinstance(initial, list) else [initial]
    require_one_dtype(x, *initial, *weights)
    linear = Linear(True, allows_tf32(node, torch.backends.cudnn.rnn))
    sized = partial(cell, width=size(initial[-1], 2))  # type: ignore[call-arg]
    each = len(weights) // (n_layers * (1 + bidirectional))
    order = [1, 0, 2] if batch_first else [0, 1, 2]
    x, finals = ops.transpose(x, order), list[list[Tensor]]()
    for layer in range(n_layers):
        if layer and training and dropout:
            dense = with_type(x, TensorType(out[0].dtype, (None,) * 3))
            kinds = dense.type, TensorType("bool", (None,) * 3)
            x = translate(aten.native_dropout.default, [dense, dropout, True], {}, out=kinds)[0]
            x = ops.astype(x, out[0].dtype)
        halves = []
        for reverse in (False, True)[: 1 + bidirectional]:
            at = len(finals)
            own = weights[at * each : (at + 1) * each]
            final, half = _direction(sized, linear, x, [s[at] for s in initial], own, reverse)
            finals.append(final)
            halves.append(half)
        x = ops.concatenate(halves, -1)
    return [ops.transpose(x, order), *map(ops.stack, zip(*finals))]


for _name, _cell in {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}.items():
    translates(getattr(aten, _name).input)(partial(_recurrent, _cell))
