"""`sample_many`: one model, fitted to many data sets."""

from __future__ import annotations

import logging
import math
import os
import pickle
import queue
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import cloudpickle
import jax
import numpy as np
import pytensor
from jax.experimental import multihost_utils
from rich.progress import MofNCompleteColumn, Progress
from threadpoolctl import threadpool_limits

from jaxlinker.errors import with_context
from jaxlinker.linker.pad.history import SizeHistory
from jaxlinker.pymc.batch import Batch
from jaxlinker.pymc.devices import Devices

if TYPE_CHECKING:
    from pymc import Model
    from xarray import DataTree

    Result: TypeAlias = DataTree | Exception | None

Named = Mapping[str, Any]
_THREAD_NAME = "jaxlinker-fit"
_FITS_IN_A_CALL = 8  # On a GPU that the user has asked for.


class Job(NamedTuple):
    position: int
    data: Named
    coords: Named
    seed: np.random.Generator


def sample_many(model: Model, datasets: Sequence[Named], **options: Any) -> list[Result]:
    """Fit one PyMC model to [many data sets](sampling.md#many-fits-of-one-model).

    Each fit is what `pm.sample` gives after `pm.set_data`. The fits share compiled code, and with
    nutpie they run side by side.

    Args:
        model: The model. No other thread may use it meanwhile, and it ends with its own data.
        datasets: A dict for each fit, from the names of `pm.Data` variables to their values.
        **options: Those of `pm.sample`, except `trace`. `coords` has a dict or `None` for each fit,
            `cores` counts for all fits together, and `random_seed` gives each fit its own seed.

    Returns:
        A list with the result of each fit. Where one fails, the list holds its exception, and a
        warning says so; if all fail, the first exception is raised. Ctrl-C leaves `None` in the
        place of each unfinished fit.

    Examples:
        >>> import pymc as pm
        >>> import jaxlinker.pytensor
        >>> with pm.Model() as model:
        ...     seen = pm.Data("seen", np.zeros(50))
        ...     y = pm.Normal("y", pm.Normal("level", 0, 100), observed=seen)
        >>> datasets = [{"seen": np.full(50, 3.0)}, {"seen": np.full(50, 7.0)}]
        >>> traces = jaxlinker.pytensor.sample_many(model, datasets, random_seed=0, quiet=True)
        >>> [round(float(trace.posterior["level"].mean())) for trace in traces]
        [3, 7]
    """
    import pymc as pm  # Importing jaxlinker.pytensor does not need it.

    from jaxlinker.pymc.calls import allow_parallel_chains

    allow_parallel_chains(options)
    if not isinstance(model, pm.Model):
        raise TypeError(f"the first argument must be a pm.Model, got a {type(model).__name__}")
    if options.get("trace") is not None:
        raise ValueError("one `trace` cannot hold several fits")
    seed = pm.util.get_random_generator(options.pop("random_seed", None))
    jobs = _jobs(model, datasets, options.pop("coords", None), seed)
    padded_axes = _padded_axes(model, jobs)
    shown = options.pop("progressbar", True) and not options.get("quiet")
    if "mode" not in (options.get("compile_kwargs") or {}):
        options["backend"] = options.get("backend") or "jaxlinker"

    cores = options.pop("cores", None) or os.cpu_count() or 1
    chains = options["chains"] = options.get("chains") or max(2, min(4, cores))
    options = {"blas_cores": None, **options, "cores": min(chains, cores), "progressbar": False}
    # With one more, Python prepares a fit while the others draw.
    threads = math.ceil(cores / chains) + (cores > 1)
    devices = Devices.each(options.pop("device", None))
    threads = max(threads, len(devices) * (_FITS_IN_A_CALL if devices[0].is_forced else 1))

    # Before the work, so that no process waits for a connection to one that is still busy.
    multihost_utils.assert_equal(np.int32(len(jobs)), "The processes have different data sets.")
    mine = jobs[jax.process_index() :: jax.process_count()]
    of_threads = [devices[i % len(devices)] for i in range(min(threads, len(mine)))]
    batch = Batch(model, padded_axes, math.ceil(len(of_threads) / len(devices)))
    with _progress(len(mine), shown) as advance, threadpool_limits(None):
        found = _fit_all(batch, mine, options, of_threads, advance)
    found = _from_all_processes(found)
    return _reported([found.get(job.position) for job in jobs])


def _padded_axes(model: Model, jobs: Sequence[Job]) -> frozenset[tuple[str, int]]:
    """Return the name and axis of each length that varies, if the data have enough shapes."""
    own = {v.name: v.get_value(borrow=True) for v in model.data_vars if hasattr(v, "get_value")}
    history: SizeHistory[tuple[str, int]] = SizeHistory()
    all_exact = True
    for job in jobs:
        with suppress(ValueError):  # Data that make no array fail in their own fit.
            shapes = {name: np.shape(job.data.get(name, x)) for name, x in own.items()}
            sizes = {(name, i): n for name, shape in shapes.items() for i, n in enumerate(shape)}
            history.record(sizes)
            all_exact = all_exact and history.is_exact(sizes)
    return frozenset() if all_exact else frozenset(history.varied)


def _jobs(
    model: Model,
    datasets: Sequence[Named],
    coords: Sequence[Named | None] | None,
    seed: np.random.Generator,
) -> list[Job]:
    if isinstance(datasets, Mapping) or isinstance(coords, Mapping):
        raise TypeError("datasets and coords must be sequences, with a dict for each fit")
    datasets = list(datasets)
    coords = [None] * len(datasets) if coords is None else list(coords)
    if len(coords) != len(datasets):
        raise ValueError(f"there are {len(datasets)} data sets, but coords for {len(coords)}")
    names = [variable.name for variable in model.data_vars]
    for position, (data, labels) in enumerate(zip(datasets, coords)):
        if not isinstance(data, Mapping):
            raise TypeError(f"data set {position} must be a dict, got a {type(data).__name__}")
        for kind, given, known in (("data", data, names), ("dims", labels or {}, model.coords)):
            if unknown := [name for name in given if name not in known]:
                raise KeyError(f"data set {position} names {unknown}; the {kind} are {list(known)}")
    seeds = seed.spawn(len(datasets))
    return [Job(i, data, coords[i] or {}, seeds[i]) for i, data in enumerate(datasets)]


def _fit(batch: Batch, job: Job, options: Named) -> DataTree:
    import pymc as pm

    model = batch.model
    with pytensor.config.change_flags(mode="FAST_COMPILE"):  # It evaluates the lengths of dims.
        pm.set_data(job.data, model, coords=job.coords)
    for name, labels in job.coords.items():  # `set_data` skips the dims that no data have.
        if hasattr(model.dim_lengths[name], "set_value"):
            model.set_dim(name, len(labels), labels)
    return pm.sample(model=model, random_seed=job.seed, _batch=batch, **options)


def _fit_all(
    batch: Batch,
    jobs: Sequence[Job],
    options: Named,
    threads: Sequence[Devices],
    advance: Callable[[], None],
) -> dict[int, Result]:
    """Return the result or the exception of each job that has finished, by position.

    There is a thread for each of `threads`, whose fits use those devices.
    """
    waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
    for job in jobs:
        waiting.put(job)
    found: dict[int, Result] = {}

    def work(devices: Devices) -> None:
        with batch.lock, suppress(queue.Empty):
            while not batch.interrupted.is_set():
                job = waiting.get_nowait()
                result: Result
                try:
                    result = _fit(batch, job, {**options, "device": devices})
                except Exception as error:
                    with_context(error, f"  in data set {job.position}")
                    result = error
                finally:
                    batch.original.restore()
                if not batch.interrupted.is_set():
                    found[job.position] = result
                    advance()

    with ThreadPoolExecutor(max(len(threads), 1), _THREAD_NAME) as pool:
        try:
            list(pool.map(work, threads))
        except KeyboardInterrupt:
            pass
        finally:
            batch.interrupted.set()
    return found


@contextmanager
def _progress(count: int, shown: bool) -> Iterator[Callable[[], None]]:
    """Show one bar, in the place of PyMC's announcement of each fit."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or not str(record.threadName).startswith(_THREAD_NAME)

    logger = logging.getLogger("pymc.sampling.mcmc")
    logger.addFilter(is_wanted)
    try:
        with Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), disable=not shown
        ) as bar:
            task = bar.add_task("Fits", total=count)
            yield lambda: bar.advance(task)
    finally:
        logger.removeFilter(is_wanted)


def _from_all_processes(found: dict[int, Result]) -> dict[int, Result]:
    if jax.process_count() == 1:
        return found
    # Not every class of exception survives a pickle.
    failed = {i: RuntimeError(_text(e)) for i, e in found.items() if isinstance(e, Exception)}
    own = np.frombuffer(cloudpickle.dumps(found | failed), "uint8")
    with jax.enable_x64(True):
        sizes = multihost_utils.process_allgather(np.int64(own.size))
    parts = multihost_utils.process_allgather(np.pad(own, (0, sizes.max() - own.size)))
    for part, size in zip(parts, sizes):
        found = pickle.loads(part[:size].tobytes()) | found
    return found


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _reported(results: list[Result]) -> list[Result]:
    failed = {i: result for i, result in enumerate(results) if isinstance(result, Exception)}
    if failed and len(failed) == len(results):  # There is nothing to lose.
        raise failed[0]
    if failed:
        lines = (f"Data set {i} failed: {_text(e)}" for i, e in failed.items())
        message = "\n".join([*lines, "The list holds the exception in the place of each."])
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    if missing := sum(result is None for result in results):
        message = f"Interrupted: the list holds None in the place of {missing} unfinished fits."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return results
