"""The compiled module, which is exported again when it or its arguments change."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import torch
from torch.export import ExportedProgram

from jaxlinker import released
from jaxlinker.errors import AuditWarning, ExportError, RecompileWarning, warn
from jaxlinker.linker.export.axes import Axes
from jaxlinker.linker.function import Function
from jaxlinker.linker.pad.context import Unpaddable
from jaxlinker.linker.run.history import WARN_AFTER, History
from jaxlinker.torch.audit.eager import ModuleReference, Reference
from jaxlinker.torch.audit.first import Examples
from jaxlinker.torch.base import EXPORT_LOCK, TorchFunction, audit_error
from jaxlinker.torch.cache.programs import StoredExports, revoke
from jaxlinker.torch.capture.declared import Declared, declared_in
from jaxlinker.torch.capture.dynamic_export import Opened, export_dynamic
from jaxlinker.torch.capture.encoder import Caller
from jaxlinker.torch.capture.export import ModuleCopy, SizeIndex, copy_with, export, tensors_by_name
from jaxlinker.torch.capture.modes import Args, Kwargs, ordinary
from jaxlinker.torch.capture.ranges import (
    Export,
    ExportGroup,
    ExportGroups,
    SizeRange,
    export_range,
)
from jaxlinker.torch.capture.versions import VersionTracker
from jaxlinker.torch.run.arguments import FlatCall, Key, Reader
from jaxlinker.torch.run.program import Translated, translate
from jaxlinker.torch.run.state import State
from jaxlinker.torch.run.stateful import Settings, TorchGraph
from jaxlinker.torch.translate.types import SYMBOLIC


class ModuleFunction(TorchFunction):
    """A module, exported once for each set of dtypes and Python values, and range of sizes."""

    # Whether the strides of the arguments matter to any program.
    _is_strided = False
    # The caller of the first program to which its gradient mode matters.
    _caller: tuple[bool, ...] | None = None
    _declared = Declared()

    def __init__(
        self,
        module: torch.nn.Module,
        call: FlatCall,
        options: Settings,
        audited: bool,
        declared: Declared,
    ) -> None:
        weights = tensors_by_name(module).values()
        devices = [x.device for x in [*weights, *call.leaves] if isinstance(x, torch.Tensor)]
        device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        module_copy = ModuleCopy(module, device)
        self._options, self._declared = options, declared
        self._changes = History(count=1)
        self._examples = Examples(call) if audited else None
        # Export needs weights that autograd can track.
        is_inference = any(x.is_inference() for x in weights)
        traced = copy_with(module, lambda _, x: ordinary(x)) if is_inference else module
        first = cache(lambda opened: export(traced, call, device, _dynamic(opened)))
        opened = tuple(declared_in(call, declared))
        stored = self._stored(module_copy, call, opened)
        super().__init__(stored.state(lambda: State(first(opened))), Reader(call.spec, call.dtypes))
        self._tracker = VersionTracker(module_copy, self._state)
        group, sizes = self._group(call)
        make = partial(self._program, call, export=first, stored=stored)
        try:
            translated = group.extend(sizes, opened, make) or make(())[1]
        except Unpaddable as error:
            raise ExportError(f"the declared axes cannot be open: {error}") from error
        if opened and self._is_strided and call.strides():  # An open export takes no strides.
            translated = self._export_exactly(call)
        self._cache(translated, call)

    def __getstate__(self) -> dict[str, object]:
        with EXPORT_LOCK:
            self._follow_module()
            latest = {"_blueprint": self._tracker.module, "_version": self._tracker.version}
            return super().__getstate__() | latest | {"_tracker": None}

    def __setstate__(self, state: Mapping[str, object]) -> None:
        stored = released.module_function(state)
        module_copy, version = stored.pop("_blueprint"), stored.pop("_version")
        super().__setstate__(stored)
        self._tracker = VersionTracker(module_copy, self._state, version)

    def _assign(self, values: Mapping[str, object]) -> None:
        values = self._state.by_entry(values)
        Function.state.fset(self, values)  # type: ignore[attr-defined]
        with EXPORT_LOCK:
            self._tracker.record_assigned(values)

    state = Function.state.setter(_assign)  # type: ignore[attr-defined]

    def _with_current_state(self, /, *args: object, **kwargs: object) -> object:
        self._bind(args, kwargs)  # A new program may add the random key.
        self._require_current_weights()
        return super()._with_current_state(*args, **kwargs)

    def export(self, path: str | os.PathLike[str], /, *args: object, **kwargs: Any) -> None:
        self._follow_module()
        self._require_current_weights()
        super().export(path, *args, **kwargs)

    def _find(self, call: FlatCall) -> Translated:
        self._follow_module()
        return super()._find(call)

    def _follow_module(self) -> None:
        """Follow the changes to the module, and forget the programs of old versions."""
        if self._tracker.is_current():
            return
        with EXPORT_LOCK:
            self._tracker.update()
            self._programs = {key: t for key, t in self._programs.items() if self._is_recent(key)}
            self._ranges.keep(self._is_recent)

    def _is_recent(self, key: Any) -> bool:
        return self._tracker.remembers(dict(key[2:]).get("version", 0))

    def _require_current_weights(self) -> None:
        if self._tracker.newer:
            with EXPORT_LOCK:
                written = {name for t in self._programs.values() for name in t.stateful.writes}
                self._tracker.require_current_weights(written)

    def _run(self, translated: Translated, call: FlatCall) -> object:
        """Run a call. If it fails and a length that depends on data is 0 or 1, use a variant."""
        self._require_current_weights()
        known: dict[int, int] = {}
        while True:
            try:
                return super()._run(translated, call)
            except RuntimeError:
                if (variant := self._variant(translated, call, known)) is None:
                    raise
            translated = variant
            if (difference := self._audit(translated, call)) is not None:
                raise audit_error(difference)

    def _variant(
        self, failed: Translated, call: FlatCall, known: dict[int, int]
    ) -> Translated | None:
        """Return the program for a call's next length of 0 or 1, and add that to `known`."""
        if not failed.lengths:
            return None
        if failed.is_open:  # Variants are for fixed shapes.
            with EXPORT_LOCK, jax.enable_x64(True):
                exact = self._export_exactly(call)
                self._cache(exact, call)
            return exact
        found = failed.short_length(failed.arguments(call), max(known, default=-1) + 1)
        if found is None:
            return None
        known.update([found])
        with EXPORT_LOCK, jax.enable_x64(True):
            if found not in failed.variants:
                program = self._tracker.module.export(call, lengths=known)
                failed.variants[found] = self._translate(program)
        return failed.variants[found]

    def _reference(self, translated: Translated) -> Reference | None:
        reference = ModuleReference(self._tracker.module, self._state, translated.notes)
        return reference if self._tracker.module.has_module else None

    def _replace_failed(self, wrong: Translated, call: FlatCall, difference: str) -> Translated:
        revoke(wrong)
        if wrong.is_last_resort:
            raise audit_error(difference)
        self._group(call)[0].give_up()
        self._programs = {key: t for key, t in self._programs.items() if t is not wrong}
        self._is_strided |= bool(call.strides())
        exact = replace(self._translate(self._tracker.module.export(call)), is_last_resort=True)
        self._cache(exact, call)
        if (again := self._audit(exact, call)) is not None:
            raise audit_error(again)
        self._changes.unpadded = f"a program differed from eager ({difference})"
        self._record_export(call)
        warn(
            f"A program differed from eager PyTorch: {difference}. One for exactly this call "
            "agrees, so the module is exported for each size from now on.",
            AuditWarning,
        )
        return exact

    def _key(self, call: FlatCall) -> Key:
        """Add all else that an export bakes in. Pickles hold keys, so defaults add nothing."""
        context = _settings()
        if repeats := call.repeats():
            context["repeats"] = repeats
        if self._is_strided and (strides := call.strides()):
            context["strides"] = strides
        if self._caller and (caller := tuple(Caller.of(call.leaves))) != self._caller:
            context["caller"] = caller
        if version := self._tracker.version:
            context["version"] = version
        return *super()._key(call), *context.items()

    def _translate(self, program: ExportedProgram, is_open: bool = False) -> Translated:
        options = replace(self._options, fallback=False) if is_open else self._options
        name_of = self._tracker.module.name_of
        return self._adopted(translate(program, self._state, options, name_of, is_open))

    def _adopted(self, translated: Translated) -> Translated:
        self._is_strided |= translated.notes.reads_layout
        self._caller = self._caller or translated.notes.caller
        if translated.notes.scratch:
            self._tracker.accept(translated.notes.scratch)
        return translated

    def _export_exactly(self, call: FlatCall) -> Translated:
        return self._program(call, ())[1]

    def _stored(
        self, module: ModuleCopy, call: FlatCall, opened: tuple[SizeIndex, ...]
    ) -> StoredExports:
        """Without an audit, nothing may run the module, and so nothing is stored."""
        if self._examples is None:
            return StoredExports(module, call, opened, None)
        context = self._options, _settings(), sorted(self._declared), Caller.of(call.leaves)
        return StoredExports(module, self._examples.replace_tracers(call), opened, context)

    def _program(
        self,
        call: FlatCall,
        opened: tuple[SizeIndex, ...],
        export: Export | None = None,
        stored: StoredExports | None = None,
    ) -> tuple[SizeRange, Translated]:
        """Return a stored or else a new program, in which the sizes `opened` may vary."""
        module = self._tracker.module
        stored = stored or self._stored(module, call, opened)
        if (found := stored.find(self._state)) is not None:
            return found[0], self._adopted(found[1])
        export = export or (lambda opened: module.export(call, _dynamic(opened)))
        if opened:
            declared = declared_in(call, self._declared)
            found = export_range(export, call, opened, self._translate_dynamic, declared)
        else:
            found = SizeRange({}, "True"), self._translate(export(()))
        stored.keep(self._state, *found)
        return found

    @cached_property
    def _ranges(self) -> ExportGroups[Translated]:
        return ExportGroups()

    def _group(self, call: FlatCall) -> tuple[ExportGroup[Translated], dict[SizeIndex, int]]:
        structure, _, *context = self._key(call)
        return self._ranges.group((structure, None, *context) if context else (structure,), call)

    def _translate_dynamic(self, program: ExportedProgram) -> Translated:
        """Refuse callbacks into PyTorch, which a program for one size may be able to avoid."""
        for node in program.graph.output_node().all_input_nodes:
            if type(size := node.meta.get("val")) in SYMBOLIC and size.node.has_hint():
                raise NotImplementedError("the module returns a size")
        translated = self._translate(program, is_open=True)
        if translated.layouts:
            raise NotImplementedError("as_strided reads the memory of an argument")
        return translated

    def _program_for(self, call: FlatCall) -> Translated:
        group, sizes = self._group(call)
        translated = refusal = None
        declared = declared_in(call, self._declared)
        if (self._options.pad or declared) and not (self._is_strided and call.strides()):
            if (translated := group.find(sizes)) is not None:
                return translated
            try:
                translated = group.extend(sizes, declared, partial(self._program, call))
            except Unpaddable as caught:
                refusal = str(caught)
        if translated is None or (self._is_strided and call.strides()):
            translated = self._export_exactly(call)
        if refusal is not None:  # Counted only now, since the module itself may reject the sizes.
            group.note_failure()
            self._changes.unpadded = refusal
        self._record_export(call)
        return translated

    def _record_export(self, call: FlatCall) -> None:
        self._changes.count += 1
        previous: Any = next(reversed(self._programs), (None, ()))[1]
        changed = {
            call.label(i): f"went from {old[1]} to {new[1]}"
            for i, (new, old) in enumerate(zip(call.key(), previous))
            if new != old
        }
        inside, self._tracker.change = self._tracker.change, ""
        if changed:
            reason = "; ".join(f"{label} {change}" for label, change in changed.items())
        elif inside:
            reason = f"{inside} changed"
        else:
            reason = "the arguments changed their structure or layout, or PyTorch a setting"
        self._changes.reasons.append(reason)
        if self._changes.count == WARN_AFTER:
            cause = self._changes.unpadded
            cause = f"No export can serve a range of sizes: {cause}. " if cause else ""
            warn(
                f"The module was exported {WARN_AFTER} times, last for a change in "
                f"{', '.join(changed) or inside or 'the structure of the arguments'}. {cause}"
                "Pad arrays to a few shapes, and pass numbers that change as arrays.",
                RecompileWarning,
            )

    def _with_open_axes(self, args: Args, kwargs: Kwargs, axes: Axes) -> Opened:
        call, axes = self._axes_by_leaf(args, kwargs, axes)
        with EXPORT_LOCK:
            return export_dynamic(self._tracker.module, call, axes, self._translate_audited)

    def _translate_audited(self, program: ExportedProgram, call: FlatCall) -> Translated:
        translated = replace(self._translate(program), is_open=True)
        if (difference := self._audit(translated, call)) is not None:
            raise audit_error(f"with open axes, {difference}")
        return translated

    def _history(self, stateful: TorchGraph) -> History:  # type: ignore[override]
        """Return the exports, together with the compilations of this graph for other sizes."""
        merged, own = copy.deepcopy(self._changes), stateful.calls
        merged.count += max(own.count - 1, 0)
        merged.reasons.extend(own.reasons)
        merged.padded, merged.unpadded = own.padded, own.unpadded or merged.unpadded
        return merged


def _settings() -> dict[str, Hashable]:
    """Return those of PyTorch's settings that an export bakes in and that are not the default."""
    settings: dict[str, Hashable] = {
        name: torch.get_autocast_dtype(name)
        for name in ("cpu", "cuda")
        if torch.is_autocast_enabled(name)
    }
    if (dtype := torch.get_default_dtype()) is not torch.float32:
        settings["default dtype"] = dtype
    return settings


def _dynamic(opened: tuple[SizeIndex, ...]) -> dict[SizeIndex, object]:
    return dict.fromkeys(opened, torch.export.Dim.AUTO)
