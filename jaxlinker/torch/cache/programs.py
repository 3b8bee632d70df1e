"""Storing a module's translated programs and the layout of its state, and finding them again."""

from __future__ import annotations

import io
import pickle
import sys
import uuid
import warnings
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from jaxlinker.linker.cache import folder
from jaxlinker.linker.compile import labels
from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.torch.audit.eager import ModuleReference
from jaxlinker.torch.cache import files
from jaxlinker.torch.cache.fingerprint import fingerprint
from jaxlinker.torch.cache.rehearsal import rehearse
from jaxlinker.torch.capture.export import ModuleCopy, SizeIndex
from jaxlinker.torch.capture.marks import Notes
from jaxlinker.torch.capture.ranges import RANGES, SizeRange, split
from jaxlinker.torch.run.arguments import FlatCall
from jaxlinker.torch.run.program import Translated
from jaxlinker.torch.run.state import Slot, State
from jaxlinker.torch.translate.registry import BUILT_IN, TRANSLATIONS

# Each has a setting for the precision of float32, which a translation reads.
_PRODUCTS = "cuda.matmul", "cudnn.conv", "cudnn.rnn"


class _Entry(NamedTuple):
    """A pickled program, the sizes that it is `valid` for, and its rehearsal at some of those."""

    valid: SizeRange
    sizes: dict[SizeIndex, int]
    rehearsal: str
    draws: bool
    label: str
    pickled: bytes


class StoredExports:
    """What the disk holds for one version of a module, and for calls that are like `call`.

    Those differ from it only in the sizes at `opened`. `context` is all else that decides an
    export, or None to store nothing. What cannot be stored or trusted is not found.
    """

    def __init__(
        self, module: ModuleCopy, call: FlatCall, opened: Sequence[SizeIndex], context: object
    ) -> None:
        self._module, self._call = module, call
        shared, self._sizes = split(call)
        self._key: str | None = None
        if context is None or folder.directory() is None or TRANSLATIONS != BUILT_IN:
            return
        layout = call.repeats(), opened or call.strides()
        fixed = [size for size in self._sizes.items() if size[0] not in opened]
        devices = [x.device for x in call.leaves if isinstance(x, torch.Tensor)]
        precisions = [attrgetter(kind)(torch.backends).fp32_precision for kind in _PRODUCTS]
        with folder.harmless(), collector_paused():
            self._key = folder.digest_of(
                fingerprint(module),
                [repr(call.spec), shared, opened, fixed, layout, devices, context],
                [module.device, torch.get_default_device(), precisions],
                [
                    torch.__version__,
                    sys.version,
                    sys.path,
                    getattr(sys.modules["__main__"], "__file__", ""),
                ],
            )

    def state(self, make: Callable[[], State]) -> State:
        """Return the module's weights in the layout that `make` gave them in an earlier process."""
        weights = self._module.user_weights()
        with folder.harmless():
            for pickled in self._read("state")[1]:
                return _Unpickler(
                    pickled, lambda name, order: Slot(name, weights[name], order)
                ).load()
        state = make()
        with folder.harmless():
            self._write("state", {}, [_pickled(state)])
        return state

    def find(self, state: State) -> tuple[SizeRange, Translated] | None:
        """Return a stored program for the call, and the sizes that it serves."""
        with folder.harmless(), collector_paused():
            for entry in self._read(_layout(state))[1]:
                if entry.valid.admits(self._sizes) and not labels.recall(_revoked(entry.label)):
                    if self._rehearse(state, entry.sizes) != entry.rehearsal:
                        return None
                    if entry.draws:
                        state.add_key()
                    translated = _Unpickler(entry.pickled, lambda name, _: state.slots[name]).load()
                    translated.stateful.label_as(entry.label)
                    return entry.valid, translated
        return None

    def keep(self, state: State, valid: SizeRange, translated: Translated) -> None:
        """Store a program, unless it depends on Python code that a rehearsal does not run."""
        stateful, notes = translated.stateful, translated.notes
        has_python = stateful.findings.fallbacks or translated.has_rules or notes.dropped
        # After a side effect, a later process may find the module before or after the change.
        if self._key is None or has_python or notes.changes_python:
            return
        with folder.harmless():
            rehearsal, label = self._rehearse(state, self._sizes), uuid.uuid4().hex
            draws = state.key_name in stateful.cells
            entry = _Entry(valid, self._sizes, rehearsal, draws, label, _pickled(translated))
            imported, entries = self._read(_layout(state))
            others = [x for x in entries if not x.valid.admits(self._sizes)]
            self._write(_layout(state), imported, [entry, *others][:RANGES])
            stateful.label_as(label)

    def _rehearse(self, state: State, sizes: dict[SizeIndex, int]) -> str:
        return rehearse(ModuleReference(self._module, state, Notes()), self._call, sizes)

    def _read(self, kind: object) -> tuple[files.Files, list[Any]]:
        """Return the entries of one kind, and the files that they were made with."""
        with folder.harmless():
            if self._key and (data := folder.read(folder.digest_of(self._key, kind), "graph")):
                imported, pickled = pickle.loads(data)
                if files.are_unchanged(imported):
                    return imported, pickle.loads(pickled)
        return {}, []

    def _write(self, kind: object, imported: files.Files, entries: Sequence[object]) -> None:
        if self._key is not None:
            data = pickle.dumps((imported | files.imported(), pickle.dumps(entries)))
            folder.write(folder.digest_of(self._key, kind), "graph", data)


def revoke(translated: Translated) -> None:
    """Keep a program that has failed its audit from being found again."""
    if (label := translated.stateful.label) is not None:
        labels.remember(_revoked(label), True)


def _revoked(label: str) -> str:
    return folder.digest_of(label, "revoked")


def _layout(state: State) -> object:
    return [(name, first, state.slots[first].order) for name, first in state.names.items()]


def _pickled(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Leaves out the weights."""

    def persistent_id(self, x: object) -> object:
        return (x.stored.name, x.order) if isinstance(x, Slot) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, slot: Callable[[str, tuple[int, ...] | None], Slot]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._slot = slot

    def load(self) -> Any:
        with warnings.catch_warnings():  # PyTorch warns of a class that its own pickles hold.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            return super().load()

    def persistent_load(self, stored: Any) -> Slot:
        return self._slot(*stored)
