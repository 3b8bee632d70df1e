"""A call of PyTorch itself, on NumPy arrays, for what runs through a callback."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from jaxlinker.pickles import Portable
from jaxlinker.torch import upstream
from jaxlinker.torch.run.tensors import from_numpy, to_numpy
from jaxlinker.torch.upstream import pytree

# XLA may run several callbacks at once, and PyTorch has one default generator.
_DRAWING = threading.Lock()


@dataclass(frozen=True)
class _Hole(Portable):
    """Stands for the next input: a tensor of `dtype`, which JAX may have narrowed, or a number."""

    pickled_as = "argument of a call"
    dtype: torch.dtype | None


@dataclass(frozen=True)
class _Operator(Portable):
    """Stands for an operator, which cannot be pickled."""

    pickled_as = "name of an operator"
    path: str


@dataclass(frozen=True, eq=False)
class TorchCall(Portable):
    """A function with its arguments and keywords, which have holes for the inputs.

    If it is `seeded`, one more input is the state of the generator or two words of a seed, and one
    more result is the state afterwards.
    """

    template: Any
    seeded: bool

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any, holes: type, seeded: bool) -> TorchCall:
        """Return a call whose inputs are the arguments of the class `holes`."""

        def portable(x: Any) -> Any:
            if isinstance(x, holes):
                example = x.meta["val"] if isinstance(x, torch.fx.Node) else x
                return _Hole(example.dtype if isinstance(example, torch.Tensor) else None)
            path = upstream.path_of(x)
            return x if path is None else _Operator(path)

        return cls(pytree.tree_map(portable, (function, tuple(args), dict(kwargs))), seeded)

    def _results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        rest = iter(tensors)

        def real(x: Any) -> Any:
            if isinstance(x, _Hole):
                return next(rest).to(x.dtype, copy=True) if x.dtype else next(rest).item()
            return operator.attrgetter(x.path)(torch.ops) if isinstance(x, _Operator) else x

        function, args, kwargs = pytree.tree_map(real, self.template)
        if torch.is_grad_enabled():
            args = _with_gradients_asked_for(function, args)
        if not self.seeded:
            return _as_tensors(function(*args, **kwargs))
        with _DRAWING, torch.random.fork_rng(devices=[]):
            if (state := next(rest)).dtype == torch.uint8:
                torch.default_generator.set_state(state)
            else:
                torch.default_generator.manual_seed(int(state.numpy().view("uint64")[0]))
            return [*_as_tensors(function(*args, **kwargs)), torch.get_rng_state()]

    def run(self, inputs: list[Any]) -> list[np.ndarray]:
        """Return the tensors and numbers among the results."""
        with torch.no_grad():
            return list(map(to_numpy, self._results(list(map(from_numpy, inputs)))))

    def pullback(self, moving: list[int], given: list[int]) -> Callable[[list[Any]], list[Any]]:
        """Return a function from the inputs and the cotangents of the results `given` to autograd's
        gradients of the inputs `moving`. Those of JAX are the conjugates of PyTorch's.
        """

        def run(values: list[Any]) -> list[np.ndarray]:
            with torch.inference_mode(False), torch.enable_grad():
                tensors = list(map(from_numpy, values))
                inputs, cotangents = tensors[: -len(given)], tensors[-len(given) :]
                primals = [inputs[i].requires_grad_() for i in moving]
                results = self._results(inputs)
                pairs = [(results[i], g.conj()) for i, g in zip(given, cotangents)]
                if not (pairs := [(y, g) for y, g in pairs if y.requires_grad]):
                    return [to_numpy(torch.zeros_like(x)) for x in primals]
                outputs, weights = zip(*pairs)
                found = torch.autograd.grad(outputs, primals, weights, materialize_grads=True)
            return [to_numpy(g.conj()) for g in found]

        return run


def _with_gradients_asked_for(function: Any, args: Sequence[Any]) -> list[Any]:
    """Set each flag ``compute_x_grad`` whose `x` requires a gradient now, if not in the export.

    The chunked ``linear_cross_entropy`` has such flags, and without them its gradients are zero.
    """
    if (schema := upstream.schema(function)) is None:
        return list(args)
    named = {parameter.name: x for parameter, x in zip(schema.arguments, args)}
    flags = {f"compute_{name}_grad" for name, x in named.items() if getattr(x, "requires_grad", 0)}
    return [name in flags or x for name, x in named.items()]


def _as_tensors(results: Any) -> list[torch.Tensor]:
    found = [x for x in pytree.tree_leaves(results) if x is not None]
    return [x if isinstance(x, torch.Tensor) else from_numpy(x) for x in found]
