"""Running a call in eager PyTorch without side effects: on copies, and restoring all generators."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.export.graph_signature import InputKind, OutputKind
from torch.nn import Module, Parameter

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import caches, generators, mappings, modes
from jaxlinker.torch.capture.encoder import Caller, skipping_padding
from jaxlinker.torch.capture.export import ModuleCopy, tensors_by_name
from jaxlinker.torch.capture.marks import Notes
from jaxlinker.torch.capture.modes import (
    Args,
    Func,
    Kwargs,
    is_differentiable,
    map_tensors,
    tensors_of,
)
from jaxlinker.torch.capture.snapshot import Snapshot
from jaxlinker.torch.run.arguments import FlatCall
from jaxlinker.torch.run.state import Slot, State
from jaxlinker.torch.run.tensors import from_numpy, span_of
from jaxlinker.torch.upstream import pytree

# The signs of these factors differ between libraries.
_ANY_SIGN = ("svd", "eig", "linalg_svd", "linalg_eig", "linalg_eigh", "linalg_qr", "qr")
# These may return any of several equal entries.
_ANY_OF_EQUALS = ("topk", "kthvalue", "median", "nanmedian", "mode")
# These may too, but can be made stable, as their translations are.
_SORTS = {
    form: sort
    for sort in (torch.sort, torch.argsort)
    for name in [sort.__name__]
    for form in (sort, getattr(torch.Tensor, name), getattr(torch.ops.aten, name).default)
}
_UNINITIALIZED = ("empty", "new_empty")
# The copy of a slice keeps its storage offset modulo this, to limit the memory that is copied.
_MAX_OFFSET = 1 << 20


class Outcome(NamedTuple):
    """The effects of a call: the leaves of its results and arguments, and the state by name.

    `reseeds` has the states of the global generators of Python and NumPy that it changes.
    """

    results: list[object]
    arguments: Mapping[int, object]
    state: Mapping[str, object]
    reseeds: Mapping[str, bytes]


class EagerRun(modes.Mode):
    """One eager call. With a `seed`, it adds noise to the last digits of every result.

    With `borrows`, it reads the state's parameters without a copy, and raises at a write to one.
    Under any mode PyTorch also skips its fast paths, as it does during an export.
    """

    def __init__(self, seed: int | None = None, borrows: bool = False) -> None:
        super().__init__()
        self._borrowed: set[int] | None = set() if borrows else None
        self.is_undefined = False
        self.copies: dict[int, torch.Tensor] = {}
        self._noise = None if seed is None else torch.Generator().manual_seed(seed)

    def call(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
        if self.copies and any(id(x) in self.copies for x in tensors_of((args, kwargs))):
            args, kwargs = map_tensors(lambda x: self.copies.get(id(x), x), (args, kwargs))
        is_noisy = self._noise is not None
        if is_noisy and function is torch.Tensor.__bool__ and modes.validation_message():
            return True  # Noise takes probabilities off their simplex.
        if function in _SORTS:
            named = dict(zip(("input", "dim", "descending"), args))
            function, args, kwargs = _SORTS[function], (), named | kwargs | {"stable": True}
        result = function(*args, **kwargs)
        name = modes.base_name(function)
        is_legacy = name == "new" and all(isinstance(n, int | torch.Size) for n in args[1:])
        if (is_legacy or name.startswith(_UNINITIALIZED)) and not result.is_meta:
            result.data.fill_(is_noisy)
        if not is_noisy or upstream.is_transformed():
            return result
        operands = [x for x in tensors_of((args, kwargs)) if x.layout is torch.strided]
        if name in _ANY_SIGN or (name in _ANY_OF_EQUALS and _has_ties(operands[0], result)):
            self.is_undefined = True
        old = {x.untyped_storage().data_ptr() for x in operands}
        for y in tensors_of(result):
            if y.layout is torch.strided and y.untyped_storage().data_ptr() not in old:
                self.perturbed(y)
        return result

    @contextmanager
    def active(self) -> Iterator[None]:
        with self, _ReadOnly(self._borrowed) if self._borrowed else nullcontext():
            yield

    def weight(self, slot: Slot, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Return the value of a slot, for the parameter or buffer `like`."""
        value = slot.view()
        if self._borrowed is not None and isinstance(like, Parameter):
            self._borrowed.add(value.untyped_storage().data_ptr())
            return value.to(device)
        return self.perturbed(torch.empty_like(like, device=device).copy_(value))

    def perturbed(self, x: torch.Tensor) -> torch.Tensor:
        """Add noise to the last digits of a tensor, in place. Whole numbers stay exact."""
        if self._noise is None or not is_differentiable(x):
            return x
        values = torch.view_as_real(x.data) if x.is_complex() and not x.is_conj() else x.data
        if values.is_floating_point() and values.itemsize > 1 and all(values.stride()):
            size = torch.finfo(values.dtype).eps * (1 if values.itemsize == 2 else 8)
            signs = torch.rand(values.shape, generator=self._noise, device="cpu") * 2 - 1
            moved = values + values * signs.to(values) * size
            values.copy_(torch.where((values == values.round()) | ~moved.isfinite(), values, moved))
        return x

    def arguments(self, call: FlatCall, device: torch.device) -> list[object]:
        """Return copies of a call's leaves, with their strides and offsets."""

        def copied(x: object) -> torch.Tensor:
            if not isinstance(x, torch.Tensor):
                return self.perturbed(from_numpy(x).to(device))
            is_plain = not x.numel() or (x.is_contiguous() and not x.storage_offset())
            if is_plain or x.is_conj() or x.is_neg():
                return self.perturbed(x.detach().clone())
            offset = x.storage_offset() % _MAX_OFFSET
            span = offset + span_of(x)
            memory = x.detach().as_strided((span,), (1,), x.storage_offset() - offset)
            return self.perturbed(memory.clone()).as_strided(x.shape, x.stride(), offset)

        leaves = [x if name is None else copied(x) for x, name in zip(call.leaves, call.dtypes)]
        for position, x in enumerate(call.leaves):
            if isinstance(x, torch.Tensor) and x.requires_grad:
                leaf = leaves[position].requires_grad_()
                leaves[position] = leaf if x.is_leaf else leaf.clone()
        for position, first in call.repeats():
            leaves[position] = leaves[first]
        return leaves


class _ReadOnly(upstream.TorchDispatchMode):
    """Raises before an operator writes to a storage at one of some addresses."""

    def __init__(self, addresses: set[int]) -> None:
        super().__init__()
        self._addresses = addresses

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo permanently skips the code that it sees here, as in ``torch.cond``."""
        return True

    def __torch_dispatch__(
        self, func: Func, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        names = (parameter.name for parameter in upstream.schema(func).arguments)
        # Batch norm does not declare that it writes to its running statistics.
        running = [x for name, x in (*zip(names, args), *kwargs.items()) if "running_" in name]
        for x in tensors_of([upstream.written_arguments(func, args, kwargs), running]):
            if x.untyped_storage().data_ptr() in self._addresses:
                raise RuntimeError(f"{func} writes to a borrowed parameter")
        return func(*args, **kwargs)


def _has_ties(x: torch.Tensor, result: object) -> bool:
    """Whether an entry that a function has picked from `x` is there twice."""
    if not isinstance(result, tuple):  # It gives no index.
        return False
    values, counts = x.detach().unique(return_counts=True)
    return bool(torch.isin(result[0].detach(), values[counts > 1]).any())


def forked_rng() -> AbstractContextManager[None]:
    """Restore PyTorch's generators after the block."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(devices)


@contextmanager
def without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@contextmanager
def _isolated() -> Iterator[dict[str, bytes]]:
    with forked_rng(), generators.preserved() as before, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The export has shown them.
        yield before


def _leaves(results: object) -> list[object]:
    leaves = pytree.tree_leaves(caches.wrap(results))
    return [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves]


class ModuleReference(NamedTuple):
    """A module, with the weights that the state has now."""

    module_copy: ModuleCopy
    state: State
    notes: Notes

    def outcomes(self, call: FlatCall, run: EagerRun) -> list[Outcome]:
        """Return the outcome of a call, and of a second one if it has side effects in Python."""
        differentiates = self.notes.differentiates
        is_recording = differentiates or torch.is_grad_enabled()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(is_recording),
            # No backward pass follows, so the activations need not pile up.
            nullcontext() if differentiates else saved_tensors_hooks(lambda _: None, lambda x: x),
            _isolated() as start,
        ):
            made: dict[str, torch.Tensor] = {}

            def weight(name: str, like: torch.Tensor, device: torch.device) -> torch.Tensor:
                if (first := self.state.names[name]) not in made:
                    made[first] = run.weight(self.state.slots[first], like, device)
                return made[first]

            module, run.copies = self.module_copy.with_weights(weight)
            before = Snapshot(module, set(map(id, module.parameters())))
            try:
                calls = [False, True] if self.notes.changes_python else [True]
                return [self._once(module, call, run, start, is_last) for is_last in calls]
            finally:
                before.restore()

    def _once(
        self, module: Module, call: FlatCall, run: EagerRun, start: dict[str, bytes], is_last: bool
    ) -> Outcome:
        leaves = run.arguments(call, self.module_copy.device)
        args, kwargs = mappings.unwrap(caches.unwrap(call.spec.unflatten(leaves)))
        # The run has the caller's mode and copies of its arguments, so these speak for themselves.
        caller = Caller.of(())._replace(records=True)
        with run.active(), skipping_padding(caller, Notes()):
            results = _leaves(module(*args, **kwargs))
        state = {
            name: run.copies.get(id(x), x).detach()
            for name, x in tensors_by_name(module).items()
            if name in self.state.slots and self.state.has(name, x)
        }
        if not is_last:  # The next call starts from the same weights.
            results = map_tensors(torch.clone, results)
            weights, state = state, map_tensors(torch.clone, state)
            for name, x in weights.items():
                value = self.state.slots[name].view()
                if x.data_ptr() != value.data_ptr():
                    x.data.copy_(value)
        return Outcome(results, dict(enumerate(leaves)), state, generators.changed(start))


def _without_values(x: torch.Tensor) -> torch.Tensor:
    blank = torch.empty_like(x, device="meta")
    return Parameter(blank, False) if isinstance(x, Parameter) else blank


class ProgramReference:
    """The graph of an ExportedProgram, without its weights."""

    def __init__(self, program: torch.export.ExportedProgram, state: State) -> None:
        self._module, self._signature = program.graph_module, program.graph_signature
        self._state = state
        tensors = {**program.state_dict, **program.constants}
        self._constants = {name: x for name, x in tensors.items() if name not in state.names}
        self._likes = {
            name: (_without_values(tensors[name]), tensors[name].device)
            for name in state.slots
            if name in tensors
        }
        examples = tensors_of([node.meta.get("val") for node in program.graph.nodes])
        self._device = next((x.device for x in examples if not x.is_cpu), torch.device("cpu"))

    def outcomes(self, call: FlatCall, run: EagerRun) -> list[Outcome]:
        slots, names = self._state.slots, self._state.names
        with torch.inference_mode(False), torch.no_grad(), _isolated():
            state = {
                name: run.weight(slots[name], like, device)
                for name, (like, device) in self._likes.items()
            }
            leaves = iter(run.arguments(call, self._device))
            constants = map_tensors(torch.clone, self._constants)
            inputs = [
                next(leaves)
                if spec.kind is InputKind.USER_INPUT
                else state.get(names.get(spec.target, ""), constants.get(spec.target))
                for spec in self._signature.input_specs
            ]
            with run.active(), without_autocast():
                outputs = list(zip(self._signature.output_specs, self._module(*inputs)))
        state |= {names[spec.target]: y for spec, y in outputs if spec.target in names}
        results = [y for spec, y in outputs if spec.kind is OutputKind.USER_OUTPUT]
        return [Outcome(_leaves(results), {}, state, {})]


# What a program was made from, in a form that eager PyTorch can run.
Reference = ModuleReference | ProgramReference
