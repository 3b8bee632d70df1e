"""What the fits of one `sample_many` share."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pytensor.compile import SharedVariable

from jaxlinker.pymc.cache import FitCache

if TYPE_CHECKING:
    from pymc import Model


class ModelState:
    """A snapshot of all that `pm.set_data` can change in a model."""

    def __init__(self, model: Model) -> None:
        variables = (*model.data_vars, *model.dim_lengths.values())
        shared = [v for v in variables if isinstance(v, SharedVariable)]
        self._model = model
        self._values = [(v, v.get_value(borrow=True)) for v in shared]
        self._coords = dict(model.coords)

    def restore(self) -> None:
        for variable, value in self._values:
            variable.set_value(value, borrow=True)
        self._model.coords.update(self._coords)


class Interrupted(Exception):
    """Ends a fit on a thread that Ctrl-C does not reach."""


class Batch:
    """Fits of one model on several threads. `padded_axes` holds names of data, each with an axis.

    At most `width` fits run on one device at a time.

    They share the user's own model, since a copy's `logp` functions would still read the data of
    the original. PyTensor and PyMC also change global settings as they work. So a thread holds the
    `lock`, and has its data in the model, except while nutpie draws.
    """

    def __init__(self, model: Model, padded_axes: frozenset[tuple[str, int]], width: int) -> None:
        self.model = model
        self.width = width
        self.padded_axes = padded_axes
        self.original = ModelState(model)
        self.cache = FitCache()
        self.lock = threading.Lock()
        self.interrupted = threading.Event()

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        """Let other fits use the model during a block."""
        own = ModelState(self.model)
        self.original.restore()
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()
            own.restore()

    def raise_if_interrupted(self) -> None:
        if self.interrupted.is_set():
            raise Interrupted
