"""Where the chains' gradients are computed, and whether the chains share one call."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from jaxlinker.errors import warn
from jaxlinker.pymc.cost import Cost
from jaxlinker.pymc.devices import Devices
from jaxlinker.pymc.engines.nutpie import mapped
from jaxlinker.pymc.engines.nutpie.adapter import Function
from jaxlinker.pymc.engines.nutpie.callback import PythonCallback
from jaxlinker.pymc.engines.nutpie.code import Code, pure_or_none
from jaxlinker.pymc.posterior import Posterior

_GPU_MARGIN = 2  # The costs are guesses, and a GPU's compilation takes longer.
_MOST_THREADS_FOR_A_CHAIN = 4


@dataclass(frozen=True)
class Plan:
    """How the chains run.

    Attributes:
        workers: How many chains compute on the CPU at a time, each by itself.
        threads: How many threads one call on the CPU has.
        sharing: How many chains share each call of the gradient, if they do.
        gpu: The device of that call, unless it is the CPU.
        otherwise: The plan for the CPU, if the GPU was our choice.
    """

    workers: int
    threads: int = 1
    sharing: int = 0
    gpu: jax.Device | None = None
    otherwise: Plan | None = None

    @classmethod
    def of(
        cls, cost: Cost | None, devices: Devices, chains: int, workers: int, cores: int | None
    ) -> Plan:
        """Return the plan for a gradient, whose `cost` is unknown if Python must compute it.

        nutpie would run `workers` chains at a time. The user allows so many `cores`, or else all.
        """
        workers, cores = min(workers, chains), cores or _available_cores()
        if devices.is_forced:
            return cls(workers, sharing=chains, gpu=devices.gpu)
        if cost is None or math.isinf(cost.kernels):
            return cls(workers)
        plan = cls(workers)
        if cost.is_large:
            threads = min(cores, _MOST_THREADS_FOR_A_CHAIN * chains)
            plan = cls(min(cores, chains), max(threads // chains, 1))
            if cost.is_mostly_reading and chains > 1:
                plan = cls(plan.workers, threads, sharing=chains)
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


def _available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # Only Linux can confine a process to some.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def open_as_planned(
    plan: Plan, posterior: Posterior, code: Code, generator: Callable[[], np.random.Generator]
) -> tuple[Plan, Function]:
    """Return the C function of a log density's `code`, and the plan that it follows."""
    if plan.gpu is None:
        if plan.sharing and code.pure is not None:
            return plan, mapped.share(posterior, code.pure, plan.sharing, threads=plan.threads)
        return plan, code.open(plan.workers, generator, plan.threads)
    try:
        with jax.default_device(plan.gpu):
            moved = posterior.on(plan.gpu)
            pure = pure_or_none(moved.logp_and_grad)
            if pure is not None and math.isfinite(pure.cost.kernels):
                return plan, mapped.share(moved, pure, plan.sharing, gpu=plan.gpu)
    except Exception as error:  # The card may lack the memory, or a kernel.
        if plan.otherwise is None:
            raise
        warn(f"jaxlinker samples on the CPU, since the GPU failed: {error}")
    if plan.otherwise is not None:
        return open_as_planned(plan.otherwise, posterior, code, generator)
    callback = PythonCallback(moved.logp_and_grad, code.shapes, generator, plan.workers)
    return Plan(plan.workers, gpu=plan.gpu), callback
