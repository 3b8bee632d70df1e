"""Parameters, buffers and the random key, by name."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import torch

from jaxlinker.graph import TensorType
from jaxlinker.ops.arguments import coerce
from jaxlinker.ops.base import Shared
from jaxlinker.pickles import Portable
from jaxlinker.torch.run.tensors import own
from jaxlinker.torch.translate.tuning import stored_order
from jaxlinker.torch.translate.types import type_of

KEY = "random_key"


class Slot(Portable):
    """One piece of state, whose dtype and shape are fixed.

    It is stored with its axes in `order` if there is one, and read and written in PyTorch's.
    """

    def __init__(self, name: str, tensor: torch.Tensor, order: tuple[int, ...] | None) -> None:
        self.type: TensorType = type_of(tensor)
        self.order = order
        self.stored = Shared(own(tensor if order is None else tensor.permute(order)), name)

    def get_value(self) -> jax.Array:
        if self.order is None:
            return self.stored.value
        with jax.enable_x64(True), jax.core.eval_context():
            return self.stored.value.transpose(np.argsort(self.order))

    def set_value(self, value: Any) -> None:
        with jax.enable_x64(True):
            value = own(value) if isinstance(value, torch.Tensor) else value
            value = coerce(value, self.type, f"the state's {self.stored.name!r}")
            self.stored.set_value(value if self.order is None else value.transpose(self.order))


def _identity(tensor: torch.Tensor) -> Any:
    """Return what tied tensors have in common, even after a program is saved and loaded."""
    if tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class State(Portable):
    """Copies of a program's tensors. `names` maps each name to the first that its tensor has."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        nodes = program.graph.find_nodes(op="placeholder")
        specs = program.graph_signature.input_specs
        readers = {spec.target: node for spec, node in zip(specs, nodes)}
        self.slots: dict[str, Slot] = {}
        self.names: dict[str, str] = {}
        tensors = dict([*program.named_parameters(), *program.named_buffers()])
        ties: dict[Any, list[str]] = {}
        for name, tensor in tensors.items():
            ties.setdefault(_identity(tensor), []).append(name)
        for tied in ties.values():
            self.names.update(dict.fromkeys(tied, tied[0]))
            order = stored_order([readers[name] for name in tied])
            self.slots[tied[0]] = Slot(tied[0], tensors[tied[0]], order)
        self.key_name = KEY
        while self.key_name in self.names:
            self.key_name += "_"
        self._seed: int | None = None

    def seed(self, seed: int) -> None:
        """Restart the random draws, those of programs that are linked later included."""
        words = key_from(seed)
        self._seed = seed
        if self.key_name in self.slots:
            self.slots[self.key_name].set_value(words)

    def add_key(self) -> None:
        """Give the state a random key, unless it has one."""
        if self.key_name not in self.slots:
            words = torch.from_numpy(key_from(self._seed))
            self.slots[self.key_name] = Slot(self.key_name, words, None)


def key_from(seed: int | None) -> np.ndarray:
    """Return the words of a key. Without a seed they come from PyTorch's generator."""
    if seed is None:
        return torch.randint(2**32, (2,), device="cpu").numpy().astype("uint32")
    return np.random.SeedSequence(seed).generate_state(2)
