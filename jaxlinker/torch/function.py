"""`compile`, and the Function that it returns."""

from __future__ import annotations

import os
import threading
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from jaxlinker.errors import ExportError, RecompileWarning
from jaxlinker.linker.executable import CACHED_VARIANTS
from jaxlinker.linker.function import Bound, Function
from jaxlinker.linker.history import WARN_AFTER, History
from jaxlinker.torch.arguments import Call, Reader
from jaxlinker.torch.caches import register_caches
from jaxlinker.torch.contract import Contract
from jaxlinker.torch.outline import holds_for_one_row
from jaxlinker.torch.program import Linked, link
from jaxlinker.torch.sources import Blueprint, export
from jaxlinker.torch.state import State
from jaxlinker.torch.tensors import borrow

# PyTorch's tracing changes global state.
_EXPORTING = threading.RLock()


class TorchFunction(Function):
    """A compiled PyTorch program."""

    _any_order = False

    def __init__(self, state: State, reader: Reader) -> None:
        super().__init__({})
        self._cells = state.slots  # type: ignore[assignment]  # A later export may add the key.
        self._state = state
        self._reader = reader
        self._programs: dict[Any, Linked] = {}

    def seed(self, seed: int) -> None:
        """Restart the random draws: the same seed gives the same sequence of calls."""
        with self._lock:
            self._state.seed(seed)

    def _program_for(self, call: Call) -> Linked:
        raise NotImplementedError

    def _key(self, call: Call) -> Any:
        return None if call.spec is self._reader.spec else repr(call.spec), call.key()

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        call = self._reader.read(args, kwargs, self._any_order)
        key = self._key(call)
        linked = self._programs.get(key)
        if linked is None:
            with _EXPORTING:
                linked = self._programs.get(key) or self._program_for(call)
                self._programs[key] = linked
                if len(self._programs) > CACHED_VARIANTS:
                    del self._programs[next(iter(self._programs))]
        for position, layout in linked.layouts.items():
            layout.require(call.leaves[position], call.label(position))
        arguments = [_as_array(call.leaves[position]) for position in linked.passed]
        return Bound(linked.routine, arguments, linked.restructure)

    def _passed(self, args: Any, kwargs: Any) -> tuple[Call, list[int]]:
        self._bind(args, kwargs)
        call = self._reader.read(args, kwargs, self._any_order)
        return call, self._programs[self._key(call)].passed

    def _arguments_as_given(self, args: Any, kwargs: Any, flat: list[Any]) -> Any:
        call, passed = self._passed(args, kwargs)
        given = dict(zip(passed, flat))
        return *call.spec.unflatten([given.get(i, x) for i, x in enumerate(call.leaves)]), []


def _as_array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return borrow(value)
    return np.asarray(value) if isinstance(value, int) else value


class ProgramFunction(TorchFunction):
    """An ExportedProgram, which refuses the arguments that it was not exported for."""

    _any_order = True

    def __init__(self, program: torch.export.ExportedProgram, checks: bool) -> None:
        self._contract = Contract(program)
        super().__init__(State(program), self._contract.reader)
        self._linked = link(program, self._state, checks)

    def _program_for(self, call: Call) -> Linked:
        self._contract.check(call)
        return self._linked

    def _for_any_batch(self, args: Any, kwargs: Any, batched: list[int]) -> Any:
        routine, passed = self._linked.routine, self._linked.passed
        return routine, self._contract.batch_range([passed[i] for i in batched])


class ModuleFunction(TorchFunction):
    """A module, exported once for each set of shapes, dtypes and Python values."""

    def __init__(self, module: torch.nn.Module, call: Call, checks: bool) -> None:
        tensors = [*module.parameters(), *module.buffers(), *call.leaves]
        devices = [x.device for x in tensors if isinstance(x, torch.Tensor)]
        device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self._blueprint = Blueprint(module, device)
        self._checks = checks
        self._changes = History(count=1)
        program = export(module, call, device)
        super().__init__(State(program), Reader(call.spec, call.dtypes))
        self._programs[self._key(call)] = link(program, self._state, checks)

    def _program_for(self, call: Call) -> Linked:
        program = self._blueprint.export(call)
        linked = link(program, self._state, self._checks, self._blueprint.name_of)
        self._changes.count += 1
        pairs = list(zip(call.key(), next(reversed(self._programs))[1]))
        changed = [call.label(i) for i, (new, old) in enumerate(pairs) if new != old]
        moves = [f"went from {old[1]} to {new[1]}" for new, old in pairs if new != old]
        self._changes.reasons.append(
            "; ".join(map("{} {}".format, changed, moves))
            or "the arguments changed their structure"
        )
        if self._changes.count == WARN_AFTER:
            warnings.warn(
                f"The module was exported {WARN_AFTER} times, last for a change in "
                f"{', '.join(changed) or 'the structure of the arguments'}. Pad arrays to a few "
                "shapes, and pass numbers that change as arrays.",
                RecompileWarning,
                stacklevel=4,
            )
        return linked

    def _for_any_batch(self, args: Any, kwargs: Any, batched: list[int]) -> Any:
        call, passed = self._passed(args, kwargs)
        leaves = [passed[i] for i in batched]
        if len(call.leaves[leaves[0]]) < 2:
            raise ExportError(
                "PyTorch keeps a batch size symbolic only from an example of 2 or more"
            )
        with _EXPORTING:
            try:
                program = self._blueprint.export(call, leaves)
            except (torch._dynamo.exc.UserError, ValueError) as error:
                raise ExportError(f"the batch size cannot be symbolic: {error}") from error
            linked = link(program, self._state, self._checks, self._blueprint.name_of)
            low, high = Contract(program).batch_range(leaves)
            if low == 2 and self._takes_one_row(program, call, leaves):
                low = 1
        return linked.routine, (low, high)

    def _takes_one_row(self, program: Any, call: Call, batched: list[int]) -> bool:
        leaves = [x[:1] if i in batched else x for i, x in enumerate(call.leaves)]
        try:
            single = self._blueprint.export(call._replace(leaves=leaves))
        except Exception:  # Whatever the module raises for one row, as batch norm does in training.
            return False
        return holds_for_one_row(program, single)

    def _history(self, routine: Any) -> History:
        return self._changes


class _Wrapper(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def compile(
    module: Any,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    checks: bool = True,
) -> TorchFunction:
    """Compile a module or a function of tensors, an ExportedProgram, or a ``.pt2`` file.

    A module is exported for the examples, and again for each call that differs from them in a
    shape, a dtype or a Python value. Its parameters and buffers are copied into ``f.state``.
    ``checks=False`` leaves out run-time checks.
    """
    if not (example_args is None or isinstance(example_args, tuple | list)):
        found = type(example_args).__name__
        raise TypeError(f"example_args must be a tuple, such as (x,), got a {found}")
    has_examples = example_args is not None or example_kwargs is not None
    args, kwargs = tuple(example_args or ()), dict(example_kwargs or {})
    with _EXPORTING:
        register_caches()
        if isinstance(module, str | os.PathLike):
            with open(module, "rb") as file:
                if not zipfile.is_zipfile(file):
                    raise ValueError(f"{os.fspath(module)} is truncated, or is no .pt2 file")
                file.seek(0)
                module = torch.export.load(file)
        if isinstance(module, torch.export.ExportedProgram):
            function = ProgramFunction(module, checks)
            if has_examples:
                function._program_for(function._reader.read(args, kwargs, any_order=True))
            return function
        if not callable(module):
            found = type(module).__name__
            raise TypeError(f"expected a module, an ExportedProgram or a path, got a {found}")
        if not has_examples:
            raise TypeError("a module needs example_args, a tuple of what it will be called with")
        module = module if isinstance(module, torch.nn.Module) else _Wrapper(module)
        return ModuleFunction(module, Reader().read(args, kwargs), checks)
