"""Finding, auditing and running the program for a call. That is all for an ExportedProgram."""

import os
import threading
from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from typing import Any

import jax
import torch
from torch.export import ExportedProgram

from jaxlinker.errors import AuditError, ExportError
from jaxlinker.linker.compile import process
from jaxlinker.linker.export.axes import Axes
from jaxlinker.linker.export.save import Opened
from jaxlinker.linker.function import Bound, Function
from jaxlinker.linker.run.history import History
from jaxlinker.linker.run.linked import CACHED_STAGES
from jaxlinker.linker.trace.settings import are_strict
from jaxlinker.lowering.values import is_traced
from jaxlinker.torch.audit.eager import ProgramReference, Reference, without_autocast
from jaxlinker.torch.audit.first import Examples, Inconclusive, compare
from jaxlinker.torch.capture import caches, generators
from jaxlinker.torch.capture.contract import Contract
from jaxlinker.torch.capture.dynamic_export import stored_results, variant_of
from jaxlinker.torch.capture.modes import Args, Kwargs
from jaxlinker.torch.run.arguments import FlatCall, Key, Reader
from jaxlinker.torch.run.program import Translated, translate
from jaxlinker.torch.run.state import KEY, State
from jaxlinker.torch.run.stateful import Settings, TorchGraph
from jaxlinker.torch.upstream import pytree

# PyTorch's tracing changes global state, so only one thread may export at a time.
EXPORT_LOCK = threading.RLock()


class TorchFunction(Function):
    """A compiled PyTorch program."""

    _any_order = False  # Whether the keys of dicts may come in another order than the example's.
    _spare_entries = (KEY,)  # The same module may draw in its other mode.
    _examples: Examples | None = None  # Without them there is no audit.

    def __init__(self, state: State, reader: Reader) -> None:
        super().__init__({})
        self._cells = state.slots  # type: ignore[assignment]  # A later export may add the key.
        self._state = state
        self._reader = reader
        self._programs: dict[Key, Translated] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if process.forked or is_traced((args, kwargs)) or are_strict():
            return super().__call__(*args, **kwargs)
        with jax.enable_x64(True):
            call = self._reader.read(args, kwargs, self._any_order)
            translated = self._find(call)
        return self._run(translated, call)

    def seed(self, seed: int) -> None:
        """Restart the random draws, so that the calls after it can be repeated.

        Only a function from `jaxlinker.torch.compile` has this method.

        Args:
            seed: An integer. The same seed gives the same sequence of draws.

        Examples:
            >>> import torch
            >>> import jaxlinker.torch
            >>> x = torch.ones(8)
            >>> f = jaxlinker.torch.compile(torch.nn.Dropout(), (x,))
            >>> f.seed(0)
            >>> first = f(x)
            >>> f.seed(0)
            >>> np.array_equal(f(x), first)
            True
        """
        with self._lock:
            self._state.seed(seed)

    def apply(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The pure function with explicit state. Return the outputs and the new state."""
        state = self._state.by_entry(state)
        results, new = super().apply(state, *args, **kwargs)
        new = {name: _keep_int64(state[name], value) for name, value in new.items()}
        return caches.map_pairs(_keep_int64, (args, kwargs), results), new

    def export(self, path: str | os.PathLike[str], /, *args: object, **kwargs: Any) -> None:
        """As for any function. An example that is given twice counts as two arguments."""
        seen: set[int] = set()

        def distinct(x: Any) -> object:
            is_repeated = hasattr(x, "shape") and id(x) in seen
            seen.add(id(x))
            return (x.detach() if isinstance(x, torch.Tensor) else x.copy()) if is_repeated else x

        args, kwargs = caches.unwrap(pytree.tree_map(distinct, caches.wrap((args, kwargs))))
        super().export(path, *args, **kwargs)

    def _program_for(self, call: FlatCall) -> Translated:
        raise NotImplementedError

    def _key(self, call: FlatCall) -> Key:
        return None if call.spec is self._reader.spec else repr(call.spec), call.key()

    def _reference(self, translated: Translated) -> Reference | None:
        """Return what an audit runs in eager PyTorch, unless a pickle has left it out."""
        raise NotImplementedError

    def _replace_failed(self, wrong: Translated, call: FlatCall, difference: str) -> Translated:
        """Return another program for a call at which one has failed its audit."""
        raise audit_error(difference)

    def _find(self, call: FlatCall) -> Translated:
        """Return the program for a call, audited."""
        translated = self._programs.get(self._key(call))
        if translated is None:
            with EXPORT_LOCK:
                translated = self._programs.get(self._key(call)) or self._program_for(call)
                self._cache(translated, call)
        if (difference := self._audit(translated, call)) is not None:
            with EXPORT_LOCK:
                return self._replace_failed(translated, call, difference)
        return translated

    def _cache(self, translated: Translated, call: FlatCall) -> None:
        self._programs[self._key(call)] = translated
        if len(self._programs) > CACHED_STAGES:
            del self._programs[next(iter(self._programs))]

    def _audit(self, translated: Translated, call: FlatCall) -> str | None:
        """Say how a program differs from eager mode. Only its first conclusive call is compared.

        Tracers have no values, so the example's replace them until a call has real ones.
        """
        if self._examples is None:
            return None
        # Export does not see code that reads these settings, so each has its own audit.
        wanted = [x.requires_grad for x in call.leaves if isinstance(x, torch.Tensor)]
        kind: Hashable = torch.is_grad_enabled(), any(wanted)
        if kind in translated.audits:
            return translated.audits[kind]
        traced = is_traced(call.leaves)
        if traced:
            kind = next(iter(translated.audits), "traced")
        with EXPORT_LOCK, self._lock:
            reference = self._reference(translated)
            if kind not in translated.audits and reference is not None:
                given = self._examples.replace_tracers(call) if traced else call
                try:
                    translated.audits[kind] = compare(translated, reference, self._state, given)
                except Exception as error:
                    if traced:  # The example's values may be at fault.
                        translated.audits[kind] = None
                    elif not isinstance(error, Inconclusive):
                        raise
        return translated.audits.get(kind)

    def _run(self, translated: Translated, call: FlatCall) -> object:
        arguments = translated.arguments(call)
        with self._lock if translated.stateful.writes else nullcontext():
            outputs = translated.stateful.call(arguments)
        translated.write_back(call, outputs)
        generators.restore(translated.notes.reseeds)
        return translated.restructure(outputs)

    def _bind(self, args: Args, kwargs: Kwargs) -> Bound:
        call = self._reader.read(args, kwargs, self._any_order)
        translated = self._find(call)
        return Bound(translated.stateful, translated.arguments(call), translated.restructure)

    def _history(self, stateful: TorchGraph) -> History:  # type: ignore[override]
        return stateful.calls

    def _axes_by_leaf(self, args: Args, kwargs: Kwargs, axes: Axes) -> tuple[FlatCall, Axes]:
        """Flatten a call, and renumber `axes` from the graph's inputs to the call's leaves."""
        call = self._reader.read(args, kwargs, self._any_order)
        passed = self._find(call).passed
        return call, {(passed[i], axis): name for (i, axis), name in axes.items()}

    def _arguments_as_given(self, args: Args, kwargs: Kwargs, flat: list[Any]) -> Any:
        call = self._reader.read(args, kwargs, self._any_order)
        translated = self._find(call)
        _require_exportable(translated, call)
        given = dict(zip(translated.passed, flat))
        tree = call.spec.unflatten([given.get(i, x) for i, x in enumerate(call.leaves)])
        return *caches.for_a_file(tree), []

    def _results_as_given(self, args: Args, kwargs: Kwargs, flat: list[Any]) -> object:
        return stored_results(self._find(self._reader.read(args, kwargs, self._any_order)), flat)


def _require_exportable(translated: Translated, call: FlatCall) -> None:
    """Raise if an exported file, which treats each tensor as an array, would behave otherwise."""
    for position in translated.written:
        if isinstance(call.leaves[position], torch.Tensor):
            raise ExportError(
                f"The module writes to {call.label(position)}, and a loaded function would not. "
                "Write to a clone and return it, or, if the write is not needed, give a NumPy "
                "array as the example."
            )
    if (translated.notes.reads_layout or translated.layouts) and (strided := call.strides()):
        raise ExportError(
            f"The module's code depends on the strides of {call.label(strided[0][0])}, and a "
            "loaded function takes every argument for contiguous. Give contiguous examples."
        )


def _keep_int64(old: object, new: jax.Array) -> jax.Array:
    """Keep a loop's carry int64 if it began so, as a direct call's result does with x64 off."""
    if not (isinstance(old, jax.core.Tracer) and (old.dtype, new.dtype) == ("int64", "int32")):
        return new
    with jax.enable_x64(True):
        return new.astype(old.dtype)


def audit_error(difference: str) -> AuditError:
    return AuditError(
        f"The compiled program differs from eager PyTorch: {difference}. Either torch.export has "
        "lost something that the module does, or an operator's translation is wrong. "
        'torch.compile(module, backend="jaxlinker") runs the Python code in each call. To run this '
        "program all the same, compile it with audit=False."
    )


class ProgramFunction(TorchFunction):
    """An ExportedProgram, which refuses the arguments that it was not exported for."""

    _any_order = True
    _graph: ProgramReference | None = None

    def __init__(self, program: ExportedProgram, options: Settings, audited: bool) -> None:
        self._contract = Contract(program)
        super().__init__(State(program), self._contract.reader)
        with without_autocast():
            self._linked = translate(program, self._state, options)
        if audited:
            self._graph = ProgramReference(program, self._state)
            args, kwargs = program.example_inputs or ((), {})
            self._examples = Examples(self._reader.read(args, kwargs, any_order=True))

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_graph": None}

    def _program_for(self, call: FlatCall) -> Translated:
        self._contract.check(call)
        return self._linked

    def _reference(self, translated: Translated) -> Reference | None:
        return self._graph

    def _with_open_axes(self, args: Args, kwargs: Kwargs, axes: Axes) -> Opened:
        call, axes = self._axes_by_leaf(args, kwargs, axes)
        return Opened([variant_of(self._linked, call, self._contract.ranges(call, axes))])
