"""Which lengths of a model's data change from fit to fit, so that a program leaves them open."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import cachetools
import numpy as np
from pytensor.compile import SharedVariable

from jaxlinker.pytensor.values import is_dense

Data = Mapping[SharedVariable, np.ndarray]
Shapes = Mapping[Hashable, tuple[int, ...]]
# So many sets of shapes get programs of their own, since a model may never meet more.
_EXACT = 2


@dataclass
class History:
    """The shapes of the `first` data sets, and each array and axis that has `varied` since."""

    first: list[Shapes] = field(default_factory=list)
    varied: set[tuple[Hashable, int]] = field(default_factory=set)
    overflowed: bool = False

    def note(self, shapes: Shapes) -> None:
        if shapes in self.first:
            return
        if len(self.first) < _EXACT:
            self.first.append(shapes)
        else:
            self.overflowed = True
        for name, shape in shapes.items():
            pairs = enumerate(zip(shape, self.first[0][name]))
            self.varied.update((name, axis) for axis, (now, then) in pairs if now != then)


# By a digest of the graph and the shapes of the variables.
_histories: cachetools.LRUCache[str, History] = cachetools.LRUCache(1024)


@dataclass(frozen=True)
class OpenLengths:
    """The open `axes` of each array, and the integers that are `tied` to the length of one.

    PyMC keeps the length of a dim as such an integer.
    """

    axes: dict[SharedVariable, list[int]]
    tied: dict[SharedVariable, tuple[SharedVariable, int]]

    @classmethod
    def of(cls, data: Data, varied: Mapping[SharedVariable, Sequence[int]]) -> OpenLengths | None:
        """Open the axes that have varied. A length of 0 or 1 has rules of its own, and stays."""
        axes = {v: [i for i in own if data[v].shape[i] > 1] for v, own in varied.items()}
        places = {data[v].shape[i]: (v, i) for v, own in axes.items() for i in own}
        scalars = [v for v in data if v not in axes and is_dense(v.type)]
        tied = {v: places[int(data[v])] for v in scalars if int(data[v]) in places}
        return cls(axes, tied) if places else None

    def shape(self, variable: SharedVariable, data: Data) -> tuple[int | None, ...]:
        own = self.axes[variable]
        return tuple(None if i in own else n for i, n in enumerate(data[variable].shape))

    def facts(self, data: Data) -> list[object]:
        """Return all that data sets must have in common to share a trace."""
        lengths = [data[v].shape[i] for v, own in self.axes.items() for i in own]
        fixed = [self.shape(v, data) if v in self.axes else data[v] for v in data]
        return [
            [lengths.index(n) for n in lengths],
            [[lengths.index(int(data[v]))] if v in self.tied else x for v, x in zip(data, fixed)],
        ]


def in_series(history: History, data: Data, arrays: Sequence[SharedVariable]) -> OpenLengths | None:
    """Return the open lengths of a fit of `sample_many`. `history` has all data, by name."""
    if not history.overflowed:
        return None
    varied = {v: [i for i in range(v.type.ndim) if (v.name, i) in history.varied] for v in arrays}
    return OpenLengths.of(data, varied)


def in_process(key: str | None, data: Data, arrays: Sequence[SharedVariable]) -> OpenLengths | None:
    """Note a fit of the graph that `key` stands for, and return its open lengths."""
    if key is None:
        return None
    history = _histories.setdefault(key, History())
    shapes: Shapes = {k: data[v].shape for k, v in enumerate(arrays)}
    history.note(shapes)
    if shapes in history.first:
        return None
    varied = {
        v: [i for i in range(v.type.ndim) if (k, i) in history.varied] for k, v in enumerate(arrays)
    }
    return OpenLengths.of(data, varied)
