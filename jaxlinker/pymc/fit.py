"""The fit under way. PyMC passes neither our options nor its mode on to what it calls."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytensor.compile.mode import Mode

from jaxlinker.pymc.batch import Batch
from jaxlinker.pymc.cache import FitCache
from jaxlinker.pymc.devices import Devices

if TYPE_CHECKING:
    from pymc import Model

    from jaxlinker.pymc.graphs import ModelGraph


@dataclass
class Fit:
    """One try at sampling `model`. Unless it is `tuned`, no graph of the fit gets our tunings.

    `cores` is the user's own option, before PyMC fills it in. `density` is the graph of the log
    density, once that is built. `engine` is what an engine that runs inside PyMC's code needs from
    one of its patches to the next. `recorders` are the functions that PyMC's traces share.
    """

    model: Model
    mode: Mode
    audit: bool
    batch: Batch | None = None
    devices: Devices = field(default_factory=Devices)
    cores: int | None = None
    cache: FitCache = field(default_factory=FitCache)
    tuned: bool = True
    density: ModelGraph | None = None
    engine: object = None
    recorders: dict[Hashable, object] = field(default_factory=dict)

    def raise_if_interrupted(self) -> None:
        if self.batch is not None:
            self.batch.raise_if_interrupted()


current: ContextVar[Fit | None] = ContextVar("fit", default=None)


@contextmanager
def under_way(fit: Fit | None) -> Iterator[None]:
    """Make `fit` the current one for a block. None stands for a fit with another backend."""
    token = current.set(fit)
    try:
        yield
    finally:
        current.reset(token)
