"""Calling PyTorch itself on NumPy arrays, for the operators that run in a callback."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from jaxlinker.lowering.values import Array
from jaxlinker.pickles import Portable
from jaxlinker.torch import upstream
from jaxlinker.torch.run.tensors import from_numpy, to_numpy
from jaxlinker.torch.upstream import pytree

# XLA may run several callbacks at once, and PyTorch has one default generator.
_DRAWING = threading.Lock()


@dataclass(frozen=True)
class _Input(Portable):
    """Marks the next input: a tensor of `dtype`, which JAX may have narrowed, or a number."""

    pickled_as = "argument of a call"
    dtype: torch.dtype | None


@dataclass(frozen=True)
class _Operator(Portable):
    """The path of an operator in ``torch.ops``, since the operator cannot be pickled."""

    pickled_as = "name of an operator"
    path: str


@dataclass(frozen=True, eq=False)
class TorchCall(Portable):
    """A function with its arguments and keywords, which have an `_Input` for each input.

    If it is `seeded`, a last input is the generator's state or a seed of two 32-bit words, and a
    last result is the new state.
    """

    template: object
    seeded: bool

    @classmethod
    def of(
        cls,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        inputs: type,
        seeded: bool,
    ) -> TorchCall:
        """Return a call whose inputs are the arguments of the class `inputs`."""

        def to_template(x: object) -> object:
            if isinstance(x, inputs):
                example = x.meta["val"] if isinstance(x, torch.fx.Node) else x
                return _Input(example.dtype if isinstance(example, torch.Tensor) else None)
            path = upstream.path_of(x)
            return x if path is None else _Operator(path)

        return cls(pytree.tree_map(to_template, (function, tuple(args), dict(kwargs))), seeded)

    def _results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        rest = iter(tensors)

        def from_template(x: object) -> object:
            if isinstance(x, _Input):
                return next(rest).to(x.dtype, copy=True) if x.dtype else next(rest).item()
            return operator.attrgetter(x.path)(torch.ops) if isinstance(x, _Operator) else x

        function, args, kwargs = pytree.tree_map(from_template, self.template)
        if torch.is_grad_enabled():
            args = _with_grad_flags(function, args)
        if not self.seeded:
            return _as_tensors(function(*args, **kwargs))
        with _DRAWING, torch.random.fork_rng(devices=[]):
            if (state := next(rest)).dtype == torch.uint8:
                torch.default_generator.set_state(state)
            else:
                torch.default_generator.manual_seed(int(state.numpy().view("uint64")[0]))
            return [*_as_tensors(function(*args, **kwargs)), torch.get_rng_state()]

    def run(self, inputs: Sequence[Array]) -> list[np.ndarray]:
        """Return the tensors and numbers among the results."""
        with torch.no_grad():
            return list(map(to_numpy, self._results(list(map(from_numpy, inputs)))))

    def pullback(
        self, differentiable: list[int], given: list[int]
    ) -> Callable[[Sequence[Array]], list[np.ndarray]]:
        """Return a function from the inputs and the cotangents of the results `given` to gradients.

        Those are for the inputs `differentiable`. JAX's gradients are the conjugates of PyTorch's.
        """

        def run(values: Sequence[Array]) -> list[np.ndarray]:
            with torch.inference_mode(False), torch.enable_grad():
                tensors = list(map(from_numpy, values))
                inputs, cotangents = tensors[: -len(given)], tensors[-len(given) :]
                primals = [inputs[i].requires_grad_() for i in differentiable]
                results = self._results(inputs)
                pairs = [(results[i], g.conj()) for i, g in zip(given, cotangents)]
                pairs = [(y, g) for y, g in pairs if y.requires_grad]
                if not pairs:
                    return [to_numpy(torch.zeros_like(x)) for x in primals]
                outputs, weights = zip(*pairs)
                found = torch.autograd.grad(outputs, primals, weights, materialize_grads=True)
            return [to_numpy(g.conj()) for g in found]

        return run


def _with_grad_flags(function: object, args: Sequence[object]) -> list[object]:
    """Set each flag ``compute_x_grad`` whose `x` requires a gradient, unlike during the export.

    The chunked ``linear_cross_entropy`` has such flags, and without them its gradients are zero.
    """
    if (schema := upstream.schema(function)) is None:
        return list(args)
    named = {parameter.name: x for parameter, x in zip(schema.arguments, args)}
    flags = {f"compute_{name}_grad" for name, x in named.items() if getattr(x, "requires_grad", 0)}
    return [name in flags or x for name, x in named.items()]


def _as_tensors(results: object) -> list[torch.Tensor]:
    found = [x for x in pytree.tree_leaves(results) if x is not None]
    return [x if isinstance(x, torch.Tensor) else from_numpy(x) for x in found]
