"""Where PyMC's own samplers run when they are given several cores: here, or in workers.

A fork costs PyMC nothing, but our workers take seconds to start. So chains run here, one after
another, unless they are long enough to repay that. They also run here if workers fail before their
first result. Each chain starts from the same state in both places, so a seed gives the same draws.
The functions that take an `original` stand in for PyMC's.
"""

from __future__ import annotations

import copy
import itertools
import logging
import time
import timeit
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from pymc.backends.base import IBaseTrace
from pymc.blocking import PointType
from pymc.progress_bar import MCMCProgressBarManager, SMCProgressBarManager
from pymc.pytensorf import floatX
from pymc.sampling.parallel import Draw, ParallelSampler
from pymc.smc.kernels import SMC_KERNEL
from pymc.smc.parallel import SMCResult
from pymc.stats.convergence import log_warning_stats
from pymc.step_methods.compound import BlockedStep, CompoundStep, flatten_steps
from pymc.util import RandomGeneratorState, get_state_from_generator, random_generator_from_state
from pytensor.compile.executor import Function
from pytensor.tensor.random.type import RandomType

from jaxlinker.pymc import fit
from jaxlinker.pymc.engines import upstream, workers
from jaxlinker.pymc.graphs import PositionLayout

T = TypeVar("T")
Step: TypeAlias = BlockedStep | CompoundStep
# The first chain runs here for so long, to show its pace.
TRIAL_SECONDS = 1.0
# About how often a chain of SMC evaluates each particle: some stages of some moves.
_EVALUATIONS = 40
_TESTED_DRAWS = 2
_logger = logging.getLogger("jaxlinker")


def _from_workers_or_here(
    there: Callable[[], AbstractContextManager[Iterable[T]]], here: Iterator[T]
) -> Generator[T]:
    """Yield the results of the workers that `there` starts, or `here` if they fail to give one."""
    has_begun = False
    try:
        with there() as results:
            for result in results:
                has_begun = True
                yield result
    except Exception as error:
        if has_begun:
            raise
        _logger.warning("The chains run in turn, since a worker could not begin: %r", error)
    if not has_begun:
        yield from here


@contextmanager
def generators_kept(functions: Iterable[object]) -> Iterator[None]:
    """Put back the generators of PyTensor functions, such as that of a `pm.Simulator`."""
    shared = (v for f in functions if isinstance(f, Function) for v in f.get_shared())
    saved = {v: copy.deepcopy(v.get_value()) for v in shared if isinstance(v.type, RandomType)}
    try:
        yield
    finally:
        for variable, generator in saved.items():
            variable.set_value(generator, borrow=True)


@dataclass(frozen=True)
class _Chains:
    """The chains of a step method. `draws` does not count those of tuning."""

    step: Step
    starts: Sequence[PointType]
    rngs: Sequence[RandomGeneratorState]
    tune: int
    draws: int

    @property
    def has_known_state(self) -> bool:
        """Only PyMC's own methods are sure to keep all their state where it can be put back."""
        return all(type(x).__module__.startswith("pymc.") for x in flatten_steps(self.step))

    def run(self, chain: int) -> Generator[Draw]:
        """Yield a chain's draws as PyMC's worker makes them, and leave the step as it was."""
        step, point, length = self.step, self.starts[chain], self.tune + self.draws
        dtypes = {name: np.asarray(x).dtype for name, x in point.items()}
        state = step.sampling_state
        with generators_kept(map(upstream.step_function, flatten_steps(step))):
            try:
                rng = random_generator_from_state(self.rngs[chain])
                step.setup_chain(rng, self.tune, self.draws)
                if not self.has_known_state:
                    self._reset()
                for row in range(length):
                    if row == self.tune:
                        step.stop_tuning()
                    point, stats = step.step({name: np.array(x) for name, x in point.items()})
                    point = {name: np.asarray(point[name], dtypes[name]) for name in dtypes}
                    yield Draw(chain, row + 1 == length, row, row < self.tune, stats, point)
            finally:
                step.sampling_state = state

    def _reset(self) -> None:
        """Begin tuning again, as PyMC does between chains that it runs in turn."""
        for method in cast(list[Any], flatten_steps(self.step)):
            method.tune = bool(self.tune)
            if hasattr(method, "reset_tuning"):
                method.reset_tuning()
            if hasattr(method, "iter_count"):
                method.iter_count = 0

    def first_draws(self, step: Step) -> list[object]:
        """The test of a worker. Where a proposal is rejected, only the statistics tell of it."""
        with closing(replace(self, step=step).run(0)) as draws:
            return [
                (draw.point, [(x.get("accept"), x.get("model_logp")) for x in draw.stats])
                for draw in itertools.islice(draws, _TESTED_DRAWS)
            ]

    def in_turn(self, first: Iterable[Draw], bar: dict[str, Any]) -> Generator[Draw]:
        """Yield the `first` chain and then the others, with PyMC's progress bar."""
        count = len(self.starts)
        with MCMCProgressBarManager(self.step, count, self.draws, self.tune, **bar) as progress:
            for draws in (first, *map(self.run, range(1, count))):
                for draw in draws:
                    chain, is_last, row, tuning, stats, _ = draw
                    progress.update(
                        chain_idx=chain, is_last=is_last, draw=row, tuning=tuning, stats=stats
                    )
                    yield draw


def _trial(draws: Iterator[Draw]) -> tuple[list[Draw], float]:
    """Return the first draws of a chain, and the seconds for one of the later among them."""
    seen, times = [], []
    for draw in draws:
        seen.append(draw)
        times.append(time.perf_counter())  # From the first draw's end, after any compilation.
        if times[-1] - times[0] > TRIAL_SECONDS:
            half = (len(times) - 1) // 2
            return seen, (times[-1] - times[half]) / (len(times) - 1 - half)
    return seen, 0.0


def _draws(chains: _Chains, bar: dict[str, Any], **options: Any) -> Generator[Draw]:
    """Yield the draws of all chains. `options` are for PyMC's parallel sampler."""
    is_known = chains.has_known_state
    count, length = len(chains.starts), chains.tune + chains.draws
    if is_known and workers.are_optional(options["mp_ctx"]):
        with closing(chains.run(0)) as first:
            seen, seconds = _trial(first)
            if not workers.save_time(seconds * length, count, options["cores"]):
                yield from chains.in_turn(itertools.chain(seen, first), bar)
                return

    def start_workers() -> ParallelSampler:
        job = workers.Job(chains.step, chains.first_draws if is_known else None)
        sizes: dict[str, Any] = {"draws": chains.draws, "tune": chains.tune, "chains": count}
        return ParallelSampler(
            step_method=job, start_points=chains.starts, **sizes, **bar, **options
        )

    yield from _from_workers_or_here(start_workers, chains.in_turn(chains.run(0), bar))


def sample_in_parallel(
    *,
    step: Step,
    start: Sequence[PointType],
    tune: int,
    draws: int,
    traces: Sequence[IBaseTrace],
    callback: Callable[..., None] | None,
    **options: Any,
) -> None:
    """Fill the `traces`, given the arguments of PyMC's ``_mp_sample``. Ctrl-C keeps the draws."""
    states = list(map(get_state_from_generator, options["rngs"]))
    chains = _Chains(step, start, states, tune, draws - tune)
    bar = {name: options[name] for name in ("progressbar", "progressbar_theme")}
    parallel = {name: options[name] for name in ("cores", "rngs", "mp_ctx", "blas_cores")}
    try:
        with suppress(KeyboardInterrupt), closing(_draws(chains, bar, **parallel)) as results:
            for draw in results:
                traces[draw.chain].record(draw.point, draw.stats, in_warmup=draw.tuning)
                log_warning_stats(draw.stats)
                if callback is not None:
                    callback(trace=traces[draw.chain], draw=draw)
    finally:
        for trace in traces:
            trace.close()


def sample_population(original: Callable[..., None], **options: object) -> None:
    """Step a population here. PyMC would fork whatever `mp_ctx` says."""
    return original(**options if fit.current.get() is None else options | {"parallelize": False})


def smc_sampler(
    original: Callable[..., AbstractContextManager[Iterable[SMCResult]]], **options: Any
) -> AbstractContextManager[Iterable[SMCResult]]:
    """Return what yields the chains of SMC."""
    if (current := fit.current.get()) is None:
        return original(**options)
    kernel, point = options["kernel"], current.model.initial_point(random_seed=0)
    test = partial(_densities, floatX(PositionLayout.of(kernel.variables, point).join(point)))
    here = _smc_in_turn(**options)
    if workers.are_optional(options["mp_ctx"]):
        seconds = 0.0
        with suppress(Exception):  # The run raises that itself, if it ever comes to the point.
            seconds = min(timeit.repeat(partial(test, kernel), number=1, repeat=5))
        seconds *= kernel.draws * _EVALUATIONS
        if not workers.save_time(seconds, options["chains"], options["cores"]):
            return closing(here)

    def start_workers() -> AbstractContextManager[Iterable[SMCResult]]:
        return original(**options | {"kernel": workers.Job(kernel, test)})

    return closing(_from_workers_or_here(start_workers, here))


def _densities(particle: np.ndarray, kernel: SMC_KERNEL) -> list[np.ndarray]:
    functions = kernel.prior_logp_func, kernel.likelihood_logp_func
    with generators_kept(functions):
        return [np.asarray(function(particle)) for function in functions]


def _smc_in_turn(
    kernel: SMC_KERNEL,
    rngs: Sequence[np.random.Generator],
    start_points: Sequence[dict[str, np.ndarray] | None],
    **options: Any,
) -> Generator[SMCResult]:
    bar = {name: options[name] for name in ("chains", "progressbar", "progressbar_theme")}
    with SMCProgressBarManager(kernel=kernel, **bar) as progress:
        for chain, (start, rng) in enumerate(zip(start_points, rngs)):
            kernel.initialize(start, rng)
            stages: list[Mapping[str, object]] = []
            while (before := kernel.beta) < 1:
                kernel.update_beta_and_weights()
                progress.update(chain, len(stages), kernel.beta, before)
                stages.append(kernel.step())
            progress.update(chain, len(stages), kernel.beta, kernel.beta, is_last=True)
            stats = {k: [x[k] for x in stages if k in x] for k in kernel.stats_dtypes_shapes}
            particles = kernel.tempered_posterior, kernel.var_info, kernel.variables
            ending = len(stages), kernel.beta, *particles, stats, kernel.sample_settings()
            yield SMCResult(chain, True, *ending)


def pathfinder_paths(original: Callable[..., T], **options: Any) -> T:
    """Run the paths of pymc-extras' Pathfinder here: each would start a worker, and compile."""
    if workers.are_optional(options["mp_ctx"]):
        options["parallel"] = False
    elif options["parallel"] and isinstance(options["mp_ctx"], workers.Workers):
        options["fn"] = workers.Job(partial(options["fn"]))  # A function has a pickler of its own.
    return original(**options)
