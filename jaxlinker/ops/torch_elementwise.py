"""Elementwise Ops that follow PyTorch where it and NumPy differ, in values or in gradients."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class Pointwise(Op):
    """The function `name` of inputs that broadcast, after promoting them to one dtype."""

    name: str

    def __repr__(self) -> str:
        return self.name
