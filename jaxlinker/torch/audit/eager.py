"""A call in eager PyTorch that leaves no trace: on copies, and with every generator put back."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.export.graph_signature import InputKind, OutputKind

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import caches, generators
from jaxlinker.torch.capture.export import ModuleCopy, tensors_by_name
from jaxlinker.torch.capture.marks import Notes
from jaxlinker.torch.capture.modes import Mode, base_name, can_move, tensors_of, with_tensors
from jaxlinker.torch.capture.snapshot import Snapshot
from jaxlinker.torch.capture.validation import complaint
from jaxlinker.torch.capture.weights import fits, view_of
from jaxlinker.torch.run.arguments import FlatCall
from jaxlinker.torch.run.state import Slot, State
from jaxlinker.torch.run.tensors import from_numpy, span_of
from jaxlinker.torch.upstream import pytree

# The signs of these factors are each library's own.
_ANY_SIGN = ("svd", "eig", "linalg_svd", "linalg_eig", "linalg_eigh", "linalg_qr", "qr")
# These may return any of several equal entries.
_ANY_OF_EQUALS = ("topk", "kthvalue", "median", "nanmedian", "mode")
# These may too, but can be told to keep their order, as ours do.
_SORTS = {
    form: sort
    for sort in (torch.sort, torch.argsort)
    for name in [sort.__name__]
    for form in (sort, getattr(torch.Tensor, name), getattr(torch.ops.aten, name).default)
}
_UNSET = ("empty", "new_empty")
# The copy of a slice keeps its offset up to so many entries, and nothing before those.
_OFFSETS = 1 << 20


class Outcome(NamedTuple):
    """What a call leaves: the leaves of its results and arguments, and the state by name.

    `reseeds` has the global generators of Python and NumPy that it moves.
    """

    results: list[Any]
    arguments: Mapping[int, Any]
    state: Mapping[str, torch.Tensor]
    reseeds: Mapping[str, bytes]


class EagerRun(Mode):
    """One eager call. With a `seed`, every function rounds a little differently than it does.

    One that `borrows` reads the parameters where the state has them, and fails at a write to one.
    Under a mode PyTorch also takes none of the shortcuts that export cannot see.
    """

    def __init__(self, seed: int | None = None, borrows: bool = False) -> None:
        super().__init__()
        self._borrowed: set[int] | None = set() if borrows else None
        self.is_undefined = False
        self.copies: dict[int, torch.Tensor] = {}
        self._noise = None if seed is None else torch.Generator().manual_seed(seed)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.copies and any(id(x) in self.copies for x in tensors_of((args, kwargs))):
            args, kwargs = with_tensors(lambda x: self.copies.get(id(x), x), (args, kwargs))
        if self._noise is not None and function is torch.Tensor.__bool__ and complaint():
            return True  # Noise takes probabilities off their simplex.
        if function in _SORTS:
            named = dict(zip(("input", "dim", "descending"), args))
            function, args, kwargs = _SORTS[function], (), named | kwargs | {"stable": True}
        result = function(*args, **kwargs)
        name = base_name(function)
        is_legacy = name == "new" and all(isinstance(n, int | torch.Size) for n in args[1:])
        if (is_legacy or name.startswith(_UNSET)) and not result.is_meta:
            result.data.fill_(self._noise is not None)
        if self._noise is None or upstream.is_transformed():
            return result
        operands = [x for x in tensors_of((args, kwargs)) if x.layout is torch.strided]
        if name in _ANY_SIGN or (name in _ANY_OF_EQUALS and _has_ties(operands[0], result)):
            self.is_undefined = True
        old = {x.untyped_storage().data_ptr() for x in operands}
        for y in tensors_of(result):
            if y.layout is torch.strided and y.untyped_storage().data_ptr() not in old:
                self.shaken(y)
        return result

    @contextmanager
    def active(self) -> Iterator[None]:
        with self, _ReadOnly(self._borrowed) if self._borrowed else nullcontext():
            yield

    def weight(self, slot: Slot, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Return the value of a slot, for the parameter or buffer `like`."""
        value = view_of(slot)
        if self._borrowed is not None and isinstance(like, torch.nn.Parameter):
            self._borrowed.add(value.untyped_storage().data_ptr())
            return value.to(device)
        return self.shaken(torch.empty_like(like, device=device).copy_(value))

    def shaken(self, x: torch.Tensor) -> torch.Tensor:
        """Move the last digits of a tensor, in place. Whole numbers are exact, and stay."""
        if self._noise is None or not can_move(x):
            return x
        values = torch.view_as_real(x.data) if x.is_complex() and not x.is_conj() else x.data
        if values.is_floating_point() and values.itemsize > 1 and all(values.stride()):
            size = torch.finfo(values.dtype).eps * (1 if values.itemsize == 2 else 8)
            signs = torch.rand(values.shape, generator=self._noise, device="cpu") * 2 - 1
            moved = values + values * signs.to(values) * size
            values.copy_(torch.where((values == values.round()) | ~moved.isfinite(), values, moved))
        return x

    def arguments(self, call: FlatCall, device: torch.device) -> list[Any]:
        """Return copies of a call's leaves, which lie in memory as they do."""

        def copied(x: Any) -> torch.Tensor:
            if not isinstance(x, torch.Tensor):
                return self.shaken(from_numpy(x).to(device))
            is_plain = not x.numel() or (x.is_contiguous() and not x.storage_offset())
            if is_plain or x.is_conj() or x.is_neg():
                return self.shaken(x.detach().clone())
            offset = x.storage_offset() % _OFFSETS
            span = offset + span_of(x)
            memory = x.detach().as_strided((span,), (1,), x.storage_offset() - offset)
            return self.shaken(memory.clone()).as_strided(x.shape, x.stride(), offset)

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
        """Otherwise Dynamo gives up for good on the code that it meets, as on ``torch.cond``."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = upstream.schema(func), kwargs or {}
        given = dict(zip((parameter.name for parameter in schema.arguments), args)) | kwargs
        for parameter in schema.arguments:
            is_written = parameter.alias_info is not None and parameter.alias_info.is_write
            if is_written or "running_" in parameter.name:  # Batch norm does not declare those.
                for x in tensors_of(given.get(parameter.name)):
                    if x.untyped_storage().data_ptr() in self._addresses:
                        raise RuntimeError(f"{func} writes to a borrowed parameter")
        return func(*args, **kwargs)


def _has_ties(x: torch.Tensor, result: Any) -> bool:
    """Whether an entry that a function has picked from `x` is there twice."""
    if not isinstance(result, tuple):  # It gives no index.
        return False
    values, counts = x.detach().unique(return_counts=True)
    return bool(torch.isin(result[0].detach(), values[counts > 1]).any())


class Source(Protocol):
    """What a program was made from."""

    def outcomes(self, call: FlatCall, run: EagerRun) -> list[Outcome]:
        """Return what a call gives, and what it gives again if Python's state has changed."""


def forked_rng() -> AbstractContextManager[None]:
    """Put PyTorch's generators back after the block."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(devices)


@contextmanager
def _aside() -> Iterator[dict[str, bytes]]:
    with forked_rng(), generators.kept() as before, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The export has shown them.
        yield before


def _leaves(results: Any) -> list[Any]:
    leaves = pytree.tree_leaves(caches.hold(results))
    return [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves]


class ModuleSource(NamedTuple):
    """A module, with the weights that the state has now."""

    blueprint: ModuleCopy
    state: State
    notes: Notes

    def outcomes(self, call: FlatCall, run: EagerRun) -> list[Outcome]:
        differentiates = self.notes.differentiates
        is_recording = differentiates or torch.is_grad_enabled()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(is_recording),
            # No backward pass follows, so the activations need not pile up.
            nullcontext() if differentiates else saved_tensors_hooks(lambda _: None, lambda x: x),
            _aside() as start,
        ):
            made: dict[str, torch.Tensor] = {}

            def weight(name: str, like: torch.Tensor, device: torch.device) -> torch.Tensor:
                if (first := self.state.names[name]) not in made:
                    made[first] = run.weight(self.state.slots[first], like, device)
                return made[first]

            module, run.copies = self.blueprint.filled(weight)
            before, found = Snapshot(module, set(map(id, module.parameters()))), []
            try:
                for is_last in [False] * self.notes.changes_python + [True]:
                    found.append(self._once(module, call, run, start, is_last))
            finally:
                before.restore()
        return found

    def _once(
        self,
        module: torch.nn.Module,
        call: FlatCall,
        run: EagerRun,
        start: dict[str, bytes],
        is_last: bool,
    ) -> Outcome:
        leaves = run.arguments(call, self.blueprint.device)
        args, kwargs = caches.release(call.spec.unflatten(leaves))
        with run.active():
            results = _leaves(module(*args, **kwargs))
        state = {
            name: run.copies.get(id(x), x).detach()
            for name, x in tensors_by_name(module).items()
            if name in self.state.slots and fits(self.state.slots[name], x)
        }
        if not is_last:  # The next call starts from the same weights.
            results, left = with_tensors(torch.clone, results), state
            state = {name: x.clone() for name, x in left.items()}
            for name, x in left.items():
                if x.data_ptr() != (value := view_of(self.state.slots[name])).data_ptr():
                    x.data.copy_(value)
        return Outcome(results, dict(enumerate(leaves)), state, generators.moved(start))


def _without_values(x: torch.Tensor) -> torch.Tensor:
    blank = torch.empty_like(x, device="meta")
    return torch.nn.Parameter(blank, False) if isinstance(x, torch.nn.Parameter) else blank


class ProgramSource:
    """The graph of an ExportedProgram, without its weights."""

    def __init__(self, program: torch.export.ExportedProgram, state: State) -> None:
        self._module, self._signature = program.graph_module, program.graph_signature
        self._state, tensors = state, {**program.state_dict, **program.constants}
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
        with torch.inference_mode(False), torch.no_grad(), _aside():
            state = {
                name: run.weight(slots[name], like, device)
                for name, (like, device) in self._likes.items()
            }
            leaves = run.arguments(call, self._device)
            rest, constants = iter(leaves), with_tensors(torch.clone, self._constants)
            inputs = [
                next(rest)
                if spec.kind is InputKind.USER_INPUT
                else state.get(names.get(spec.target, ""), constants.get(spec.target))
                for spec in self._signature.input_specs
            ]
            with (
                run.active(),
                torch.autocast("cpu", enabled=False),
                torch.autocast("cuda", enabled=False),
            ):
                outputs = list(zip(self._signature.output_specs, self._module(*inputs)))
        state |= {names[spec.target]: y for spec, y in outputs if spec.target in names}
        results = [y for spec, y in outputs if spec.kind is OutputKind.USER_OUTPUT]
        return [Outcome(_leaves(results), {}, state, {})]
