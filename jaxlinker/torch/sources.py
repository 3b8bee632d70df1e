"""Exporting a module, at first and again for other arguments."""

from __future__ import annotations

import copy
import pickle
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from jaxlinker.torch.arguments import Call
from jaxlinker.torch.backward import DROPPED, hooks_of, watching


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _copy_with(module: torch.nn.Module, make: Callable[[str, Any], Any]) -> torch.nn.Module:
    """Return a deep copy of a module, with other tensors for its parameters and buffers."""
    memo = {}
    for name, old in _tensors(module).items():
        new = make(name, old)
        is_parameter = isinstance(old, torch.nn.Parameter)
        memo[id(old)] = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
    for inner in module.modules():
        for value in vars(inner).values():
            # What autograd made, such as a normalised weight, refuses to be copied.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo.setdefault(id(value), value.detach().clone())
    return copy.deepcopy(module, memo)


def _numbers(module: torch.nn.Module) -> dict[str, str]:
    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, inner in module.named_modules()
        for name, value in vars(inner).items()
        if isinstance(value, int | float)
    }


@contextmanager
def _warning_of_counters(module: torch.nn.Module) -> Iterator[None]:
    """Warn if a forward pass changes a Python number of the module, which export bakes in."""
    before, after = _numbers(module), {}
    # Export restores the attributes before it returns.
    with module.register_forward_hook(lambda *_: after.update(_numbers(module))):
        yield
    if changed := [name for name, old in before.items() if after.get(name, old) != old]:
        warnings.warn(
            f"The module changes {', '.join(changed)}, but a Python number does not last from call "
            "to call: register it as a buffer",
            stacklevel=2,
        )


def export(
    module: torch.nn.Module, call: Call, device: Any, batched: Sequence[int] = ()
) -> torch.export.ExportedProgram:
    """Export a module for arguments of these shapes, and these Python values.

    The leaves at the positions `batched` may have any first length.
    """

    # Fresh tensors, because export would take one that is passed twice for a single argument.
    def example(x: Any, name: str | None) -> Any:
        if name is None:
            return x
        if isinstance(x, torch.Tensor):
            return torch.empty_like(x)
        return torch.empty(x.shape, dtype=getattr(torch, name), device=device)

    # Where gradients are off already, export leaves no trace of a no_grad region.
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*_flat_weights")  # PyTorch's, at its own LSTM.
        leaves = list(map(example, call.leaves, call.dtypes))
        shapes = torch.export.ShapesCollection() if batched else None
        for position in batched:
            shapes[leaves[position]] = {0: torch.export.Dim.DYNAMIC}  # type: ignore[index]
        args, kwargs = call.spec.unflatten(leaves)
        with _warning_of_counters(module), watching() as dropped:
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    program.graph_module.meta[DROPPED] = [*hooks_of(module), *dropped]
    return program


class Blueprint:
    """A module as it was when it was compiled, without its weights, to export it again."""

    def __init__(self, module: torch.nn.Module, device: torch.device) -> None:
        self._device = device
        self._devices = {name: tensor.device for name, tensor in _tensors(module).items()}
        self._originals = {name: weakref.ref(tensor) for name, tensor in _tensors(module).items()}
        self._module: torch.nn.Module | None = None
        self._lost = ""
        self._hooks = hooks_of(module)  # The copies of parameters have none.
        try:
            self._module = _copy_with(module, lambda _, x: torch.empty_like(x, device="meta"))
        except (TypeError, RuntimeError, copy.Error):  # It holds a lock, a file or the like.
            self._module, self._devices = module, {}

    def __deepcopy__(self, memo: Any) -> Blueprint:
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_originals": {}}
        try:
            pickle.dumps(self._module)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            state.update(_module=None, _lost=str(error))
        return state

    def export(self, call: Call, batched: Sequence[int] = ()) -> torch.export.ExportedProgram:
        """Export the module for a call."""
        module = self._module
        if module is None:
            raise ValueError(
                "these arguments need a new export, but this function was pickled without its "
                f"module, which cannot be pickled: {self._lost}"
            )
        if devices := self._devices:
            module = _copy_with(module, lambda name, x: torch.empty_like(x, device=devices[name]))
        call = call._replace(leaves=list(map(self._moved, call.leaves)))
        program = export(module, call, self._device, batched)
        program.graph_module.meta[DROPPED] += self._hooks
        return program

    def _moved(self, x: Any) -> Any:
        return torch.empty_like(x, device=self._device) if isinstance(x, torch.Tensor) else x

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """Return the name of one of the original's tensors, which a closure may still reach."""
        return next((name for name, held in self._originals.items() if held() is tensor), None)
