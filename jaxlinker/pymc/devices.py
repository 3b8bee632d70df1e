"""The devices that a fit may use: the option `device`, or else JAX's own."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax


@dataclass(frozen=True)
class Devices:
    """A fit runs on `cpu`. Its gradient may move to `gpu`, and must if that `is_forced`.

    `cpu` is None where it is JAX's default device anyway, or where JAX has none. A forced `gpu` may
    be any accelerator.
    """

    cpu: jax.Device | None = None
    gpu: jax.Device | None = None
    is_forced: bool = False

    @classmethod
    def of(cls, option: object) -> Devices:
        return option if isinstance(option, Devices) else cls.each(option)[0]

    @classmethod
    def each(cls, option: object) -> list[Devices]:
        """Return the choice for each of this process's accelerators that `option` allows.

        It is "cpu", "gpu" or one of JAX's devices. ``jax.default_device`` counts as the option.
        """
        chosen = jax.default_device.value if option is None else option
        if not isinstance(chosen, str | jax.Device | None):
            raise TypeError(f"device must be 'cpu', 'gpu' or a jax.Device, got {chosen!r}")
        if chosen is None and jax.default_backend() == "cpu":
            return [cls()]
        try:
            cpu = _local("cpu")[0]
        except ValueError:  # JAX_PLATFORMS leaves it out.
            cpu, chosen = None, chosen or jax.default_backend()
        if chosen is None:
            # Other accelerators lack 64-bit floats.
            gpus = _local("gpu") if jax.default_backend() == "gpu" else []
            return [cls(cpu, gpu) for gpu in gpus] or [cls(cpu)]
        devices = _local(chosen) if isinstance(chosen, str) else [chosen]
        if (chosen if isinstance(chosen, str) else chosen.platform) == "cpu":
            return [cls(devices[0])]
        return [cls(cpu, device, True) for device in devices]

    def as_default(self, stays_on_device: bool) -> AbstractContextManager[None]:
        """Set JAX's default device for this thread, during a fit.

        A GPU is the default only for a sampler whose loop `stays_on_device`, or if it is forced.
        """
        wants_gpu = self.is_forced or stays_on_device
        return jax.default_device(self.gpu if wants_gpu and self.gpu is not None else self.cpu)


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # Only Linux can confine a process to some.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _local(platform: str) -> list[jax.Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError as error:
        raise ValueError(f"JAX has no device of the kind {platform!r}: {error}") from None
