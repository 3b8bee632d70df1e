"""Where the chains' gradients are computed, and whether the chains share one call."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxlinker.errors import warn
from jaxlinker.pymc.cost import Cost
from jaxlinker.pymc.devices import Devices, available_cores
from jaxlinker.pymc.engines.nutpie import mapped
from jaxlinker.pymc.engines.nutpie.adapter import Function
from jaxlinker.pymc.engines.nutpie.callback import PythonCallback
from jaxlinker.pymc.engines.nutpie.code import Code, pure_or_none
from jaxlinker.pymc.posterior import Posterior

_GPU_MARGIN = 2  # The costs are guesses, and a GPU's compilation takes longer.
_MOST_THREADS_FOR_A_CHAIN = 4
_logger = logging.getLogger("jaxlinker")


@dataclass(frozen=True)
class Plan:
    """How the chains run.

    Attributes:
        workers: How many chains compute on the CPU at a time, each by itself.
        threads: How many threads one call on the CPU has.
        sharing: How many chains share each call of the gradient, if they do.
        gpu: The device of that call, unless it is the CPU.
        otherwise: The plan to follow if this one fails, unless the user has chosen this one.
    """

    workers: int
    threads: int = 1
    sharing: int = 0
    gpu: jax.Device | None = None
    otherwise: Plan | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls, cost: Cost | None, devices: Devices, chains: int, workers: int, cores: int | None
    ) -> Plan:
        """Return the plan for a gradient, whose `cost` is unknown if Python must compute it.

        nutpie would run `workers` chains at a time. The user allows so many `cores`, or else all.
        """
        workers, cores = min(workers, chains), cores or available_cores()
        if devices.is_forced:
            return cls(workers, sharing=chains, gpu=devices.gpu)
        if cost is None or math.isinf(cost.kernels):
            return cls(workers)
        plan = cls(workers)
        if cost.is_large:
            threads = min(cores, _MOST_THREADS_FOR_A_CHAIN * chains)
            plan = cls(min(cores, chains), max(threads // chains, 1) if cost.suits_threads else 1)
            if cost.is_mostly_reading and chains > 1:
                plan = cls(plan.workers, threads, sharing=chains, otherwise=plan)
        cpu_seconds = cost.cpu_seconds * math.ceil(chains / plan.workers)
        if devices.gpu is not None and cpu_seconds > _GPU_MARGIN * cost.gpu_seconds(chains):
            return cls(plan.workers, sharing=chains, gpu=devices.gpu, otherwise=plan)
        return plan

    @property
    def chains_at_once(self) -> int:
        return self.sharing or self.workers

    def __str__(self) -> str:
        calls = "one call for all chains" if self.sharing else "a call for each chain"
        if self.gpu is not None:
            return f"on the GPU ({self.gpu.device_kind}), in {calls}"
        return f"on the CPU, in {calls}" + (f" on {self.threads} threads" * (self.threads > 1))


def open_as_planned(
    plan: Plan,
    posterior: Posterior,
    code: Code,
    generator: Callable[[], np.random.Generator],
    stack: ExitStack,
) -> tuple[Plan, Function]:
    """Return the plan that could be followed, and the C function of a log density's `code`.

    `stack` must last as long as the function.
    """
    if not plan.sharing:
        return plan, code.open(plan.workers, generator, plan.threads)
    placed = posterior
    if plan.gpu is not None:
        # Where sufficient statistics have left little work, the data stay constants.
        placed = posterior.on(plan.gpu, unfrozen=code.cost is not None and code.cost.is_large)
    try:
        with jax.default_device(placed.options.device):
            pure = code.pure if plan.gpu is None else pure_or_none(placed.logp_and_grad)
            if pure is not None and math.isfinite(pure.cost.kernels):
                place = plan.threads if plan.gpu is None else plan.gpu
                return plan, mapped.share(placed, pure, plan.sharing, place, stack)
    except NotImplementedError:
        _logger.debug("the chains cannot share a call", exc_info=True)
    except Exception as error:  # The device may lack the memory for all chains.
        if plan.otherwise is None:
            raise
        warn(f"jaxlinker cannot run {plan}, and runs {plan.otherwise}: {error}")
    if plan.otherwise is not None:
        return open_as_planned(plan.otherwise, posterior, code, generator, stack)
    callback = PythonCallback(placed.logp_and_grad, code.shapes, generator, plan.workers)
    return Plan(plan.workers, gpu=plan.gpu), callback
