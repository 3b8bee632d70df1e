"""Exporting a module, at first and again for other arguments."""

from __future__ import annotations

import copy
import pickle
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from jaxlinker.pickles import Portable
from jaxlinker.torch import upstream
from jaxlinker.torch.capture.backward import hooks_of
from jaxlinker.torch.capture.forward import watched_export
from jaxlinker.torch.capture.marks import NOTES
from jaxlinker.torch.capture.snapshot import Snapshot
from jaxlinker.torch.capture.weights import fits
from jaxlinker.torch.run.arguments import FlatCall
from jaxlinker.torch.run.state import State

# Where a call has a size: a leaf and its axis, or None for a leaf that is an integer.
SizeIndex = tuple[int, int | None]


def tensors_by_name(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return a module's parameters and buffers, each under its first name."""
    return dict([*module.named_parameters(), *module.named_buffers()])


def copy_with(
    module: torch.nn.Module, make: Callable[[str, Any], Any], memo: dict[int, Any] | None = None
) -> torch.nn.Module:
    """Return a deep copy of a module, with other tensors for its parameters and buffers.

    `memo` gets the id of everything that is copied.
    """
    memo = {} if memo is None else memo
    with torch.inference_mode(False), torch.no_grad():
        for name, old in tensors_by_name(module).items():
            new = make(name, old)
            is_parameter = isinstance(old, torch.nn.Parameter)
            memo[id(old)] = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
        for inner in module.modules():
            for value in upstream.pytree.tree_leaves(vars(inner)):
                # What autograd made, such as a normalised weight, refuses to be copied.
                if isinstance(value, torch.Tensor) and not value.is_leaf:
                    memo.setdefault(id(value), value.detach().clone())
        return copy.deepcopy(module, memo)


@contextmanager
def _attributes_kept(module: torch.nn.Module) -> Iterator[None]:
    """Export puts copies in the place of a module's lists and dicts."""
    before = [(vars(inner), dict(vars(inner))) for inner in module.modules()]
    try:
        yield
    finally:
        for attributes, old in before:
            attributes.update(old)


def export(
    module: torch.nn.Module,
    call: FlatCall,
    device: Any,
    opened: Mapping[SizeIndex, Any] | None = None,
    lengths: Mapping[int, int] | None = None,
    unkept: Collection[str] = (),
) -> torch.export.ExportedProgram:
    """Export a module for arguments of these shapes, and these Python values.

    `opened` has a ``torch.export.Dim`` for each size that may differ. `lengths` fixes some of those
    that depend on data. Only a program for fixed sizes gets the strides of the arguments.
    The buffers that `unkept` names are no part of the state.
    """

    # Fresh tensors, because export would take one that is passed twice for a single argument.
    def example(x: Any, name: str | None) -> Any:
        if name is None:
            return x
        if not isinstance(x, torch.Tensor):
            return torch.empty(x.shape, dtype=getattr(torch, name), device=device)
        where = x.device if x.device.type == device.type or not x.ndim else device
        if opened or x.is_contiguous():
            return torch.empty(x.shape, dtype=x.dtype, device=where)
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=where)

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
        with _attributes_kept(module), upstream.symbols_as_ints() if opened else nullcontext():
            return watched_export(module, run, lengths or {}, call.repeats(), unkept)


def lengths_at(program: torch.export.ExportedProgram, places: Sequence[SizeIndex]) -> list[Any]:
    """Return the integers or symbols that a program has for some sizes of its arguments."""
    nodes = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"))
    examples = [node.meta.get("val") for spec, node in nodes if spec.kind is InputKind.USER_INPUT]
    return [examples[i] if axis is None else examples[i].shape[axis] for i, axis in places]


class ModuleCopy(Portable):
    """A module as it was at one moment, without the weights that the state has.

    It finds the module's own parts and weights for as long as the user keeps them.
    """

    pickled_as = "Blueprint"

    def __init__(
        self,
        module: torch.nn.Module,
        device: torch.device,
        devices: Mapping[str, torch.device] | None = None,
    ) -> None:
        tensors = tensors_by_name(module)
        self._device = device
        self._devices = {n: x.device for n, x in tensors.items()} if devices is None else devices
        self._originals = {name: weakref.ref(tensors[name]) for name in self._devices}
        self._unkept = tensors.keys() - self._devices
        self._parts = {path: weakref.ref(part) for path, part in module.named_modules()}
        self._module: torch.nn.Module | None = module
        self._lost = ""
        self._hooks = hooks_of(module)  # The copies of parameters have none.
        copied: dict[int, Any] = {}
        try:
            twin = self._copy(lambda _, x: torch.empty_like(x, device="meta"), copied)
        except (TypeError, RuntimeError, copy.Error):  # It holds a lock, a file or the like.
            self._devices = {}
            return
        # A hook that closes over the module would fill the original's dict, and not the copy's.
        can_serve = not any(x.is_meta or x.is_inference() for x in tensors.values())
        if can_serve and Snapshot(twin).reaches(copied):
            self._devices = {}
        else:
            self._module = twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_unkept": set()} | state, _parts={})

    def __deepcopy__(self, memo: Any) -> ModuleCopy:
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {**vars(self), "_originals": {}, "_parts": {}}
        try:
            pickle.dumps(self._module)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            state.update(_module=None, _lost=str(error))
        return state

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def has_module(self) -> bool:
        """False after a pickle that had to leave it out."""
        return self._module is not None

    def export(
        self,
        call: FlatCall,
        opened: Mapping[SizeIndex, Any] | None = None,
        lengths: Mapping[int, int] | None = None,
    ) -> torch.export.ExportedProgram:
        """Export the module for a call."""
        module = self._kept()
        if self._devices:
            module = self._copy(lambda name, x: torch.empty_like(x, device=self._devices[name]))
        unkept = self._unkept
        program = export(module, call, self._device, opened, lengths, unkept)
        program.graph_module.meta[NOTES].dropped += self._hooks
        return program

    def filled(
        self, weight: Callable[[str, torch.Tensor, torch.device], torch.Tensor]
    ) -> tuple[torch.nn.Module, dict[int, torch.Tensor]]:
        """Return the module with ``weight(name, like, device)`` for its weights.

        Also return what must stand for each of the user's own, which a closure may reach.
        """
        module, devices = self._kept(), self._devices
        originals = {name: x for name, held in self._originals.items() if (x := held()) is not None}
        if module is self.originals().get(""):  # It cannot be copied.
            made = {
                name: weight(name, x, x.device).requires_grad_(x.requires_grad)
                for name, x in originals.items()
            }
        else:
            module = self._copy(lambda name, x: weight(name, x, devices[name]))
            made = tensors_by_name(module)
        return module, {id(x): made[name] for name, x in originals.items()}

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """Return the name of one of the original's tensors, which a closure may still reach."""
        for name, held in self._originals.items():
            x = held()
            if x is tensor or (x is not None and x.is_inference() and x.is_set_to(tensor)):
                return name
        return None

    def modes(self) -> list[bool]:
        """Return whether each part is in training mode."""
        return [part.training for part in self._module.modules()] if self._module else []

    def originals(self) -> dict[str, torch.nn.Module]:
        """Return the parts of the user's module that are still alive, by path."""
        return {path: part for path, held in self._parts.items() if (part := held()) is not None}

    def original_weights(self, state: State) -> dict[str, torch.Tensor]:
        """Return the tensors that those parts have now, under the names of the state's."""
        found = {
            f"{path}.{name}".lstrip("."): x
            for path, part in self.originals().items()
            for held in upstream.parts_of(part)[1:]
            for name, x in held.items()
        }
        return {name: x for name, x in found.items() if _is_in(state, name, x)}

    def snapshot(self, weights: Iterable[Any], ignored: Collection[str]) -> Snapshot | None:
        """Return what the module's code can read now, where the user's parts are alive in those."""
        if self._module is None:
            return None
        own = [*weights, *(x for x in tensors_by_name(self._module).values() if x.is_meta)]
        return Snapshot(self._module, set(map(id, own)), self._stand_ins(), ignored)

    def renewed(self, state: State) -> ModuleCopy:
        """Return a blueprint of the module as it is now."""
        module = copy.deepcopy(self._kept(), self._stand_ins())
        tensors, first = tensors_by_name(module), dict[str, int]()
        for name, x in module.named_parameters(remove_duplicate=False):
            tie = first.setdefault(state.names.get(name, name), x.data_ptr())
            if not (_is_in(state, name, x) and tie == x.data_ptr()):
                raise ValueError(
                    f"The module's parameter {name!r} is new, or has another shape or dtype than "
                    "in f.state: compile the module again"
                )
        devices = {
            name: self._devices.get(name, self._device if x.is_meta else x.device)
            for name, x in tensors.items()
            if _is_in(state, name, x)
        }
        return ModuleCopy(module, self._device, devices)

    def _stand_ins(self) -> dict[int, Any]:
        originals, twins = self.originals(), self._kept().named_modules()
        return {id(twin): originals[path] for path, twin in twins if path in originals}

    def _kept(self) -> torch.nn.Module:
        if self._module is None:
            raise ValueError(
                "these arguments need a new export, but this function was pickled without its "
                f"module, which cannot be pickled: {self._lost}"
            )
        return self._module

    def _copy(
        self,
        weight: Callable[[str, torch.Tensor], torch.Tensor],
        memo: dict[int, Any] | None = None,
    ) -> torch.nn.Module:
        def make(name: str, x: torch.Tensor) -> torch.Tensor:
            return weight(name, x) if name in self._devices else x.clone()

        return copy_with(self._kept(), make, memo)


def _is_in(state: State, name: str, tensor: torch.Tensor | None) -> bool:
    is_named = tensor is not None and name in state.names
    return is_named and fits(state.slots[state.names[name]], tensor)
