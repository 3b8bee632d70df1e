"""Worker processes that do not run the user's script again.

By default PyMC forks, which JAX does not survive. Python's other ways to start a process import the
main module, and so run a script that has no ``__main__`` guard once more. Ours import nothing but
what their job names. They lack whatever else the script has set up, so a job comes with a test.
"""

from __future__ import annotations

import math
import pickle
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.context import BaseContext, SpawnContext, SpawnProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import cloudpickle
import jax
import numpy as np
import pytensor
import wrapt
from pytensor.compile.mode import Mode

from jaxlinker.errors import FallbackWarning
from jaxlinker.pymc import fit
from jaxlinker.pymc.engines import upstream
from jaxlinker.pytensor.mode import ours

T = TypeVar("T")
# About what a worker takes to import PyMC and JAX, and to compile a small model.
START_SECONDS = 8.0
_for_life = ExitStack()


class _Process(SpawnProcess):
    def __reduce__(self) -> tuple[object, ...]:
        """Let the child read all before it imports anything, since the parent waits for that."""
        return pickle.loads, (bytes(ForkingPickler.dumps(_Copy(self))),)


@dataclass
class _Copy:
    """Is unpickled as a plain process with the fields of `process`."""

    process: _Process

    def __reduce__(self) -> tuple[object, ...]:
        return SpawnProcess, (), vars(self.process)


class Workers(SpawnContext):
    """Starts our processes. Unless they `are_wanted`, a job that is short enough does without."""

    def __init__(self, are_wanted: bool) -> None:
        self.are_wanted = are_wanted

    def Process(self, *, name: str, **options: Any) -> SpawnProcess:  # type: ignore[override]
        return _Process(name=upstream.without_main(name), **options)


def context(
    original: Callable[..., BaseContext],
    mp_ctx: BaseContext | str | None,
    *,
    mode: Mode | None = None,
    **options: object,
) -> BaseContext:
    """Choose `Workers` for our mode, unless the user has named a way to start that is no fork."""
    if fit.current.get() is None and ours(mode) is None:
        return original(mp_ctx, mode=mode, **options)
    named = get_context(mp_ctx) if isinstance(mp_ctx, str) else mp_ctx
    if named is None or named.get_start_method() == "fork":
        return Workers(are_wanted=False)
    return Workers(are_wanted=True) if isinstance(mp_ctx, str) else named


def are_optional(mp_ctx: object) -> bool:
    """Whether the user has left it open where jobs run."""
    return isinstance(mp_ctx, Workers) and not mp_ctx.are_wanted


def save_time(seconds_of_a_chain: float, chains: int, cores: int) -> bool:
    """Whether chains end sooner in workers, `cores` at a time, than here one after another."""
    rounds = math.ceil(chains / cores)
    return rounds * (START_SECONDS + seconds_of_a_chain) < chains * seconds_of_a_chain


class Job(wrapt.ObjectProxy):
    """Acts as `subject`, and is unpickled as that, in a worker that takes on our settings.

    Unpickling raises unless ``test(subject)`` gives there what it gives here.
    """

    def __init__(self, subject: T, test: Callable[[T], object] | None = None) -> None:
        super().__init__(subject)
        expected = None if test is None else test(subject)
        self._self_contents = _Settings.here(), cloudpickle.dumps((subject, test, expected))

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _arrive, self._self_contents


def _arrive(settings: _Settings, contents: bytes) -> object:
    settings.adopt()
    warnings.simplefilter("ignore", FallbackWarning)  # The parent has given it.
    subject, test, expected = pickle.loads(contents)
    if test is not None:
        np.testing.assert_equal(test(subject), expected, "A worker computes other values.")
    return subject


@dataclass(frozen=True)
class _Settings:
    """PyTensor's `flags`, and the platform and number of JAX's default device if one is set."""

    flags: dict[str, object]
    device: tuple[str, int] | None

    @classmethod
    def here(cls) -> _Settings:
        config, device = pytensor.config, jax.default_device.value
        flags = {name: getattr(config, name) for name in ("mode", "linker", "floatX")}
        flags["mode"] = ours(None) or flags["mode"]  # There, "JAX" would name the stock backend.
        if device is None or isinstance(device, str):
            return cls(flags, None if device is None else (device, 0))
        number = jax.local_devices(backend=device.platform).index(device)
        return cls(flags, (device.platform, number))

    def adopt(self) -> None:
        _for_life.enter_context(pytensor.config.change_flags(**self.flags))
        if self.device is None:
            return
        platform, number = self.device
        if platform == "cpu":  # Or JAX would reserve most of a GPU's memory. CPUs are all alike.
            jax.config.update("jax_platforms", "cpu")
        else:
            jax.config.update("jax_default_device", jax.local_devices(backend=platform)[number])
