"""One compiled call for the gradients of all chains, and of several fits of a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding

from jaxlinker.linker import cfunc, upstream
from jaxlinker.linker.cfunc.rows import map_rows
from jaxlinker.linker.compile import flushing
from jaxlinker.linker.compile.process import require_memory
from jaxlinker.linker.compile.waiting import announced, interruptibly
from jaxlinker.pymc import fit
from jaxlinker.pymc.errors import OK
from jaxlinker.pymc.functions import PureFunction, tracing
from jaxlinker.pymc.posterior import Posterior

_LARGE_CONSTANT = 256


def share(
    posterior: Posterior,
    pure: PureFunction,
    chains: int,
    place: jax.Device | int,
    stack: ExitStack,
) -> cfunc.SharedFunction:
    """Return a C function for `chains` callers, on a GPU or on so many threads of the CPU.

    `stack` frees the device, once the function is closed. On a GPU, the fits of a batch that differ
    only in their arguments share the call too. On the CPU they do not, since a fit's place in the
    call could affect its draws.
    """
    on_cpu, current = isinstance(place, int), fit.current.get()
    batch = None if current is None else current.batch
    fits = 1 if on_cpu or batch is None or not pure.arguments else batch.width

    def make() -> tuple[Program, cfunc.Lanes]:
        with _calling(), announced(posterior.logp_and_grad.subject):
            if isinstance(place, int):
                sharding = stack.enter_context(cfunc.idle_device(place))
            else:
                sharding = jax.device_put(0, place).sharding
            program = Program(pure, posterior.start, chains, fits, sharding, on_cpu)
        return program, cfunc.Lanes(program.evaluate, posterior.start, chains, fits, _calling)

    if fits == 1:
        program, lanes = make()
        stack.callback(program.free)
        return cfunc.SharedFunction(lanes)
    program, lanes = posterior.cache.once((*pure.key, "mapped", chains, place), make)
    function = cfunc.SharedFunction(lanes)
    program.set_arguments(function.group, pure.arguments)
    return function


@contextmanager
def _calling() -> Iterator[None]:
    with tracing(), jax.transfer_guard("allow"):
        yield


class Program:
    """A log density and its gradient for the `chains` of so many `fits`, with the data in place."""

    def __init__(
        self,
        pure: PureFunction,
        start: np.ndarray,
        chains: int,
        fits: int,
        sharding: Sharding,
        on_cpu: bool,
    ) -> None:
        positions = np.tile(start, (fits * chains, 1))
        stacks = [np.broadcast_to(x, (fits, *x.shape)) for x in pure.arguments]
        function, constants = mapped(pure, start, fits, on_cpu)
        # As arguments, large constants go to the device once and stay out of the compiler.
        self._constants, self._stacks = jax.device_put((constants, stacks), sharding)
        jitted = jax.jit(function, in_shardings=sharding, out_shardings=sharding)
        lowered = jitted.lower(positions, self._constants, self._stacks)
        if on_cpu:
            options: dict[str, Any] = upstream.sound_options(lowered, upstream.cpu_options(True))
            with upstream.kept_out_of_jax_cache():
                self._compiled = interruptibly(lambda: lowered.compile(options))
        else:
            self._compiled = interruptibly(lowered.compile)
        require_memory(self._compiled)
        self.evaluate(positions)  # A device that cannot run it fails now.

    def evaluate(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(self._compiled(positions, self._constants, self._stacks))

    def set_arguments(self, number: int, arguments: Sequence[np.ndarray]) -> None:
        """Give one of the fits other data. The others may be running."""
        with _calling():
            self._stacks = [stack.at[number].set(x) for stack, x in zip(self._stacks, arguments)]

    def free(self) -> None:
        """Give the data's memory back now, since a run lasts until Python's collector finds it."""
        self._constants, self._stacks = [], []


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
