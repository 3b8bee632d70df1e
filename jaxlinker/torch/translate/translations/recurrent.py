"""LSTM, GRU and plain recurrent layers, each as a scan."""

from collections.abc import Callable
from functools import partial

from torch.fx import Node

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.nn import Linear
from jaxlinker.torch.translate.fx import allows_tf32
from jaxlinker.torch.translate.operands import require_one_dtype
from jaxlinker.torch.translate.registry import Integer, Types, aten, translate, translates
from jaxlinker.torch.translate.types import size, with_type

# A cell returns the new states. It takes the products of the input and of the hidden state with
# their weights, the old states, and the width of a gate.
Cell = Callable[[Tensor, Tensor, list[Tensor], Integer], list[Tensor]]


def _gates(x: Tensor, count: int, width: Integer) -> list[Tensor]:
    return [x[:, i * width : (i + 1) * width] for i in range(count)]


def _lstm(inputs: Tensor, hidden: Tensor, states: list[Tensor], width: Integer) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = _gates(inputs + hidden, 4, width)
    memory = ops.sigmoid(forget_gate) * states[1] + ops.sigmoid(input_gate) * ops.tanh(candidate)
    return [ops.sigmoid(output_gate) * ops.tanh(memory), memory]


def _gru(inputs: Tensor, hidden: Tensor, states: list[Tensor], width: Integer) -> list[Tensor]:
    reset, update = map(ops.sigmoid, _gates(inputs + hidden, 2, width))
    candidate = ops.tanh(inputs[:, 2 * width :] + reset * hidden[:, 2 * width :])
    return [candidate + update * (states[0] - candidate)]


def _tanh(inputs: Tensor, hidden: Tensor, states: list[Tensor], width: Integer) -> list[Tensor]:
    return [ops.tanh(inputs + hidden)]


def _relu(inputs: Tensor, hidden: Tensor, states: list[Tensor], width: Integer) -> list[Tensor]:
    total = inputs + hidden
    return [ops.where(total <= 0, 0, total)]


def _direction(
    cell: Cell,
    width: Integer,
    linear: Linear,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    reverse: bool,
) -> tuple[list[Tensor], Tensor]:
    """Run a layer in one direction. `weights`: two matrices, optional biases and projection."""
    biases = weights[2:4] if len(weights) > 3 else []

    def step(states: list[Tensor], inputs: Tensor) -> tuple[list[Tensor], Tensor]:
        hidden, *others = cell(inputs, linear(states[0], weights[1], *biases[1:]), states, width)
        hidden = linear(hidden, weights[-1]) if len(weights) % 2 else hidden
        return [hidden, *others], hidden

    return ops.scan(step, states, linear(x, weights[0], *biases[:1]), reverse=reverse)


def _recurrent(
    cell: Cell,
    x: Tensor,
    initial: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    n_layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    node: Node,
    out: Types,
) -> list[Tensor]:
    initial = initial if isinstance(initial, list) else [initial]
    require_one_dtype(x, *initial, *weights)
    linear = Linear(True, allows_tf32(node, "cudnn.rnn"))
    width = size(initial[-1], 2)
    n_weights = len(weights) // (n_layers * (1 + bidirectional))
    order = [1, 0, 2] if batch_first else [0, 1, 2]
    x = ops.transpose(x, order)
    finals: list[list[Tensor]] = []
    for layer in range(n_layers):
        if layer and training and dropout:
            x = with_type(x, TensorType(out[0].dtype, (None,) * 3))
            results = x.type, TensorType("bool", (None,) * 3)
            x = translate(aten.native_dropout.default, [x, dropout, True], {}, out=results)[0]
            x = ops.astype(x, out[0].dtype)
        outputs = []
        for reverse in (False, True) if bidirectional else (False,):
            i = len(finals)
            own = weights[i * n_weights : (i + 1) * n_weights]
            final, y = _direction(cell, width, linear, x, [s[i] for s in initial], own, reverse)
            finals.append(final)
            outputs.append(y)
        x = ops.concatenate(outputs, -1)
    return [ops.transpose(x, order), *map(ops.stack, zip(*finals))]


for _name, _cell in {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}.items():
    translates(getattr(aten, _name).input)(partial(_recurrent, _cell))
