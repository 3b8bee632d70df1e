"""The call of ``torch.export``, and the copy of a module that later exports use."""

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
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import Module

from jaxlinker import released
from jaxlinker.pickles import Portable
from jaxlinker.torch import upstream
from jaxlinker.torch.capture.backward import hooks_of
from jaxlinker.torch.capture.encoder import Caller
from jaxlinker.torch.capture.forward import export_with_marks
from jaxlinker.torch.capture.graphs import user_inputs
from jaxlinker.torch.capture.marks import NOTES
from jaxlinker.torch.capture.snapshot import Snapshot
from jaxlinker.torch.run.arguments import FlatCall
from jaxlinker.torch.run.state import State

# Names one size of a call: the position of a leaf and its axis, which is None for an integer.
SizeIndex = tuple[int, int | None]


def tensors_by_name(module: Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers, each under its first name."""
    return dict([*module.named_parameters(), *module.named_buffers()])


def copy_with(
    module: Module, make: Callable[[str, Tensor], Tensor], memo: dict[int, object] | None = None
) -> Module:
    """Return a deep copy of a module, with other tensors for its parameters and buffers.

    `memo` gets the id of everything that is copied.
    """
    memo = {} if memo is None else memo
    with torch.inference_mode(False), torch.no_grad():
        for name, old in tensors_by_name(module).items():
            new = make(name, old)
            if isinstance(old, torch.nn.Parameter):
                new = torch.nn.Parameter(new, old.requires_grad)
            if type(new) is torch.nn.Parameter and issubclass(type(old), torch.nn.Parameter):
                new.__class__ = type(old)  # type: ignore[assignment]
            if type(new) is type(old):
                vars(new).update(vars(old) | vars(new))
            memo[id(old)] = new
        for inner in module.modules():
            for value in upstream.pytree.tree_leaves(vars(inner)):
                # `deepcopy` refuses a tensor that is no leaf, such as a normalized weight.
                if isinstance(value, Tensor) and not value.is_leaf:
                    memo.setdefault(id(value), value.detach().clone())
        return copy.deepcopy(module, memo)


@contextmanager
def _attributes_preserved(module: Module) -> Iterator[None]:
    """Restore a module's attributes, since export replaces its lists and dicts by copies."""
    before = [(vars(inner), dict(vars(inner))) for inner in module.modules()]
    try:
        yield
    finally:
        for attributes, old in before:
            attributes.update(old)


def export(
    module: Module,
    call: FlatCall,
    device: torch.device,
    dynamic: Mapping[SizeIndex, object] | None = None,
    lengths: Mapping[int, int] | None = None,
    not_in_state: Collection[str] = (),
) -> ExportedProgram:
    """Export a module for arguments of these shapes, and these Python values.

    `dynamic` has a ``torch.export.Dim`` for each size that may differ. `lengths` fixes some that
    depend on data. Only a program for fixed sizes gets the strides of the arguments.
    `not_in_state` names the buffers that ``f.state`` does not hold.
    """

    # Fresh tensors, because export would take one that is passed twice for a single argument.
    def example(x: Any, name: str | None) -> Any:
        if name is None:
            return x
        if not isinstance(x, Tensor):
            return torch.empty(x.shape, dtype=getattr(torch, name), device=device)
        where = x.device if x.device.type == device.type or not x.ndim else device
        if dynamic or x.is_contiguous():
            return torch.empty(x.shape, dtype=x.dtype, device=where)
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=where)

    caller = Caller.of(call.leaves)
    # Where gradients are off already, export leaves no trace of a no_grad region.
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*_flat_weights")  # Internal to PyTorch's LSTM.
        leaves = list(map(example, call.leaves, call.dtypes))
        shapes = torch.export.ShapesCollection()
        for (position, axis), dim in (dynamic or {}).items():
            if axis is None:
                leaves[position] = upstream.IntWrapper(leaves[position])
                shapes[leaves[position]] = dim
            else:
                shapes[leaves[position]][axis] = dim
        args, kwargs = call.spec.unflatten(leaves)
        options: dict[str, Any] = {"dynamic_shapes": shapes if dynamic else None, "strict": False}
        run = partial(torch.export.export, module, args, kwargs, **options)
        as_ints = upstream.symbols_as_ints() if dynamic else nullcontext()
        named = upstream.keywords_named(module, len(args), kwargs if dynamic else ())
        with _attributes_preserved(module), as_ints, named:
            return export_with_marks(
                module, run, lengths or {}, call.repeats(), not_in_state, caller
            )


def lengths_at(program: ExportedProgram, indices: Sequence[SizeIndex]) -> list[Any]:
    """Return the integers or symbols that a program has for some sizes of its arguments."""
    examples: list[Any] = [node.meta.get("val") for node in user_inputs(program)]
    return [examples[i] if axis is None else examples[i].shape[axis] for i, axis in indices]


class ModuleCopy(Portable):
    """A copy of a module at one moment, with meta tensors for the weights that the state holds.

    It has weak references to the user's submodules and weights. It holds the user's module itself
    if that cannot be copied, or if a copy would behave differently.
    """

    pickled_as = "Blueprint"

    def __init__(
        self,
        module: Module,
        device: torch.device,
        devices: Mapping[str, torch.device] | None = None,
    ) -> None:
        tensors = tensors_by_name(module)
        self._device = device
        self._devices = {n: x.device for n, x in tensors.items()} if devices is None else devices
        self._originals = {name: weakref.ref(tensors[name]) for name in self._devices}
        self._unkept = tensors.keys() - self._devices
        self._parts = {path: weakref.ref(part) for path, part in module.named_modules()}
        self._module: Module | None = module
        self._lost = ""
        self._hooks = hooks_of(module)  # The copies of parameters have none.
        copied: dict[int, object] = {}
        try:
            duplicate = self._copy(lambda _, x: torch.empty_like(x, device="meta"), copied)
        except (TypeError, RuntimeError, copy.Error):  # It holds a lock, a file or the like.
            self._devices = {}
            return
        # A hook that closes over the module would fill the original's dict, and not the copy's.
        is_usable = not any(x.is_meta or x.is_inference() for x in tensors.values())
        if is_usable and Snapshot(duplicate).reaches(copied):
            self._devices = {}
        else:
            self._module = duplicate

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(released.module_copy(state))

    def __deepcopy__(self, memo: object) -> ModuleCopy:
        return self

    def __getstate__(self) -> dict[str, object]:
        state = {**vars(self), "_originals": {}, "_parts": {}}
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
        dynamic: Mapping[SizeIndex, object] | None = None,
        lengths: Mapping[int, int] | None = None,
    ) -> ExportedProgram:
        """Export the module for a call."""
        module = self._require_module()
        if self._devices:
            module = self._copy(lambda name, x: torch.empty_like(x, device=self._devices[name]))
        program = export(module, call, self._device, dynamic, lengths, self._unkept)
        program.graph_module.meta[NOTES].dropped += self._hooks
        return program

    def with_weights(
        self, weight: Callable[[str, Tensor, torch.device], Tensor]
    ) -> tuple[Module, dict[int, Tensor]]:
        """Return the module with ``weight(name, like, device)`` for its weights.

        Also map the id of each of the user's weights to its new one, since a closure may reach it.
        """
        module, devices = self._require_module(), self._devices
        originals = {name: x for name, held in self._originals.items() if (x := held()) is not None}
        if next(module.modules()) is self.originals().get(""):  # It cannot be copied.
            made = {
                name: weight(name, x, x.device).requires_grad_(x.requires_grad)
                for name, x in originals.items()
            }
        else:
            module = self._copy(lambda name, x: weight(name, x, devices[name]))
            made = tensors_by_name(module)
        return module, {id(x): made[name] for name, x in originals.items()}

    def name_of(self, tensor: Tensor) -> str | None:
        """Return the name of one of the original's tensors, which a closure may still reach."""
        for name, held in self._originals.items():
            x = held()
            if x is tensor or (x is not None and x.is_inference() and x.is_set_to(tensor)):
                return name
        return None

    def modes(self) -> list[bool]:
        """Return whether each submodule is in training mode."""
        return [part.training for part in self._module.modules()] if self._module else []

    def originals(self) -> dict[str, Module]:
        """Return the user's submodules that are still alive, by path."""
        return {path: part for path, held in self._parts.items() if (part := held()) is not None}

    def user_weights(self) -> dict[str, Tensor]:
        """Return the parameters and buffers that those submodules have now."""
        return {
            f"{path}.{name}".lstrip("."): x
            for path, part in self.originals().items()
            for held in upstream.parts_of(part)[1:]
            for name, x in held.items()
            if x is not None
        }

    def original_weights(self, state: State) -> dict[str, Tensor]:
        """Return those of `user_weights` that the state has entries for."""
        return {name: x for name, x in self.user_weights().items() if state.has(name, x)}

    def snapshot(self, weights: Iterable[Tensor], ignored: Collection[str]) -> Snapshot | None:
        """Return what the module's code can read now, preferring the user's own submodules."""
        if self._module is None:
            return None
        own = [*weights, *(x for x in tensors_by_name(self._module).values() if x.is_meta)]
        return Snapshot(self._module, set(map(id, own)), self._originals_by_copy(), ignored)

    def refreshed(self, state: State) -> ModuleCopy:
        """Return a copy of the module as it is now."""
        module = copy.deepcopy(self._require_module(), dict(self._originals_by_copy()))
        tensors = tensors_by_name(module)
        first: dict[str, int] = {}
        for name, x in module.named_parameters(remove_duplicate=False):
            tie = first.setdefault(state.names.get(name, name), x.data_ptr())
            if not (state.has(name, x) and tie == x.data_ptr()):
                raise ValueError(
                    f"The module's parameter {name!r} is new, or has another shape or dtype than "
                    "in f.state: compile the module again"
                )
        devices = {
            name: self._devices.get(name, self._device if x.is_meta else x.device)
            for name, x in tensors.items()
            if state.has(name, x)
        }
        fresh = ModuleCopy(module, self._device, devices)
        if "" not in self.originals():  # The hooks went with the user's parameters.
            fresh._hooks = self._hooks
        return fresh

    def _originals_by_copy(self) -> dict[int, Module]:
        originals, copies = self.originals(), self._require_module().named_modules()
        return {id(duplicate): originals[path] for path, duplicate in copies if path in originals}

    def _require_module(self) -> Module:
        if self._module is None:
            raise ValueError(
                "these arguments need a new export, but this function was pickled without its "
                f"module, which cannot be pickled: {self._lost}"
            )
        return self._module

    def _copy(
        self, weight: Callable[[str, Tensor], Tensor], memo: dict[int, object] | None = None
    ) -> Module:
        def make(name: str, x: Tensor) -> Tensor:
            return weight(name, x) if name in self._devices else x.clone()

        return copy_with(self._require_module(), make, memo)
