"""One compiled call for the gradients of all chains, and of several fits of a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding

from jaxlinker.linker import cfunc, upstream
from jaxlinker.linker.cfunc.lanes import Evaluate
from jaxlinker.linker.cfunc.rows import map_rows
from jaxlinker.linker.compile import flushing
from jaxlinker.linker.compile.process import require_memory
from jaxlinker.pymc import fit
from jaxlinker.pymc.errors import OK
from jaxlinker.pymc.functions import PureFunction, tracing
from jaxlinker.pymc.posterior import Posterior

_LARGE_CONSTANT = 256


def share(
    posterior: Posterior,
    pure: PureFunction,
    chains: int,
    threads: int = 1,
    gpu: jax.Device | None = None,
) -> cfunc.SharedFunction:
    """Return a C function for `chains` callers, on a `gpu` or else on so many `threads`.

    On a GPU, the fits of a batch that differ only in their arguments share it too. On the CPU they
    do not, since a fit's place in the call could affect its draws.
    """
    current = fit.current.get()
    batch = None if current is None else current.batch
    if gpu is not None and pure.arguments and batch is not None and batch.width > 1:
        fits, key = batch.width, (*pure.key, "mapped", chains, gpu)
        program = posterior.cache.once(
            key, lambda: Program(pure, posterior.start, chains, fits, threads, gpu)
        )
    else:
        program = Program(pure, posterior.start, chains, 1, threads, gpu)
    return program.open(pure.arguments)


class Program:
    """A log density and its gradient for the `chains` of so many `fits`, with the data in place."""

    def __init__(
        self,
        pure: PureFunction,
        start: np.ndarray,
        chains: int,
        fits: int,
        threads: int,
        gpu: jax.Device | None,
    ) -> None:
        self._fits = fits
        positions = np.tile(start, (fits * chains, 1))
        stacks = [np.broadcast_to(x, (fits, *x.shape)) for x in pure.arguments]
        with tracing(), jax.transfer_guard("allow"), ExitStack() as reservation:
            sharding = reservation.enter_context(_reserved(threads, gpu))
            function, constants = mapped(pure, start, fits, on_cpu=gpu is None)
            # As arguments, large constants go to the device once and stay out of the compiler.
            self._constants, self._stacks = jax.device_put((constants, stacks), sharding)
            jitted = jax.jit(function, in_shardings=sharding, out_shardings=sharding)
            lowered = jitted.lower(positions, self._constants, self._stacks)
            options: dict[str, Any] = {}
            if gpu is None:
                options = upstream.sound_options(lowered, upstream.cpu_options(inline=True))
            with upstream.kept_out_of_jax_cache() if gpu is None else nullcontext():
                self._compiled = lowered.compile(options)
            require_memory(self._compiled)
            self._evaluate(positions)  # A device that cannot run it fails now.
            self._reservation = reservation.pop_all()
        self._lanes = cfunc.Lanes(self._evaluating, start, chains, fits)

    def _evaluate(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(self._compiled(positions, self._constants, self._stacks))

    @contextmanager
    def _evaluating(self) -> Iterator[Evaluate]:
        with self._reservation, tracing(), jax.transfer_guard("allow"):
            yield self._evaluate

    def open(self, arguments: Sequence[np.ndarray]) -> cfunc.SharedFunction:
        """Return the C function of a fit with these `arguments`."""
        function = cfunc.SharedFunction(self._lanes)
        if self._fits > 1:
            with tracing(), jax.transfer_guard("allow"):
                pairs = zip(self._stacks, arguments)
                self._stacks = [stack.at[function.group].set(x) for stack, x in pairs]
        return function


def _reserved(threads: int, gpu: jax.Device | None) -> AbstractContextManager[Sharding]:
    """A device of the CPU is reserved, since a worker's loop would hold its threads."""
    if gpu is None:
        return cfunc.idle_device(threads)
    return nullcontext(jax.device_put(0, gpu).sharding)


def mapped(
    pure: PureFunction, start: np.ndarray, fits: int, on_cpu: bool
) -> tuple[Callable[..., Array], list[np.ndarray]]:
    """Return a function of positions, constants and stacked arguments, and those constants.

    Each row of its result holds a gradient, a log density and a status.
    """
    traced = pure.jitted().trace(start, *pure.arguments)
    structure, constants = jax.tree.structure(traced.out_info), traced.jaxpr.consts
    large = [i for i, x in enumerate(constants) if np.size(x) >= _LARGE_CONSTANT]

    def function(positions: Array, given: list[Array], stacks: list[Array]) -> Array:
        if on_cpu:
            positions, given, stacks = flushing.stopped((positions, given, stacks))
        filled = list((dict(enumerate(constants)) | dict(zip(large, given))).values())
        leaves = map_rows(
            traced.jaxpr.jaxpr, filled, positions.reshape(fits, -1, start.size), stacks
        )
        outputs = jax.tree.unflatten(structure, leaves)
        status = jnp.full_like(outputs.logp, OK) if outputs.status is None else outputs.status
        tail = jnp.stack([outputs.logp, status.astype("float64")], axis=-1)
        rows = jnp.concatenate([outputs.vector[..., : start.size], tail], axis=-1)
        return rows.reshape(len(positions), -1)

    return function, [np.asarray(constants[i]) for i in large]
