"""Noticing what has changed in a module, or in what its code reads, since it was exported."""

import gc
import weakref
from collections import deque
from collections.abc import Collection, Mapping
from operator import call

import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxlinker.linker.run.entries import is_donated
from jaxlinker.torch.capture.export import ModuleCopy
from jaxlinker.torch.capture.snapshot import Snapshot, TensorProbe
from jaxlinker.torch.run.state import Slot, State

_VERSIONS = 4
# How many entries of each weight a call looks at, for a write through `.data`.
_SAMPLED = 8
# For each module, the trackers of the functions that were compiled from it.
_trackers = WeakIdKeyDictionary()


class VersionTracker:
    """Numbers the versions of a module, of which `module` is a copy of the latest.

    A program belongs to one version. A module that goes back to a recent one gets its old number.
    """

    def __init__(self, module: ModuleCopy, state: State, version: int = 0) -> None:
        self.module = module
        self.version = self._count = version
        self.change = ""  # The path of the value that caused the latest version.
        self._state = state
        self._known: deque[tuple[int, Mapping[str, object]]] = deque(maxlen=_VERSIONS)
        self._scratch: set[str] = set()
        self._snapshot: Snapshot | None = None
        self._probes: list[TensorProbe] = []
        self._readings: list[tuple[int, int, bytes]] = []
        self._seen: dict[str, object] = {}
        # The weights that are newer in the module than in the state, and whether each is all zero.
        self.newer: dict[str, bool] = {}
        self._modes = module.modes()
        if (original := module.originals().get("")) is not None:
            _trackers.setdefault(original, weakref.WeakSet()).add(self)
        self.accept()

    def remembers(self, version: int) -> bool:
        """Whether a version is recent enough for the module to return to it."""
        return any(number == version for number, _ in self._known)

    def is_current(self) -> bool:
        """Whether `update` can be skipped."""
        if (snapshot := self._snapshot) is None:
            return not self.module.has_module
        return snapshot.is_current() and self._readings == list(map(call, self._probes))

    def accept(self, scratch: Collection[str] = ()) -> None:
        """Record the present values as the latest version, and ignore the `scratch` paths."""
        self._scratch.update(scratch)
        others = [known for known in self._known if known[0] != self.version]
        self._known = deque([*others, (self.version, self._take_snapshot())], maxlen=_VERSIONS)

    def update(self) -> None:
        """Move on to the version that the module is in now."""
        now, latest = self._take_snapshot(), self._known[-1][1]
        if now == latest:
            return
        self._snapshot = None  # If the next lines raise, the next call must try again.
        module = self.module.refreshed(self._state)
        self._refuse_mode_of_other_function(module)
        paths = [path for path in {**now, **latest} if now.get(path) != latest.get(path)]
        self.change = paths[0].removeprefix("function.")
        self._count += 1
        self.version = next((n for n, known in self._known if known == now), self._count)
        self.module = module
        self.accept()

    def record_assigned(self, names: Collection[str]) -> None:
        """Treat these entries of the state as newer than the module's, until it changes again."""
        for name, tensor in self.module.original_weights(self._state).items():
            if (name := self._state.names[name]) in names:
                self._seen[name] = TensorProbe(tensor, _SAMPLED)()
                self.newer.pop(name, None)

    def require_current_weights(self, written: Collection[str]) -> None:
        """Raise if the module has newer weights than the state.

        Eager calls also change the buffers that are `written`, so only a reset to zero counts.
        """
        self.newer = {n: zero for n, zero in self.newer.items() if zero or n not in written}
        if self.newer:
            raise ValueError(
                f"The module's {min(self.newer)!r} has changed since it was copied into f.state. "
                "Assign the new values, as in f.state = module.state_dict(). To keep the old ones, "
                "compile copy.deepcopy(module)."
            )

    def _take_snapshot(self) -> Mapping[str, object]:
        weights = self.module.original_weights(self._state)
        snapshot = self.module.snapshot(weights.values(), self._scratch)
        probes = [TensorProbe(tensor, _SAMPLED) for tensor in weights.values()]
        readings = list(map(call, probes))
        for (name, tensor), reading in zip(weights.items(), readings):
            name = self._state.names[name]
            if self._seen.setdefault(name, reading) != reading:
                self._seen[name] = reading
                self.newer.pop(name, None)
                if not _are_equal(self._state.slots[name], tensor):
                    self.newer[name] = not tensor.count_nonzero()
        self._snapshot, self._probes, self._readings = snapshot, probes, readings
        # A snapshot keeps submodules alive, so drop it when the user drops one of them.
        tracker = weakref.ref(self)
        self._finalizers = [
            weakref.ref(part, lambda _: _drop_snapshot(tracker()))
            for part in self.module.originals().values()
        ]
        return snapshot.fingerprints() if snapshot else {}

    def _refuse_mode_of_other_function(self, module: ModuleCopy) -> None:
        """Raise for a module compiled in both modes: each function is meant to stay in its own."""
        original, modes = module.originals().get(""), module.modes()
        others = () if original is None else _trackers.get(original, ())
        if modes == self._modes or not any(other._modes == modes for other in others):
            return
        gc.collect()  # A function that the user has dropped does not count.
        if any(other._modes == modes for other in others):
            raise ValueError(
                "The module was compiled both in training and in evaluation mode, and is now in "
                "the mode of the other function. One function follows train() and eval(). For one "
                "that stays in its mode, compile copy.deepcopy(module)."
            )


def _are_equal(slot: Slot, tensor: torch.Tensor) -> bool:
    if is_donated(slot.stored.value):
        return False
    return tensor.is_meta or torch.equal(slot.view(), tensor.detach().cpu())


def _drop_snapshot(tracker: VersionTracker | None) -> None:
    if tracker is not None:
        tracker._snapshot, tracker._probes = None, []
