"""The random generators of Python and NumPy, whose draws an export bakes in as constants."""

import pickle
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

KINDS = (random.Random, np.random.RandomState, np.random.Generator)
_GLOBAL = {"random": random, "numpy.random": np.random}


def state_of(generator: Any) -> object:
    """Return the state of a generator, or of the module `random` or `numpy.random`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    is_pythons = hasattr(generator, "getstate")
    return generator.getstate() if is_pythons else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def pickled_state(generator: object) -> bytes:
    """Return a generator's state in a form that can be compared."""
    return pickle.dumps(state_of(generator))


def states() -> dict[str, bytes]:
    """Return the states of the global generators, by the names of their modules."""
    return {name: pickled_state(generator) for name, generator in _GLOBAL.items()}


def changed(before: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the states of the global generators that have changed."""
    return {name: state for name, state in states().items() if state != before[name]}


def restore(saved: Mapping[str, bytes]) -> None:
    """Give some global generators the states that `states` has returned."""
    for name, state in saved.items():
        set_state(_GLOBAL[name], pickle.loads(state))


def advance(names: Iterable[str]) -> None:
    """Draw once from some of the global generators."""
    for name in names:
        _GLOBAL[name].random()


@contextmanager
def preserved() -> Iterator[dict[str, bytes]]:
    """Yield the states of the global generators, and restore them afterwards."""
    before = states()
    try:
        yield before
    finally:
        restore({name: before[name] for name in changed(before)})
