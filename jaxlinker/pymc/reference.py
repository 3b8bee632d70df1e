"""What PyTensor's Python mode gives for a model's graph, and how far its rounding may take that."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
import pytensor
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Variable
from pytensor.link.vm import VMLinker
from pytensor.tensor.linalg import SVD, Eigh

from jaxlinker.linker.compile.process import collector_paused

Point = Mapping[str, np.ndarray]
Data = Mapping[SharedVariable, np.ndarray]
Storage = Mapping[Variable, list[Any]]
# Each disturbed evaluation moves every float by up to `_ULPS` units in its last place. A few such
# evaluations show only the order of magnitude of the rounding, hence the margin.
_DISTURBED = 4
_ULPS = 4
_MARGIN = 64
_logger = logging.getLogger("jaxlinker")


class Estimate(NamedTuple):
    """A value, and for each of its elements the most that rounding may have moved it."""

    value: np.ndarray
    error: np.ndarray | float


class Rounding:
    """A callback of the Python mode, which disturbs each result as other code might round it.

    Comparisons and indices keep the results of the first, undisturbed evaluation, so that no branch
    changes.
    """

    def __init__(self) -> None:
        self.number = 0
        self._generator = np.random.default_rng(0)
        self._decisions: dict[Variable, np.ndarray] | None = None

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self._decisions, self._generator = {}, np.random.default_rng(0)
        try:
            yield
        finally:
            self._decisions, self.number = None, 0

    def __call__(self, node: Apply, storage_map: Storage, **others: object) -> None:
        if self._decisions is None:
            return
        cells = [storage_map[variable] for variable in node.outputs]
        for variable, cell in zip(node.outputs, cells):
            if not isinstance(cell[0], np.ndarray | np.generic):
                continue
            value, is_scalar = np.asarray(cell[0]), isinstance(cell[0], np.generic)
            if value.dtype.kind in "biu":
                value = self._decisions.setdefault(variable, value.copy()).copy()
            elif value.dtype.kind == "f" and self.number:
                value = self._disturbed(value)
            cell[0] = value[()] if is_scalar else value
        if self.number:
            self._change_signs(getattr(node.op, "core_op", node.op), cells)

    def _disturbed(self, value: np.ndarray) -> np.ndarray:
        # Odd evaluations move each element by itself, which shows cancellation. Even ones move all
        # alike, which shows errors that add up in a long sum.
        shift = self._generator.uniform(-_ULPS, _ULPS, value.shape if self.number % 2 else ())
        eps = float(np.finfo(value.dtype).eps)
        moved = value * (1 + shift * eps)
        # No value crosses a small whole number: an exponent stays whole, a probability under one.
        bounded = np.clip(moved, np.floor(value), np.ceil(value))
        return np.where(abs(value) < eps**-0.5, bounded, moved).astype(value.dtype)

    def _change_signs(self, op: object, cells: Sequence[list[np.ndarray]]) -> None:
        """The signs of eigenvectors and singular vectors are left to LAPACK."""
        if isinstance(op, Eigh):
            vectors = cells[1][0]
            vectors *= self._signs(vectors.shape[-1])
        elif isinstance(op, SVD) and op.compute_uv:
            left, values, right = (cell[0] for cell in cells)
            signs = self._signs(rank := values.shape[-1])
            left[..., :rank] *= signs
            right[..., :rank, :] *= signs[:, None]

    def _signs(self, count: int) -> np.ndarray:
        return -np.ones(count) if self.number == 1 else self._generator.choice([-1.0, 1.0], count)


class Reference:
    """`outputs` in terms of a model's value `variables` and of its `data`, none of which draw.

    `checks` names the rewrite that PyMC applies to the checks of parameters.
    """

    def __init__(
        self,
        variables: Sequence[Variable],
        data: Sequence[SharedVariable],
        outputs: Sequence[Variable],
        checks: str,
    ) -> None:
        self._variables, self._data, self._outputs = variables, data, outputs
        self._checks = checks
        self._rounding = Rounding()

    def _compile(self, mode: Callable[[VMLinker], Mode]) -> Callable[..., list[np.ndarray]]:
        linker = VMLinker(use_cloop=False, c_thunks=False, callback=self._rounding)
        data: dict[Variable, Variable] = {v: v.type(v.name) for v in self._data}
        return pytensor.function(
            [*self._variables, *data.values()],
            list(self._outputs),
            mode=mode(linker),
            givens=data,
            on_unused_input="ignore",
        )

    @cached_property
    def _as_written(self) -> Callable[..., list[np.ndarray]]:
        return self._compile(lambda linker: Mode(linker, "None"))

    @cached_property
    def _stabilized(self) -> Callable[..., list[np.ndarray]]:
        """With PyTensor's own rewrites, which keep such forms as ``log(sigmoid(x))`` finite."""
        slow = "fusion", "inplace", "BlasOpt"
        return self._compile(
            lambda linker: Mode(linker, "fast_run").including(self._checks).excluding(*slow)
        )

    def _arguments(self, point: Point, data: Data) -> list[np.ndarray]:
        values = [np.asarray(point[str(v.name)], v.type.dtype) for v in self._variables]
        return [*values, *(data[v] for v in self._data)]

    def evaluate(self, point: Point, data: Data) -> list[np.ndarray]:
        """Return the outputs of the graph as it is written."""
        with _in_python():
            return self._as_written(*self._arguments(point, data))

    def estimates(self, point: Point, data: Data) -> Iterator[list[Estimate] | None]:
        """Yield three estimates of the outputs, each costlier than the last.

        The first has no measure of its error. None stands for one that cannot be made.
        """
        arguments = self._arguments(point, data)
        yield _tried(lambda: [Estimate(np.asarray(y), 0.0) for y in self._as_written(*arguments)])
        yield _tried(lambda: self._with_errors(self._as_written, arguments))
        yield _tried(lambda: self._with_errors(self._stabilized, arguments))

    def _with_errors(
        self, function: Callable[..., list[np.ndarray]], arguments: Sequence[np.ndarray]
    ) -> list[Estimate]:
        with self._rounding.measuring():
            values = [np.array(y) for y in function(*arguments)]
            errors = [np.zeros(y.shape) for y in values]
            for number in range(1, _DISTURBED + 1):
                self._rounding.number = number
                try:
                    others = function(*arguments)
                except Exception:  # Rounding decides whether there is an answer.
                    return [Estimate(y, np.inf) for y in values]
                errors = list(map(np.maximum, errors, map(distance, values, others)))
        return [Estimate(y, _MARGIN * error) for y, error in zip(values, errors)]


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return ``abs(a - b)``, where all that is not finite is one value: a sampler rejects it."""
    finite = np.isfinite(a), np.isfinite(b)
    with np.errstate(all="ignore"):
        return np.where(finite[0] & finite[1], abs(a - b), np.where(np.equal(*finite), 0, np.inf))


def _tried(estimate: Callable[[], list[Estimate]]) -> list[Estimate] | None:
    try:
        with _in_python():
            return estimate()
    except Exception:
        _logger.debug("PyTensor's Python mode has failed", exc_info=True)
        return None


@contextmanager
def _in_python() -> Iterator[None]:
    """Keep inner graphs from being compiled to C, and give 64 bits to Ops that wrap JAX code."""
    with (
        pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"),
        collector_paused(),
        jax.enable_x64(True),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
