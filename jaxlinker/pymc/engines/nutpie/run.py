"""One run of nutpie: its starting points, its end, and the errors that end it early."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from typing import Any, TypeVar

import numpy as np

from jaxlinker.linker.cfunc import SharedFunction
from jaxlinker.pymc import fit
from jaxlinker.pymc.engines.nutpie.adapter import Adapter, RunState
from jaxlinker.pymc.engines.nutpie.callback import PythonCallback
from jaxlinker.pymc.engines.nutpie.code import Code
from jaxlinker.pymc.engines.nutpie.plan import Plan, open_as_planned
from jaxlinker.pymc.posterior import Posterior

T = TypeVar("T")
_TRIES = 500  # As many as nutpie makes.
_POLL_SECONDS = 0.05


class NoStart(Exception):
    """No position was valid. The last one that was tried had this `logp` and `gradient`."""

    def __init__(self, position: np.ndarray, logp: float, gradient: np.ndarray) -> None:
        self.position, self.logp, self.gradient = position, logp, gradient


def _of_this_thread(generators: dict[int, np.random.Generator]) -> np.random.Generator:
    return generators[threading.get_ident()]


def _assign_lanes(logp: Adapter, threads_by_seed: dict[int, int]) -> None:
    """Order the chains by their seeds, since a lane's place can affect its rounding."""
    if isinstance(logp.function, SharedFunction):
        logp.function.assign([thread for _, thread in sorted(threads_by_seed.items())])


class Run:
    """A posterior's running C functions, and a proxy for nutpie's `sampler`, which calls them.

    `CompiledModel.start` sets the sampler, and the `attributes` that its trace is to get.
    """

    sampler: Any = None

    def __init__(self, posterior: Posterior, logp: Code, expand: Code, plan: Plan) -> None:
        self.posterior = posterior
        self.cost = logp.cost
        self.attributes: dict[str, str | int] = {}
        self._codes = logp, expand
        self._state = RunState(posterior.start.size)
        self._generators: dict[int, np.random.Generator] = {}
        self._results: object = None
        # Nothing that the run holds may refer back to it. It would then last until a pass of the
        # collector, and in a forked child that waits for XLA's threads, which are gone.
        generator = partial(_of_this_thread, self._generators)
        with ExitStack() as stack:
            self.plan, function = open_as_planned(plan, posterior, logp, generator, stack)
            self.logp = Adapter("logp", stack.enter_context(closing(function)), self._state)
            function = expand.open(self.plan.workers, generator)
            self.expand = Adapter("expand", stack.enter_context(closing(function)), self._state)
            self._threads_by_seed: dict[int, int] = {}
            assign = partial(_assign_lanes, self.logp, self._threads_by_seed)
            self._all_started = threading.Barrier(self.plan.chains_at_once, assign)
            stack.callback(self._all_started.abort)
            stack.callback(self._state.stop)
            self._valid_start = self._find_start(0, audited=True)
            self.raise_any_failure()
            self.close = stack.pop_all().close

    def _find_start(self, seed: int, audited: bool = False) -> np.ndarray:
        """Return a position that nutpie can start from, and seed the draws of this thread's chain.

        If it is `audited`, so is the first position that is tried, valid or not.
        """
        generator = np.random.default_rng([seed, 1])
        self._generators[threading.get_ident()] = generator
        audit = self.posterior.audit if audited else None
        for tried in range(_TRIES):
            position = self.posterior.starts(seed)
            accepted, logp, gradient = self.logp.logp(position)
            if not self._state.is_running:
                return position
            # Python code that fails leaves the value at zero.
            if audit is not None and tried == 0 and (accepted or logp != 0):
                audit.check(logp, self.posterior.layout.point(position), "the start")
            if accepted and gradient.all():
                return position
            seed = int(generator.integers(2**63))
        raise NoStart(position, logp, gradient)

    def start(self, seed: int) -> np.ndarray:
        """Return the first position of a chain. nutpie calls this on the chain's thread."""
        is_new = threading.get_ident() not in self._threads_by_seed.values()
        if is_new and isinstance(self.logp.function, SharedFunction):
            self._threads_by_seed[seed] = threading.get_ident()
            try:
                self._all_started.wait()
            except threading.BrokenBarrierError:  # The run has ended.
                return self._valid_start
        try:
            return self._find_start(seed)
        except NoStart:
            return self._valid_start

    def raise_any_failure(self) -> None:
        for adapter, code in zip((self.logp, self.expand), self._codes):
            if adapter.has_failed:
                position, error = self._state.fatal_position, adapter.function.error
                self.posterior.raise_failure(code.function, position, error)

    @contextmanager
    def outside_python(self) -> Iterator[None]:
        """Keep the chains out of the user's Python code, which may not be thread-safe."""
        with ExitStack() as stack:
            for adapter in (self.logp, self.expand):
                if isinstance(adapter.function, PythonCallback):
                    stack.enter_context(adapter.function.paused())
            yield

    def _beside_other_fits(self, current: fit.Fit | None) -> AbstractContextManager[None]:
        """Let the other fits of a batch go on, unless Python code may read the model's data."""
        if current is None or current.batch is None:
            return nullcontext()
        for adapter, code in zip((self.logp, self.expand), self._codes):
            if isinstance(adapter.function, PythonCallback) and code.function.holds_python:
                return nullcontext()
        return current.batch.unlocked()

    def __getattr__(self, name: str) -> object:
        return getattr(self.sampler, name)

    def wait(self, timeout: float | None = None) -> None:
        self._wait(timeout)
        self.close()

    def finish(self, sampler: Any) -> Any:
        """Return the results of a pilot's `sampler`, and stay open for the next."""
        self.sampler = sampler
        try:
            self._wait(None)
        except BaseException:
            self.abort()
            raise
        self._threads_by_seed.clear()
        return sampler.take_results()

    def aside(self, work: Callable[[], T]) -> T:
        """Return ``work()``, which calls `logp`, from a thread that Ctrl-C does not reach.

        Inside a Python Op, XLA would turn the `KeyboardInterrupt` into an error of its own.
        """

        def seeded() -> T:
            self._generators[threading.get_ident()] = np.random.default_rng(0)
            return work()

        current = fit.current.get()
        with ThreadPoolExecutor(1) as thread:
            try:
                future = thread.submit(seeded)
                while not wait([future], _POLL_SECONDS).done:
                    if current is not None:
                        current.raise_if_interrupted()
            except BaseException:
                self._state.stop()  # The remaining calls then return at once.
                raise
        self.raise_any_failure()
        return future.result()

    def _wait(self, timeout: float | None) -> None:
        end = time.monotonic() + (np.inf if timeout is None else timeout)
        current = fit.current.get()
        with self._beside_other_fits(current):
            while not self._state.has_failed:
                if current is not None:
                    current.raise_if_interrupted()
                try:
                    self.sampler.wait(min(_POLL_SECONDS, max(end - time.monotonic(), 0.001)))
                    break
                except TimeoutError:
                    if time.monotonic() >= end:
                        raise
        if self._state.has_failed:
            self.abort()
        self.raise_any_failure()

    def abort(self) -> None:
        """Keep the draws so far, and cut short those under way, which nutpie would wait for."""
        if self._state.is_running:
            with suppress(RuntimeError):
                self.sampler.pause()
                self._results = self.sampler.inspect()
        self._state.stop()
        self._all_started.abort()
        self.sampler.abort()
        self.close()

    def inspect(self) -> object:
        results = self.sampler.inspect()
        self.raise_any_failure()
        return results

    def take_results(self) -> object:
        results = self.sampler.take_results()
        self.close()
        self.raise_any_failure()
        return results if self._results is None else self._results
