"""The elementwise Op with PyTorch's values and gradients, beside NumPy's in elementwise.py."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class Pointwise(Op):
    """The function `name` of inputs that broadcast, after promoting them to one dtype."""

    name: str

    def __repr__(self) -> str:
        return self.name
