"""Markers: custom operators that record in the graph what ``torch.export`` would lose.

They are translated like any other operator, and never run in PyTorch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from jaxlinker.pickles import Portable
from jaxlinker.torch.upstream import OpOverload

# The entry of a graph module's `meta` that holds its `Notes`.
NOTES = "jaxlinker_notes"
# The annotation of a node with the number of the ``checkpoint`` block that it is in.
CHECKPOINT = "jaxlinker_checkpoint"


@dataclass
class Notes(Portable):
    """What an export found out about a forward pass, beside its graph."""

    pickled_as = "notes of an export"

    # The custom backward passes and hooks that the graph lacks.
    dropped: list[str] = field(default_factory=list)
    # The Python objects that markers refer to by position, in their argument ``rule``.
    rules: list[Any] = field(default_factory=list)
    # Whether it has harmless side effects: filling a cache, or one of the next two.
    changes_python: bool = False
    # The paths of the values that it overwrites without reading them.
    scratch: set[str] = field(default_factory=set)
    # The states in which it leaves the global generators of Python and NumPy.
    reseeds: dict[str, bytes] = field(default_factory=dict)
    # Whether it depends on strides, calls `type`, and takes gradients itself.
    reads_layout: bool = False
    asks_for_types: bool = False
    differentiates: bool = False
    # The `encoder.Caller` that it holds for, if it depends on that.
    caller: tuple[bool, ...] | None = None

    def add(self, rule: object) -> int:
        self.rules.append(rule)
        return len(self.rules) - 1


def _define(name: str, schema: str, fake: Callable[..., object]) -> OpOverload:
    torch.library.define(f"jaxlinker::{name}", schema)
    torch.library.register_fake(f"jaxlinker::{name}", fake)
    return getattr(torch.ops.jaxlinker, name).default


def _like(tensors: list[torch.Tensor], *_: object) -> list[torch.Tensor]:
    return [torch.empty_like(x) for x in tensors]


# The results of an autograd Function, whose backward pass is the rule.
with_backward = _define(
    "with_backward",
    "(Tensor[] results, Tensor[] primals, Tensor[] saved, int rule) -> Tensor[]",
    _like,
)
# ``torch.autograd.grad``.
gradients = _define(
    "gradients", "(Tensor[] inputs, Tensor[] outputs, Tensor[] cotangents) -> Tensor[]", _like
)
# The value of `new` with the gradient of `old`.
rewritten = _define(
    "rewritten", "(Tensor new, Tensor old) -> Tensor", lambda new, old: torch.empty_like(new)
)
# A tensor that the code detached after seeing ``requires_grad`` False. It may get no gradient.
undecided = _define("undecided", "(Tensor x) -> Tensor", torch.empty_like)
# An operand whose gradient would read a tensor that is later changed through ``.data``.
spoiled = _define("spoiled", "(Tensor x) -> Tensor", torch.empty_like)
# The rule's random draws and the generator's next state. `like` has their shapes and dtypes.
drawn = _define("drawn", "(Tensor[] like, Tensor[] inputs, int rule) -> Tensor[]", _like)
# ``ctc_loss`` of each sequence. PyTorch's operator has a second result whose shape depends on data.
ctc_losses = _define(
    "ctc_losses",
    "(Tensor x, Tensor targets, Tensor steps, Tensor counts, int blank, bool finite) -> Tensor",
    lambda x, *_: x.new_empty(x.shape[1]),
)
# A length that depends on data.
measured = _define("measured", "(Tensor x, int dim) -> ()", lambda x, dim: None)
torch.fx.node.has_side_effect(measured)
# A condition. If it is false, the call raises ValueError.
valid = _define("valid", "(Tensor x, str message) -> ()", lambda x, message: None)
torch.fx.node.has_side_effect(valid)
# An unused result, whose operator must still make its run-time checks.
made = _define("made", "(Tensor x) -> ()", lambda x: None)
torch.fx.node.has_side_effect(made)


def keyed(key: torch.Tensor, operator: OpOverload, *args: object, **kwargs: object) -> NoReturn:
    """Marks a call of a random operator, which gives the same draws for the same key."""
    raise NotImplementedError
