"""How a model is compiled. All of it follows from the user's call, and none from earlier calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
from pytensor.compile.mode import Mode

from jaxlinker.pymc.devices import Devices

# The most elements that a graph may compute, and still take its data as arguments by default.
# Constants allow the tunings, but each new data set then needs a compilation. Below this size the
# tunings save a whole fit less time than that. `sample_many` is sure to have more data sets.
_SMALL = 1 << 14
_SMALL_IN_A_BATCH = 1 << 16


@dataclass(frozen=True)
class Options:
    """The options of one posterior.

    Attributes:
        mode: Has the rewrites to apply.
        gradient: "jax" or "pytensor". By default it is JAX's, wherever that exists.
        freeze: Whether `pm.Data` become constants. By default that depends on the model's size.
        audit: Whether results are compared with PyTensor's Python mode.
        switch_stacks: Whether nutpie's chains may use the stack switch of `linker.cfunc`.
        padded_axes: In `sample_many`, the name and axis of each length of the data that is padded.
        tuned: False once `untuned` has taken our tunings out of the mode.
        device: JAX's default device at the time of the call. nutpie's threads do not inherit it.
        devices: Where nutpie's log density may run instead.
    """

    mode: Mode
    gradient: str | None = None
    freeze: bool | None = None
    audit: bool = True
    switch_stacks: bool = True
    padded_axes: frozenset[tuple[str, int]] | None = None
    tuned: bool = True
    device: object = field(default_factory=lambda: jax.default_device.value)
    devices: Devices = field(default_factory=Devices)

    def __post_init__(self) -> None:
        if self.gradient not in (None, "jax", "pytensor"):
            raise ValueError(f"gradient_backend is 'jax' or 'pytensor', got {self.gradient!r}")

    def untuned(self) -> Options:
        return replace(self, mode=self.mode.excluding("jaxlinker_tuning"), tuned=False)

    def takes_data_as_arguments(self, has_loop: bool, work: Callable[[], int]) -> bool:
        """Whether a graph that computes ``work()`` elements outside loops is compiled for any data.

        The work in a loop is unknown, and its compilation slow. A batch is sure to repeat that.
        """
        if self.freeze is not None:
            return not self.freeze
        if self.padded_axes is not None:
            return work() <= _SMALL_IN_A_BATCH
        return not has_loop and work() <= _SMALL
