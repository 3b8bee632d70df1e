"""Parameters, buffers and the random key, by name."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from jaxlinker import ops
from jaxlinker.ops.base import Shared
from jaxlinker.torch.tensors import own

KEY = "random_key"


class State:
    """The cells of a module's tensors. `names` maps each name to the first that its tensor has."""

    def __init__(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.cells: dict[str, Shared] = {}
        self.names: dict[str, str] = {}
        first: dict[int, str] = {}
        for name, tensor in tensors:
            self.names[name] = first.setdefault(id(tensor), name)
            if self.names[name] == name:
                self.cells[name] = Shared(own(tensor), name)

    def add_key(self) -> None:
        """Give the state a random key, drawn from PyTorch's generator."""
        if KEY not in self.cells:
            words = torch.randint(2**32, (2,), device="cpu").numpy().astype("uint32")
            self.cells[KEY] = ops.shared(words, KEY)
