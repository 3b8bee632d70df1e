"""Draws from a generator that the forward pass seeds. They are part of the model, so eager's own.

Tracing draws nothing. Each generator gets a seed of ours beforehand, so that any other seed that
it has at a draw was set by the forward pass. It gets the next of ours after each draw, so that a
state which the forward pass restores shows too.
"""

from __future__ import annotations

import inspect
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.modes import Mode, base_name, tensors_of, with_tensors
from jaxlinker.torch.run.calls import TorchCall


@cache
def is_random(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, n).tags for n in overloads)


def _stand_in(x: torch.Tensor) -> torch.Tensor:
    value = 0.5 if x.is_floating_point() else 0
    return torch.full([*map(int, x.shape)], value, dtype=x.dtype, device=x.device)


class SeedsMode(Mode):
    """Bakes in the seeded draws that read no values, and leaves the others to PyTorch.

    A generator that is met for the first time may be new or may last from call to call. It goes
    into `met`, and only an export that starts with it there can tell.
    """

    def __init__(self, notes: marks.Notes, met: list[torch.Generator]) -> None:
        super().__init__()
        self._notes, self.met = notes, [*met]
        self._unseeded, self._draws = secrets.randbits(62), 0
        self._latest: dict[torch.Generator, int] = {}
        # The states that only a call can compute, under the seeds that stand for them.
        self._states: dict[int, torch.Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Give the generators our seed for the time of an export."""
        before = [(g, g.get_state()) for g in (torch.default_generator, *self.met)]
        for generator, _ in before:
            generator.manual_seed(self._unseeded)
        try:
            yield
        finally:
            for generator, state in before:
                generator.set_state(state)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        generator = kwargs.get("generator") or torch.default_generator
        name = base_name(function)
        plain = {**kwargs, "generator": None} if "generator" in kwargs else kwargs
        is_unseeded = 0 <= self._unseeded - generator.initial_seed() <= self._draws
        if is_unseeded and is_random(name):
            self._note_draw(function, args, kwargs, generator)
        if is_unseeded or not (is_random(name) or inspect.isfunction(function)):
            return function(*args, **plain)
        if generator is not torch.default_generator and generator not in self.met:
            self.met.append(generator)

        tensors = tensors_of((args, kwargs))
        reads_shape = (
            name.endswith(("_like", "_")) and "dropout" not in name and "rrelu" not in name
        )
        is_fixed = len(tensors) <= reads_shape and generator.initial_seed() not in self._states
        draws, tried = self._tried(function, args, kwargs, generator, keep=is_fixed)
        if not (draws or "rrelu" in name):
            return function(*args, **plain)
        if is_fixed and draws:
            if not name.endswith("_"):
                return tried.clone()
            with torch.set_grad_enabled(torch.is_grad_enabled() and not tensors[0].is_leaf):
                return tensors[0].copy_(tried)
        return self._left_to_pytorch(function, args, plain, generator)

    def _note_draw(self, function: Any, args: Any, kwargs: Any, generator: Any) -> None:
        """Refuse a draw that eager would repeat from an earlier state, since ours is fresh."""
        if generator.initial_seed() != self._latest.get(generator, self._unseeded):
            if not self._tried(function, args, kwargs, generator, keep=False)[0]:
                return
            raise NotImplementedError(
                f"{function.__name__} repeats earlier draws from a restored random state, which a "
                "compiled call cannot do: draw once and keep the result, or seed a Generator"
            )
        self._draws += 1
        self._latest[generator] = self._unseeded - self._draws
        generator.manual_seed(self._latest[generator])

    @staticmethod
    def _tried(
        function: Any, args: Any, kwargs: Any, generator: torch.Generator, keep: bool
    ) -> tuple[bool, Any]:
        """Call a function on stand-ins. Return whether it drew, and its result."""
        with upstream.untraced():
            before = generator.get_state()
            try:
                args, kwargs = with_tensors(_stand_in, (args, kwargs))
                result = function(*args, **kwargs)
            except Exception:  # It refuses the stand-ins, so only its name can tell.
                if keep:
                    raise
                return is_random(function.__name__), None
            draws = not torch.equal(before, generator.get_state())
            if not keep:
                generator.set_state(before)
        return draws, result

    def _left_to_pytorch(self, function: Any, args: Any, kwargs: Any, generator: Any) -> Any:
        tensors = tensors_of((args, kwargs))
        if any(x.device.type != "cpu" for x in tensors):
            raise NotImplementedError(
                f"{function.__name__} after a seed inside forward runs only on the CPU: seed "
                "outside, with f.seed"
            )
        with upstream.untraced():
            state = self._states.get(generator.initial_seed(), generator.get_state())
        copies = {id(x): x.clone() for x in tensors}
        given = with_tensors(lambda x: copies[id(x)], (args, kwargs))
        like = function(*given[0], **given[1])
        rule = self._notes.add(TorchCall.of(function, args, kwargs, torch.Tensor, seeded=True))
        *results, state = marks.drawn([*tensors_of(like), state], [*tensors, state], rule)
        seed = self._unseeded + 1 + len(self._states)
        self._states[seed] = state
        generator.manual_seed(seed)

        written, rest = {id(copies[id(x)]): x for x in tensors}, iter(results)
        return with_tensors(
            lambda y: written[id(y)].copy_(next(rest)) if id(y) in written else next(rest), like
        )
