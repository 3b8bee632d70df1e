"""What the fits of one `sample_many` share. Outside one, these functions do nothing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jaxlinker.pytensor.sampling.lengths import History

T = TypeVar("T")


@dataclass
class Series:
    """Fits on several threads.

    PyTensor and PyMC change global settings as they work, so a thread holds the `turn` except
    while nutpie draws. `history` has the shapes of all the data sets.
    """

    history: History
    turn: threading.Lock = field(default_factory=threading.Lock)
    interrupted: threading.Event = field(default_factory=threading.Event)
    made: dict[Hashable, Any] = field(default_factory=dict)


class Interrupted(Exception):
    """Ends a fit on a thread that Ctrl-C does not reach."""


current: ContextVar[Series | None] = ContextVar("series", default=None)


def once(key: Hashable, make: Callable[[], T]) -> T:
    """Return ``make()``, or what that gave an earlier fit. Only the data differ between fits."""
    if (series := current.get()) is None:
        return make()
    if key not in series.made:
        series.made[key] = make()
    return series.made[key]


@contextmanager
def out_of_turn() -> Iterator[None]:
    """Let other fits go on."""
    if (series := current.get()) is None:
        yield
        return
    series.turn.release()
    try:
        yield
    finally:
        series.turn.acquire()


def heed_interrupt() -> None:
    if (series := current.get()) is not None and series.interrupted.is_set():
        raise Interrupted
