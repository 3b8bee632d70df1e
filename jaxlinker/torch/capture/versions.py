"""Noticing what has changed in a module, or in what its code reads, since it was exported."""

from __future__ import annotations

import gc
import weakref
from collections import deque
from collections.abc import Collection, Mapping
from operator import call

import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxlinker.torch.capture.export import ModuleCopy
from jaxlinker.torch.capture.snapshot import Reading, Snapshot
from jaxlinker.torch.capture.weights import view_of
from jaxlinker.torch.run.state import Slot, State

_VERSIONS = 4
# How many entries of each weight a call looks at, for a write through `.data`.
_SAMPLED = 8
# For each module, the followers of the functions that were compiled from it.
_followers = WeakIdKeyDictionary()


class VersionTracker:
    """Numbers the versions of a module, of which `blueprint` is the latest.

    A program belongs to one version. A module that goes back to a recent one gets its old number.
    """

    def __init__(self, blueprint: ModuleCopy, state: State, version: int = 0) -> None:
        self.blueprint, self.version, self.change = blueprint, version, ""
        self._state, self._count = state, version
        self._known: deque[tuple[int, Mapping[str, object]]] = deque(maxlen=_VERSIONS)
        self._scratch: set[str] = set()
        self._snapshot: Snapshot | None = None
        self._weights: list[Reading] = []
        self._traces: list[tuple[int, int, bytes]] = []
        self._seen: dict[str, object] = {}
        # The weights that are newer in the module than in the state, and whether each is all zero.
        self._behind: dict[str, bool] = {}
        self._modes = blueprint.modes()
        if (original := blueprint.originals().get("")) is not None:
            _followers.setdefault(original, weakref.WeakSet()).add(self)
        self.accept()

    @property
    def versions(self) -> list[int]:
        """The numbers that may still come up."""
        return [number for number, _ in self._known]

    @property
    def is_behind(self) -> bool:
        """Whether `require_weights` may raise."""
        return bool(self._behind)

    def is_current(self) -> bool:
        """Whether `update` can be skipped."""
        if (snapshot := self._snapshot) is None:
            return not self.blueprint.has_module
        return snapshot.holds() and self._traces == list(map(call, self._weights))

    def accept(self, scratch: Collection[str] = ()) -> None:
        """Take things as they are for the latest version. No pass reads the `scratch` paths."""
        self._scratch.update(scratch)
        others = [known for known in self._known if known[0] != self.version]
        self._known = deque([*others, (self.version, self._look())], maxlen=_VERSIONS)

    def update(self) -> None:
        """Move on to the version that the module is in now."""
        marks, latest = self._look(), self._known[-1][1]
        if marks == latest:
            return
        self._snapshot = None  # Until all has gone well.
        blueprint = self.blueprint.renewed(self._state)
        self._refuse_a_twins_mode(blueprint)
        paths = [path for path in {**marks, **latest} if marks.get(path) != latest.get(path)]
        self.change = paths[0].removeprefix("function.")
        self._count += 1
        self.version = next((n for n, known in self._known if known == marks), self._count)
        self.blueprint = blueprint
        self.accept()

    def note_assigned(self, names: Collection[str]) -> None:
        """Take these entries of the state for newer than the module's, until it changes again."""
        for name, tensor in self.blueprint.original_weights(self._state).items():
            if (name := self._state.names[name]) in names:
                self._seen[name] = Reading(tensor, _SAMPLED)()
                self._behind.pop(name, None)

    def require_weights(self, written: Collection[str]) -> None:
        """Raise if the module has newer weights than the state.

        Eager calls move those that are `written` as ours do, so there only a reset counts.
        """
        self._behind = {n: zero for n, zero in self._behind.items() if zero or n not in written}
        if self._behind:
            raise ValueError(
                f"The module's {min(self._behind)!r} has changed since it was copied into f.state. "
                "Assign the new values, as in f.state = module.state_dict(). To keep the old ones, "
                "compile copy.deepcopy(module)."
            )

    def _look(self) -> Mapping[str, object]:
        weights = self.blueprint.original_weights(self._state)
        snapshot = self.blueprint.snapshot(weights.values(), self._scratch)
        readings = [Reading(tensor, _SAMPLED) for tensor in weights.values()]
        traces = list(map(call, readings))
        for (name, tensor), trace in zip(weights.items(), traces):
            name = self._state.names[name]
            if self._seen.setdefault(name, trace) != trace:
                self._seen[name] = trace
                self._behind.pop(name, None)
                if not _are_equal(self._state.slots[name], tensor):
                    self._behind[name] = not tensor.count_nonzero()
        self._snapshot, self._weights, self._traces = snapshot, readings, traces
        # A snapshot holds the parts of a module, and must let go of them when the user does.
        follower = weakref.ref(self)
        self._alarms = [
            weakref.ref(module, lambda _: _let_go(follower()))
            for module in self.blueprint.originals().values()
        ]
        return snapshot.marks() if snapshot else {}

    def _refuse_a_twins_mode(self, blueprint: ModuleCopy) -> None:
        """Someone who compiles a module in both modes means each function to stay in its own."""
        original, modes = blueprint.originals().get(""), blueprint.modes()
        twins = () if original is None else _followers.get(original, ())
        if modes == self._modes or not any(twin._modes == modes for twin in twins):
            return
        gc.collect()  # A function that the user has dropped does not count.
        if any(twin._modes == modes for twin in twins):
            raise ValueError(
                "The module was compiled both in training and in evaluation mode, and is now in "
                "the mode of the other function. One function follows train() and eval(). For one "
                "that stays in its mode, compile copy.deepcopy(module)."
            )


def _are_equal(slot: Slot, tensor: torch.Tensor) -> bool:
    return tensor.is_meta or torch.equal(view_of(slot), tensor.detach().cpu())


def _let_go(follower: VersionTracker | None) -> None:
    if follower is not None:
        follower._snapshot, follower._weights = None, []
