"""`compile`, and the Function that it returns."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree

from jaxlinker.linker.function import Bound, Function
from jaxlinker.torch.program import link
from jaxlinker.torch.state import State
from jaxlinker.torch.tensors import borrow


class TorchFunction(Function):
    """A compiled PyTorch program."""

    def __init__(self, program: torch.export.ExportedProgram, checks: bool) -> None:
        state = State([*program.named_parameters(), *program.named_buffers()])
        self._linked = link(program, state, checks)
        super().__init__(state.cells)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        leaves = pytree.tree_leaves((args, kwargs))
        passed = [leaves[i] for i in self._linked.passed]
        arguments = [borrow(x) if isinstance(x, torch.Tensor) else x for x in passed]
        return Bound(self._linked.routine, arguments, self._linked.restructure)


def compile(
    module: Any, example_args: Any = (), example_kwargs: Any = None, *, checks: bool = True
) -> Function:
    """Compile a module or an ExportedProgram."""
    if isinstance(module, torch.nn.Module):
        module = torch.export.export(module, tuple(example_args), example_kwargs)
    return TorchFunction(module, checks)
