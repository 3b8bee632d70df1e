"""Parameters, buffers and the random key, by name."""

from collections.abc import Hashable, Mapping

import jax
import numpy as np
import torch

from jaxlinker.graph import TensorType
from jaxlinker.ops.arguments import coerce
from jaxlinker.ops.base import Shared
from jaxlinker.pickles import Portable
from jaxlinker.torch.capture.graphs import inputs_of
from jaxlinker.torch.run.tensors import on_host, own
from jaxlinker.torch.translate.tuning import stored_order
from jaxlinker.torch.translate.types import type_of

KEY = "random_key"


class Slot(Portable):
    """One entry of the state, whose dtype and shape are fixed.

    If `order` is given, it is stored with its axes in that order, but read and written as usual.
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

    def view(self) -> torch.Tensor:
        """Return the value as a tensor. It may share the memory, so nothing may write to it."""
        tensor = on_host(self.stored.value)
        return tensor if self.order is None else tensor.permute(np.argsort(self.order).tolist())

    def set_value(self, value: object) -> None:
        with jax.enable_x64(True):
            value = own(value) if isinstance(value, torch.Tensor) else value
            array = coerce(value, self.type, f"the state's {self.stored.name!r}")
            self.stored.set_value(array if self.order is None else array.transpose(self.order))


def _identity(tensor: torch.Tensor) -> Hashable:
    """Return what tied tensors have in common, even after a program is saved and loaded."""
    if tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class State(Portable):
    """Copies of a program's tensors. `names` maps each name to the first that its tensor has."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        nodes = {spec.target: node for spec, node in inputs_of(program)}
        self.slots: dict[str, Slot] = {}
        self.names: dict[str, str] = {}
        tensors = dict([*program.named_parameters(), *program.named_buffers()])
        ties: dict[Hashable, list[str]] = {}
        for name, tensor in tensors.items():
            ties.setdefault(_identity(tensor), []).append(name)
        for tied in ties.values():
            self.names.update(dict.fromkeys(tied, tied[0]))
            order = stored_order([nodes[name] for name in tied])
            self.slots[tied[0]] = Slot(tied[0], tensors[tied[0]], order)
        self.key_name = KEY
        while self.key_name in self.names:
            self.key_name += "_"
        self._seed: int | None = None

    def has(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether there is an entry of this name, with the tensor's shape and dtype."""
        return name in self.names and self.slots[self.names[name]].type == type_of(tensor)

    def by_entry(self, values: Mapping[str, object]) -> dict[str, object]:
        """Return values under the names of their entries, which tied tensors share."""
        return {self.names.get(name, name): value for name, value in values.items()}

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
    """Return the two uint32 of a key. Without a seed they come from PyTorch's generator."""
    if seed is None:
        return torch.randint(2**32, (2,), device="cpu").numpy().astype("uint32")
    return np.random.SeedSequence(seed).generate_state(2)
