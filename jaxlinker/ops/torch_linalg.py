"""Factorisations, systems and functions of stacks of matrices."""

from dataclasses import dataclass
from typing import Any

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class MatrixFunction(Op):
    """The function `name` of its inputs and then of `options`. It has `results` outputs."""

    name: str
    options: tuple[Any, ...] = ()
    results: int = 1

    @property
    def n_outputs(self) -> int:
        return self.results
