"""The Op for the functions of ``torch.linalg``, beside NumPy's ``matmul`` in linalg.py."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class MatrixFunction(Op):
    """The function `name` of its inputs and then of `options`. It has `results` outputs."""

    name: str
    options: tuple[object, ...] = ()
    results: int = 1

    @property
    def n_outputs(self) -> int:
        return self.results
