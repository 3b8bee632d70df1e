"""Holding Python's cycle collector off while a graph is rewritten or traced."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Both make many objects that live on, and each full pass over PyMC's heap takes 0.1 s."""
    if was_enabled := gc.isenabled():  # Otherwise another thread may be about to turn it on.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
