"""Parameters, buffers and the random key, by name."""

from collections.abc import Container, Hashable, Mapping

import jax
import numpy as np
import torch

from jaxlinker.graph import TensorType
from jaxlinker.linker.run.entries import require_alive
from jaxlinker.lowering.values import is_traced
from jaxlinker.ops.arguments import coerce
from jaxlinker.ops.base import Shared
from jaxlinker.pickles import Portable
from jaxlinker.torch.capture.graphs import inputs_of
from jaxlinker.torch.run.tensors import on_host, own, to_numpy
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
        require_alive({str(self.stored.name): self.stored.value})
        tensor = on_host(self.stored.value)
        return tensor if self.order is None else tensor.permute(np.argsort(self.order).tolist())

    def set_value(self, value: object) -> None:
        with jax.enable_x64(True):
            value = own(value) if isinstance(value, torch.Tensor) else value
            array = coerce(value, self.type, f"the state's {self.stored.name!r}")
            self.stored.set_value(array if self.order is None else array.transpose(self.order))


def _identity(tensor: torch.Tensor) -> Hashable:
    """Return what tied tensors have in common, even after a program is saved and loaded."""
    if tensor.numel() == 0 or tensor.is_meta:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def first_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Map each name to the first that its tensor has, which is that of the state's entry."""
    first: dict[Hashable, str] = {}
    return {name: first.setdefault(_identity(x), name) for name, x in tensors.items()}


def key_name(taken: Container[str]) -> str:
    """Return the name of the random key, beside tensors with these names."""
    name = KEY
    while name in taken:
        name += "_"
    return name


def by_entry(names: Mapping[str, str], values: Mapping[str, object]) -> dict[str, object]:
    """Return values under the names of their entries, which tied tensors share."""
    given: dict[str, str] = {}
    for name, value in values.items():
        other = given.setdefault(names.get(name, name), name)
        if value is values[other]:
            continue
        if is_traced((value, values[other])):
            raise ValueError(f"{other!r} and {name!r} are tied, and traced apart: pass only one")
        if not _are_same(value, values[other]):
            raise ValueError(f"{other!r} and {name!r} are tied, but are given different values")
    return {entry: values[name] for entry, name in given.items()}


def _are_same(*pair: object) -> bool:
    a, b = (to_numpy(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in pair)
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


class State(Portable):
    """Copies of a program's tensors. `names` maps each name to the first that its tensor has."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        nodes = {spec.target: node for spec, node in inputs_of(program)}
        self.slots: dict[str, Slot] = {}
        tensors = dict([*program.named_parameters(), *program.named_buffers()])
        self.names = first_names(tensors)
        ties: dict[str, list[torch.fx.Node]] = {}
        for name, first in self.names.items():
            ties.setdefault(first, []).append(nodes[name])
        for name, tied in ties.items():
            self.slots[name] = Slot(name, tensors[name], stored_order(tied))
        self.key_name = key_name(self.names)
        self._seed: int | None = None

    def has(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether there is an entry of this name, with the tensor's shape and dtype."""
        return name in self.names and self.slots[self.names[name]].type == type_of(tensor)

    def by_entry(self, values: Mapping[str, object]) -> dict[str, object]:
        """Return values under the names of their entries, which tied tensors share."""
        return by_entry(self.names, values)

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
