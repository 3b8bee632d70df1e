"""Draws from a generator that the forward pass seeds, which must equal those of eager mode.

Tracing draws nothing. To detect such a seed, each generator gets a sentinel seed before the
export: any other seed that it has at a draw was set by the forward pass. It gets the next
sentinel after each draw, so that a state which the forward pass restores is detected too.
"""

import inspect
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Generator

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import marks, modes
from jaxlinker.torch.capture.modes import Args, Func, Kwargs, Mode, map_tensors, tensors_of
from jaxlinker.torch.run.calls import TorchCall


@cache
def is_random(name: str) -> bool:
    """Whether the ATen operator of this name draws random numbers."""
    packet = getattr(torch.ops.aten, name, None)
    overloads: list[str] = getattr(packet, "overloads", list)()
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, n).tags for n in overloads)


def _dummy(x: torch.Tensor) -> torch.Tensor:
    value = 0.5 if x.is_floating_point() else 0
    return torch.full([*map(int, x.shape)], value, dtype=x.dtype, device=x.device)


class SeedsMode(Mode):
    """Bakes in the seeded draws that read no tensor's values. The others become callbacks.

    A generator that is seen for the first time may be new, or may persist between calls. It is
    added to `generators`, and only a second export, which gives it the sentinel, can tell.
    """

    def __init__(self, notes: marks.Notes, generators: list[Generator]) -> None:
        super().__init__()
        self._notes = notes
        self.generators = [*generators]
        self._sentinel = secrets.randbits(62)
        self._draws = 0
        self._latest: dict[Generator, int] = {}
        # Generator states that are known only at run time, by the seeds that represent them.
        self._states: dict[int, torch.Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Give the generators the sentinel seed for the time of an export."""
        before = [(g, g.get_state()) for g in (torch.default_generator, *self.generators)]
        for generator, _ in before:
            generator.manual_seed(self._sentinel)
        try:
            yield
        finally:
            for generator, state in before:
                generator.set_state(state)

    def call(self, function: Func, args: Args, kwargs: dict[str, Any]) -> object:
        generator = kwargs.get("generator") or torch.default_generator
        name = modes.base_name(function)
        no_generator = {**kwargs, "generator": None} if "generator" in kwargs else kwargs
        is_unseeded = 0 <= self._sentinel - generator.initial_seed() <= self._draws
        if is_unseeded and is_random(name):
            self._note_draw(function, args, kwargs, generator)
        if is_unseeded or not (is_random(name) or inspect.isfunction(function)):
            return function(*args, **no_generator)
        if generator is not torch.default_generator and generator not in self.generators:
            self.generators.append(generator)

        tensors = tensors_of((args, kwargs))
        reads_values = "dropout" in name or "rrelu" in name or not name.endswith(("_like", "_"))
        allowed = 0 if reads_values else 1  # One tensor may give the shape.
        is_fixed = len(tensors) <= allowed and generator.initial_seed() not in self._states
        draws, drawn = self._trial(function, args, kwargs, generator, keep=is_fixed)
        if not (draws or "rrelu" in name):
            return function(*args, **no_generator)
        if is_fixed and draws:
            if not name.endswith("_"):
                return drawn.clone()
            with torch.set_grad_enabled(torch.is_grad_enabled() and not tensors[0].is_leaf):
                return tensors[0].copy_(drawn)
        return self._as_callback(function, args, no_generator, generator)

    def _note_draw(self, function: Func, args: Args, kwargs: Kwargs, generator: Generator) -> None:
        """Set the next sentinel. Refuse a draw from a restored state, which JAX cannot repeat."""
        if generator.initial_seed() != self._latest.get(generator, self._sentinel):
            if not self._trial(function, args, kwargs, generator, keep=False)[0]:
                return
            raise NotImplementedError(
                f"{function.__name__} repeats earlier draws from a restored random state, which a "
                "compiled call cannot do: draw once and keep the result, or seed a Generator"
            )
        self._draws += 1
        self._latest[generator] = self._sentinel - self._draws
        generator.manual_seed(self._latest[generator])

    @staticmethod
    def _trial(
        function: Func, args: Args, kwargs: Kwargs, generator: Generator, keep: bool
    ) -> tuple[bool, Any]:
        """Call a function on dummies. Return whether it drew, and its result.

        Unless `keep` is set, the generator's state is restored.
        """
        with upstream.untraced():
            before = generator.get_state()
            try:
                args, kwargs = map_tensors(_dummy, (args, kwargs))
                result = function(*args, **kwargs)
            except Exception:  # It rejects the dummies, so only its name can tell.
                if keep:
                    raise
                return is_random(function.__name__), None
            draws = not torch.equal(before, generator.get_state())
            if not keep:
                generator.set_state(before)
        return draws, result

    def _as_callback(
        self, function: Func, args: Args, kwargs: Kwargs, generator: Generator
    ) -> object:
        tensors = tensors_of((args, kwargs))
        if any(x.device.type != "cpu" for x in tensors):
            raise NotImplementedError(
                f"{function.__name__} after a seed inside forward runs only on the CPU: seed "
                "outside, with f.seed"
            )
        with upstream.untraced():
            state = self._states.get(generator.initial_seed(), generator.get_state())
        copies = {id(x): x.clone() for x in tensors}
        given = map_tensors(lambda x: copies[id(x)], (args, kwargs))
        like = function(*given[0], **given[1])
        rule = self._notes.add(TorchCall.of(function, args, kwargs, torch.Tensor, seeded=True))
        *results, state = marks.drawn([*tensors_of(like), state], [*tensors, state], rule)
        seed = self._sentinel + 1 + len(self._states)
        self._states[seed] = state
        generator.manual_seed(seed)

        written = {id(copies[id(x)]): x for x in tensors}
        rest = iter(results)
        return map_tensors(
            lambda y: written[id(y)].copy_(next(rest)) if id(y) in written else next(rest), like
        )
