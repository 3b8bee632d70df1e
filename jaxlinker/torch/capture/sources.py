"""Exporting a module, at first and again for other arguments."""

from __future__ import annotations

import copy
import pickle
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils.weak import WeakIdKeyDictionary

from jaxlinker.pickles import Portable
from jaxlinker.torch import upstream
from jaxlinker.torch.capture.backward import hooks_of
from jaxlinker.torch.capture.forward import watched_export
from jaxlinker.torch.capture.marks import NOTES
from jaxlinker.torch.capture.modes import tensors_of
from jaxlinker.torch.run.arguments import Call
from jaxlinker.torch.run.tensors import to_numpy

# Where a call has a size: a leaf and its axis, or None for a leaf that is an integer.
Place = tuple[int, int | None]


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
    module: torch.nn.Module,
    call: Call,
    device: Any,
    opened: Mapping[Place, Any] | None = None,
    lengths: Mapping[int, int] | None = None,
) -> torch.export.ExportedProgram:
    """Export a module for arguments of these shapes, and these Python values.

    `opened` has a ``torch.export.Dim`` for each size that may differ. `lengths` fixes some of those
    that depend on data.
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
        shapes: Any = torch.export.ShapesCollection() if opened else None
        for (position, axis), dim in (opened or {}).items():
            if axis is None:
                leaves[position] = upstream.IntWrapper(leaves[position])
                shapes[leaves[position]] = dim
            else:
                shapes[leaves[position]][axis] = dim
        args, kwargs = call.spec.unflatten(leaves)
        run = partial(
            torch.export.export, module, args, kwargs, dynamic_shapes=shapes, strict=False
        )
        with _warning_of_counters(module), upstream.symbols_as_ints() if opened else nullcontext():
            return watched_export(module, run, lengths or {})


def lengths_at(program: torch.export.ExportedProgram, places: Sequence[Place]) -> list[Any]:
    """Return the integers or symbols that a program has for some sizes of its arguments."""
    nodes = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"))
    examples = [node.meta.get("val") for spec, node in nodes if spec.kind is InputKind.USER_INPUT]
    return [examples[i] if axis is None else examples[i].shape[axis] for i, axis in places]


class Blueprint(Portable):
    """A module as it was when it was compiled, without its weights, to export it again."""

    def __init__(self, module: torch.nn.Module, device: torch.device) -> None:
        self._device = device
        self._devices = {name: tensor.device for name, tensor in _tensors(module).items()}
        self._originals = {name: weakref.ref(tensor) for name, tensor in _tensors(module).items()}
        self._module: torch.nn.Module | None = None
        self._lost = ""
        self._checksums = WeakIdKeyDictionary()
        self._hooks = hooks_of(module)  # The copies of parameters have none.
        try:
            self._module = _copy_with(module, lambda _, x: torch.empty_like(x, device="meta"))
        except (TypeError, RuntimeError, copy.Error):  # It holds a lock, a file or the like.
            self._module, self._devices = module, {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _checksums=WeakIdKeyDictionary())

    def __deepcopy__(self, memo: Any) -> Blueprint:
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {**vars(self), "_originals": {}, "_checksums": None}
        try:
            pickle.dumps(self._module)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            state.update(_module=None, _lost=str(error))
        return state

    def export(
        self,
        call: Call,
        opened: Mapping[Place, Any] | None = None,
        lengths: Mapping[int, int] | None = None,
    ) -> torch.export.ExportedProgram:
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
        program = export(module, call, self._device, opened, lengths)
        program.graph_module.meta[NOTES].dropped += self._hooks
        self.note_constants(program)
        return program

    def note_constants(self, program: torch.export.ExportedProgram) -> None:
        """Warn if a tensor from outside the module has changed since an earlier export read it."""
        for x in tensors_of(program.constants):
            if x.layout is not torch.strided or self.name_of(x) is not None:
                continue
            now = zlib.crc32(to_numpy(x).tobytes())
            seen = self._checksums.setdefault(x.untyped_storage(), {})
            if seen.setdefault((x.storage_offset(), x.shape, x.stride()), now) != now:
                warnings.warn(
                    "A tensor that the function closes over has changed since it was compiled. "
                    "This call reads the new values, and calls like the earlier ones the old. "
                    "Compile an nn.Module that holds the tensor, and set it through f.state.",
                    stacklevel=2,
                )
                return

    def _moved(self, x: Any) -> Any:
        return torch.empty_like(x, device=self._device) if isinstance(x, torch.Tensor) else x

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """Return the name of one of the original's tensors, which a closure may still reach."""
        return next((name for name, held in self._originals.items() if held() is tensor), None)
