"""`compile`, and the Function that it returns."""

from __future__ import annotations

import copy
import os
import threading
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import torch

from jaxlinker.errors import AuditError, AuditWarning, ExportError, RecompileWarning, warn
from jaxlinker.linker.compile import process
from jaxlinker.linker.export.axes import Axes, Limits
from jaxlinker.linker.function import Bound, Function
from jaxlinker.linker.pad.context import Unpaddable
from jaxlinker.linker.run.history import WARN_AFTER, History
from jaxlinker.linker.run.linked import CACHED_STAGES
from jaxlinker.linker.trace.settings import are_strict
from jaxlinker.lowering.values import is_traced
from jaxlinker.pickles import Portable
from jaxlinker.torch.audit.eager import ModuleSource, ProgramSource, Source
from jaxlinker.torch.audit.first import Examples, Inconclusive, compared
from jaxlinker.torch.capture import caches, generators
from jaxlinker.torch.capture.contract import Contract
from jaxlinker.torch.capture.dynamic_export import export_open
from jaxlinker.torch.capture.export import ModuleCopy, SizeIndex, copy_with, export, tensors_by_name
from jaxlinker.torch.capture.inference import ordinary
from jaxlinker.torch.capture.ranges import ExportGroup, ExportGroups
from jaxlinker.torch.capture.versions import VersionTracker
from jaxlinker.torch.run.arguments import FlatCall, Reader
from jaxlinker.torch.run.program import Translated, translate
from jaxlinker.torch.run.state import KEY, State
from jaxlinker.torch.run.stateful import Settings, TorchGraph
from jaxlinker.torch.translate.types import SYMBOLIC
from jaxlinker.torch.upstream import pytree

# PyTorch's tracing changes global state.
_EXPORTING = threading.RLock()


class TorchFunction(Function):
    """A compiled PyTorch program."""

    _any_order = False
    _spare_entries = (KEY,)  # The same module may draw in its other mode.
    _examples: Examples | None = None  # Without them there is no audit.

    def __init__(self, state: State, reader: Reader) -> None:
        super().__init__({})
        self._cells = state.slots  # type: ignore[assignment]  # A later export may add the key.
        self._state = state
        self._reader = reader
        self._programs: dict[Any, Translated] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if process.forked or is_traced((args, kwargs)) or are_strict():
            return super().__call__(*args, **kwargs)
        with jax.enable_x64(True):
            call = self._reader.read(args, kwargs, self._any_order)
            translated = self._find(call)
        return self._run(translated, call)

    def seed(self, seed: int) -> None:
        """Restart the random draws: the same seed gives the same sequence of calls."""
        with self._lock:
            self._state.seed(seed)

    def apply(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The pure function with explicit state. Return the outputs and the new state."""
        results, new = super().apply(state, *args, **kwargs)
        new = {name: _as_wide_as(state[name], value) for name, value in new.items()}
        return caches.paired(_as_wide_as, (args, kwargs), results), new

    def _program_for(self, call: FlatCall) -> Translated:
        raise NotImplementedError

    def _key(self, call: FlatCall) -> Any:
        return None if call.spec is self._reader.spec else repr(call.spec), call.key()

    def _source(self, translated: Translated) -> Source | None:
        """Return what an audit runs in eager PyTorch, unless a pickle has left it out."""
        raise NotImplementedError

    def _instead_of(self, wrong: Translated, call: FlatCall, difference: str) -> Translated:
        """Return another program for a call at which one has failed its audit."""
        raise _refusal(difference)

    def _find(self, call: FlatCall) -> Translated:
        """Return the program for a call, audited."""
        translated = self._programs.get(self._key(call))
        if translated is None:
            with _EXPORTING:
                translated = self._programs.get(self._key(call)) or self._program_for(call)
                self._keep(translated, call)
        if (difference := self._audit(translated, call)) is not None:
            with _EXPORTING:
                return self._instead_of(translated, call, difference)
        return translated

    def _keep(self, translated: Translated, call: FlatCall) -> None:
        self._programs[self._key(call)] = translated
        if len(self._programs) > CACHED_STAGES:
            del self._programs[next(iter(self._programs))]

    def _audit(self, translated: Translated, call: FlatCall) -> str | None:
        """Say how a program differs from eager. Only its first call that can tell is compared.

        Traced arguments have no values, so others stand in until a call has real ones.
        """
        if self._examples is None:
            return None
        # Export cannot see that code has asked for these, so each setting has its own audit.
        wanted = [x.requires_grad for x in call.leaves if isinstance(x, torch.Tensor)]
        occasion: Any = torch.is_grad_enabled(), any(wanted)
        if occasion in translated.audits:
            return translated.audits[occasion]
        if traced := is_traced(call.leaves):
            occasion = next(iter(translated.audits), "traced")
        with _EXPORTING, self._lock:
            source = self._source(translated)
            if occasion not in translated.audits and source is not None:
                given = self._examples.standing_in(call) if traced else call
                try:
                    translated.audits[occasion] = compared(translated, source, self._state, given)
                except Exception as error:
                    if traced:  # The stand-ins may be at fault.
                        translated.audits[occasion] = None
                    elif not isinstance(error, Inconclusive):
                        raise
        return translated.audits.get(occasion)

    def _run(self, translated: Translated, call: FlatCall) -> Any:
        arguments = translated.arguments(call)
        with self._lock if translated.stateful.writes else nullcontext():
            outputs = translated.stateful.call(arguments)
        translated.write_back(call, outputs)
        generators.put(translated.notes.reseeds)
        return translated.restructure(outputs)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        call = self._reader.read(args, kwargs, self._any_order)
        translated = self._find(call)
        return Bound(translated.stateful, translated.arguments(call), translated.restructure)

    def _history(self, stateful: Any) -> History:
        return stateful.calls

    def _passed(self, args: Any, kwargs: Any) -> tuple[FlatCall, list[int]]:
        call = self._reader.read(args, kwargs, self._any_order)
        return call, self._find(call).passed

    def _among_leaves(self, args: Any, kwargs: Any, axes: Axes) -> tuple[FlatCall, Axes]:
        """Return a call, and axes by the positions of its leaves."""
        call, passed = self._passed(args, kwargs)
        return call, {(passed[i], axis): name for (i, axis), name in axes.items()}

    def _arguments_as_given(self, args: Any, kwargs: Any, flat: list[Any]) -> Any:
        call, passed = self._passed(args, kwargs)
        _require_only_values(self._find(call), call)
        given = dict(zip(passed, flat))
        tree = call.spec.unflatten([given.get(i, x) for i, x in enumerate(call.leaves)])
        return *caches.release(tree), []


def _require_only_values(translated: Translated, call: FlatCall) -> None:
    """Raise if a file, which takes each tensor for an array, would not do what this call does."""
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


def _as_wide_as(old: Any, new: Any) -> Any:
    """Let a loop carry the int64 of a direct call, which stays so in a trace with 64 bits off."""
    if not (isinstance(old, jax.core.Tracer) and (old.dtype, new.dtype) == ("int64", "int32")):
        return new
    with jax.enable_x64(True):
        return new.astype(old.dtype)


def _refusal(difference: str) -> AuditError:
    return AuditError(
        f"The compiled program differs from eager PyTorch: {difference}. Either torch.export has "
        "lost something that the module does, or an operator's translation is wrong. "
        'torch.compile(module, backend="jaxlinker") runs the Python code in each call. To run this '
        "program all the same, compile it with audit=False."
    )


class ProgramFunction(TorchFunction):
    """An ExportedProgram, which refuses the arguments that it was not exported for."""

    _any_order = True

    _graph: ProgramSource | None = None

    def __init__(
        self, program: torch.export.ExportedProgram, options: Settings, audited: bool
    ) -> None:
        self._contract = Contract(program)
        super().__init__(State(program), self._contract.reader)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            self._linked = translate(program, self._state, options)
        if audited:
            self._graph = ProgramSource(program, self._state)
            args, kwargs = program.example_inputs or ((), {})
            self._examples = Examples(self._reader.read(args, kwargs, any_order=True))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_graph": None}

    def _program_for(self, call: FlatCall) -> Translated:
        self._contract.check(call)
        return self._linked

    def _source(self, translated: Translated) -> Source | None:
        return self._graph

    def _with_open_axes(self, args: Any, kwargs: Any, axes: Axes) -> tuple[TorchGraph, Limits]:
        return self._linked.stateful, self._contract.ranges(*self._among_leaves(args, kwargs, axes))


class ModuleFunction(TorchFunction):
    """A module, exported once for each set of dtypes and Python values, and range of sizes."""

    # Whether the strides of the arguments matter to any program.
    _is_strided = False

    def __init__(
        self, module: torch.nn.Module, call: FlatCall, options: Settings, audited: bool
    ) -> None:
        weights = tensors_by_name(module).values()
        devices = [x.device for x in [*weights, *call.leaves] if isinstance(x, torch.Tensor)]
        device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        blueprint = ModuleCopy(module, device)
        self._options = options
        self._changes = History(count=1)
        self._examples = Examples(call) if audited else None
        # Export needs weights that autograd can track.
        is_inference = any(x.is_inference() for x in weights)
        traced = copy_with(module, lambda _, x: ordinary(x)) if is_inference else module
        program = export(traced, call, device)
        super().__init__(State(program), Reader(call.spec, call.dtypes))
        self._follower = VersionTracker(blueprint, self._state)
        self._keep(self._translate(program), call)
        self._series(call)

    def __getstate__(self) -> dict[str, Any]:
        with _EXPORTING:
            self._catch_up()
            latest = {"_blueprint": self._blueprint, "_version": self._follower.version}
            return super().__getstate__() | latest | {"_follower": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"_options": Settings(state.get("_checks", True))} | state
        blueprint, version = state.pop("_blueprint"), state.pop("_version", 0)
        super().__setstate__(state)
        self._follower = VersionTracker(blueprint, self._state, version)

    @property
    def _blueprint(self) -> ModuleCopy:
        return self._follower.blueprint

    def _assign(self, values: Mapping[str, Any]) -> None:
        Function.state.fset(self, values)  # type: ignore[attr-defined]
        with _EXPORTING:
            self._follower.note_assigned(values)

    state = Function.state.setter(_assign)  # type: ignore[attr-defined]

    def _with_current_state(self, /, *args: Any, **kwargs: Any) -> Any:
        self._bind(args, kwargs)  # A new program may add the random key.
        self._require_weights()
        return super()._with_current_state(*args, **kwargs)

    def export(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """As for any function. An example that is given twice stands for two arguments."""
        seen: set[int] = set()

        def apart(x: Any) -> Any:
            is_repeated = hasattr(x, "shape") and id(x) in seen
            seen.add(id(x))
            return (x.detach() if isinstance(x, torch.Tensor) else x.copy()) if is_repeated else x

        args, kwargs = caches.release(pytree.tree_map(apart, caches.hold((args, kwargs))))
        self._catch_up()
        self._require_weights()
        super().export(path, *args, **kwargs)

    def _find(self, call: FlatCall) -> Translated:
        self._catch_up()
        return super()._find(call)

    def _catch_up(self) -> None:
        """Follow the changes to the module, and forget the programs of old versions."""
        if self._follower.is_current():
            return
        with _EXPORTING:
            self._follower.update()
            kept = self._follower.versions
            self._programs = {key: t for key, t in self._programs.items() if _of(key) in kept}
            self._ranges.keep(lambda context: _of(context) in kept)

    def _require_weights(self) -> None:
        if self._follower.is_behind:
            with _EXPORTING:
                written = {name for t in self._programs.values() for name in t.stateful.writes}
                self._follower.require_weights(written)

    def _run(self, translated: Translated, call: FlatCall) -> Any:
        """A failed call is made again if a length that depends on data is 0 or 1 in it."""
        self._require_weights()
        known: dict[int, int] = {}
        while True:
            try:
                return super()._run(translated, call)
            except RuntimeError:
                if (variant := self._variant(translated, call, known)) is None:
                    raise
            translated = variant
            if (difference := self._audit(translated, call)) is not None:
                raise _refusal(difference)

    def _variant(
        self, failed: Translated, call: FlatCall, known: dict[int, int]
    ) -> Translated | None:
        """Return the program for a call's next length of 0 or 1, which joins the `known` ones."""
        if failed.is_open and failed.lengths:
            with _EXPORTING, jax.enable_x64(True):  # Its variants are for one shape.
                self._keep(exact := self._translate(self._blueprint.export(call)), call)
            return exact
        if not failed.lengths:
            return None
        found = failed.short_length(failed.arguments(call), max(known, default=-1) + 1)
        if found is None:
            return None
        known.update([found])
        with _EXPORTING, jax.enable_x64(True):
            if found not in failed.variants:
                program = self._blueprint.export(call, lengths=known)
                failed.variants[found] = self._translate(program)
        return failed.variants[found]

    def _source(self, translated: Translated) -> Source | None:
        source = ModuleSource(self._blueprint, self._state, translated.notes)
        return source if self._blueprint.has_module else None

    def _instead_of(self, wrong: Translated, call: FlatCall, difference: str) -> Translated:
        if wrong.is_last_resort:
            raise _refusal(difference)
        self._series(call)[0].give_up()
        self._programs = {key: t for key, t in self._programs.items() if t is not wrong}
        self._is_strided |= bool(call.strides())
        exact = replace(self._translate(self._blueprint.export(call)), is_last_resort=True)
        self._keep(exact, call)
        if (again := self._audit(exact, call)) is not None:
            raise _refusal(again)
        self._changes.unpadded = f"a program differed from eager ({difference})"
        self._note_export(call)
        warn(
            f"A program differed from eager PyTorch: {difference}. One for exactly this call "
            "agrees, so the module is exported for each size from now on.",
            AuditWarning,
        )
        return exact

    def _key(self, call: FlatCall) -> Any:
        """Only what is unusual has an entry, so the keys in older pickles still match."""
        context: dict[str, Any] = {
            name: torch.get_autocast_dtype(name)
            for name in ("cpu", "cuda")
            if torch.is_autocast_enabled(name)
        }
        if (dtype := torch.get_default_dtype()) is not torch.float32:
            context["default dtype"] = dtype
        if repeats := call.repeats():
            context["repeats"] = repeats
        if self._is_strided and (strides := call.strides()):
            context["strides"] = strides
        if version := self._follower.version:
            context["version"] = version
        return *super()._key(call), *context.items()

    def _translate(
        self, program: torch.export.ExportedProgram, options: Settings | None = None
    ) -> Translated:
        options, name_of = options or self._options, self._blueprint.name_of
        translated = translate(program, self._state, options, name_of)
        self._is_strided |= translated.notes.reads_layout
        if translated.notes.scratch:
            self._follower.accept(translated.notes.scratch)
        return translated

    @cached_property
    def _ranges(self) -> ExportGroups[Translated]:
        return ExportGroups()

    def _series(self, call: FlatCall) -> tuple[ExportGroup[Translated], dict[SizeIndex, int]]:
        structure, _, *context = self._key(call)
        return self._ranges.series((structure, None, *context) if context else (structure,), call)

    def _translate_open(self, program: torch.export.ExportedProgram) -> Translated:
        """A callback into PyTorch would be slower than the program for one size may be."""
        for node in program.graph.output_node().all_input_nodes:
            if type(size := node.meta.get("val")) in SYMBOLIC and size.node.has_hint():
                raise NotImplementedError("the module returns a size")
        translated = self._translate(program, replace(self._options, fallback=False))
        if translated.layouts:
            raise NotImplementedError("as_strided reads the memory of an argument")
        return replace(translated, is_open=True)

    def _program_for(self, call: FlatCall) -> Translated:
        (series, sizes), translated, refusal = self._series(call), None, None
        if self._options.pad and not (self._is_strided and call.strides()):
            if (translated := series.find(sizes)) is not None:
                return translated
            try:
                translated = series.extend(self._blueprint, call, sizes, self._translate_open)
            except Unpaddable as caught:
                refusal = str(caught)
        if translated is None or (self._is_strided and call.strides()):
            translated = self._translate(self._blueprint.export(call))
        if refusal is not None:  # Sizes that the module itself rejects teach nothing.
            series.note_failure()
            self._changes.unpadded = refusal
        self._note_export(call)
        return translated

    def _note_export(self, call: FlatCall) -> None:
        self._changes.count += 1
        pairs = list(zip(call.key(), next(reversed(self._programs), (None, ()))[1]))
        changed = [call.label(i) for i, (new, old) in enumerate(pairs) if new != old]
        moves = [f"went from {old[1]} to {new[1]}" for new, old in pairs if new != old]
        inside, self._follower.change = self._follower.change, ""
        self._changes.reasons.append(
            "; ".join(map("{} {}".format, changed, moves))
            or (inside and f"{inside} changed")
            or "the arguments changed their structure or layout, or PyTorch a setting"
        )
        if self._changes.count == WARN_AFTER:
            cause = self._changes.unpadded
            cause = f"No export can serve a range of sizes: {cause}. " if cause else ""
            warnings.warn(
                f"The module was exported {WARN_AFTER} times, last for a change in "
                f"{', '.join(changed) or inside or 'the structure of the arguments'}. {cause}"
                "Pad arrays to a few shapes, and pass numbers that change as arrays.",
                RecompileWarning,
                stacklevel=5,
            )

    def _with_open_axes(self, args: Any, kwargs: Any, axes: Axes) -> tuple[TorchGraph, Limits]:
        call, axes = self._among_leaves(args, kwargs, axes)
        with _EXPORTING:
            program, limits = export_open(self._blueprint, call, axes)
            translated = replace(self._translate(program), is_open=True)
            if (difference := self._audit(translated, call)) is not None:
                raise _refusal(f"with open axes, {difference}")
        return translated.stateful, limits

    def _history(self, stateful: Any) -> History:
        """Return the exports, with the compilations that this one's other sizes have caused."""
        merged, own = copy.deepcopy(self._changes), stateful.calls
        merged.count += max(own.count - 1, 0)
        merged.reasons.extend(own.reasons)
        merged.padded, merged.unpadded = own.padded, own.unpadded or merged.unpadded
        return merged


def _of(key: Any) -> int:
    """Return the version of the module that a key is for."""
    return int(dict(key[2:]).get("version", 0))


class _Wrapper(Portable, torch.nn.Module):
    pickled_as = "module of a function"

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def __deepcopy__(self, memo: Any) -> _Wrapper:
        return _Wrapper(self.function)  # A method stays that of the user's own object.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def compile(
    module: Any,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    checks: bool = True,
    fallback: bool = True,
    pad: bool = True,
    audit: bool = True,
) -> TorchFunction:
    """Compile a module or a function of tensors, an ExportedProgram, or a ``.pt2`` file.

    A module is exported for the examples, and again for each call that differs from them in a
    dtype or a Python value. Once a size changes, one export and a few padded programs serve a range
    of sizes, unless ``pad=False``. Its parameters and buffers are copied into ``f.state``.
    ``checks=False`` leaves out run-time checks. An operator without a translation runs in PyTorch,
    with a `FallbackWarning`, unless ``fallback=False``. The first call of each program is compared
    with eager PyTorch, and raises `AuditError` if they differ, unless ``audit=False``.
    """
    if not (example_args is None or isinstance(example_args, tuple | list)):
        found = type(example_args).__name__
        raise TypeError(f"example_args must be a tuple, such as (x,), got a {found}")
    has_examples = example_args is not None or example_kwargs is not None
    args, kwargs = tuple(example_args or ()), dict(example_kwargs or {})
    options = Settings(checks, fallback, pad)
    with _EXPORTING:
        if isinstance(module, str | os.PathLike):
            with open(module, "rb") as file:
                if not zipfile.is_zipfile(file):
                    raise ValueError(f"{os.fspath(module)} is truncated, or is no .pt2 file")
                file.seek(0)
                module = torch.export.load(file)
        if isinstance(module, torch.export.ExportedProgram):
            function = ProgramFunction(module, options, audit)
            if has_examples:
                function._program_for(function._reader.read(args, kwargs, any_order=True))
            return function
        if not callable(module):
            found = type(module).__name__
            raise TypeError(f"expected a module, an ExportedProgram or a path, got a {found}")
        if not has_examples:
            raise TypeError("a module needs example_args, a tuple of what it will be called with")
        module = module if isinstance(module, torch.nn.Module) else _Wrapper(module)
        return ModuleFunction(module, Reader().read(args, kwargs), options, audit)
