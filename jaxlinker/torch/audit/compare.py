"""Whether two outcomes of a call differ by more than rounding."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from jaxlinker.torch.audit.eager import EagerRun, Outcome
from jaxlinker.torch.capture.modes import is_differentiable

# Relative tolerances by the size of a float in bytes. They apply to an entry plus a typical one.
_TOLERANCES = {1: 0.3, 2: 4e-3, 4: 1e-4, 8: 1e-9}
_TOLERANCE_ON_GPU = 4e-3  # Products may be in TensorFloat-32.
# A larger error passes within `_MARGIN` times eager's own spread over up to `_TRIES` noisy calls.
_TRIES, _MARGIN = 12, 4
# An entry beyond this may be a mask's fill value, and so does not count as typical.
_MASK_VALUE = 1e8
# So many entries are compared at a time, within the processor's cache.
_CHUNK = 1 << 15
# Makes the call in eager PyTorch.
Eager = Callable[[EagerRun], list[Outcome]]


class Mismatch(NamedTuple):
    """The largest difference beyond the tolerance, and its description."""

    size: float
    text: str


def difference(found: Outcome, drawn: Collection[str], eager: Eager) -> str | None:
    """Say how an outcome differs from ``eager(EagerRun())``, or return None if it does not.

    The values that `drawn` names depend on random draws, so only their types are compared.
    """
    with suppress(Exception):  # Most calls pass without a copy of the weights.
        if _first_difference(found, drawn, eager(EagerRun(borrows=True)), None) is None:
            return None
    return _first_difference(found, drawn, eager(EagerRun()), eager)


def _first_difference(
    found: Outcome, drawn: Collection[str], outcomes: list[Outcome], again: Eager | None
) -> str | None:
    for number, expected in enumerate(outcomes):
        if found.reseeds != expected.reseeds:
            moved = " and ".join({**found.reseeds, **expected.reseeds})
            return f"eager leaves the generator of {moved} in another state"
        if len(found.results) != len(expected.results):
            return f"it gives {len(found.results)} results, and eager {len(expected.results)}"
        wanted = by_label(expected)
        mismatches = _mismatches(by_label(found), wanted, drawn)
        if mismatches and again is None:
            return min(mismatches)
        if mismatches and again and (text := _unexplained(mismatches, wanted, again, number)):
            return f"in a second call, {text}" if number else text
    return None


def by_label(outcome: Outcome) -> dict[str, object]:
    """Return the values of an outcome, by their names in error messages."""
    return {
        **{f"result {i}": x for i, x in enumerate(outcome.results)},
        **{f"argument {i} after the call": x for i, x in outcome.arguments.items()},
        **{f"the new {name!r}": x for name, x in outcome.state.items()},
    }


def _unexplained(
    mismatches: dict[str, Mismatch], expected: Mapping[str, object], eager: Eager, number: int
) -> str | None:
    """Describe a mismatch that neither rounding nor undefined behaviour of eager explains."""
    expected = {label: expected[label] for label in mismatches}
    if unstable := _mismatches(by_label(eager(EagerRun())[number]), expected):
        return f"{min(unstable)} changes from one eager call to the next, and ours would not"
    for seed in range(_TRIES):
        run = EagerRun(seed)
        try:
            noisy = by_label(eager(run)[number])
        except Exception:  # The call is within rounding of one that fails.
            return None
        if run.is_undefined:
            return None
        for label in list(mismatches):
            if _MARGIN * _spread(noisy.get(label), expected[label]) >= mismatches[label].size:
                del mismatches[label]
        if not mismatches:
            return None
    return next(f"{label} {mismatch.text}" for label, mismatch in mismatches.items())


def _mismatches(
    found: Mapping[str, object], expected: Mapping[str, object], drawn: Collection[str] = ()
) -> dict[str, Mismatch]:
    pairs = ((label, found[label], y) for label, y in expected.items() if label in found)
    mismatches = {label: _mismatch(x, y, label in drawn) for label, x, y in pairs}
    return {label: mismatch for label, mismatch in mismatches.items() if mismatch is not None}


def _as_tensor(x: object) -> object:
    kinds = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    return torch.tensor(x, dtype=kinds[type(x)], device="cpu") if type(x) in kinds else x


def _mismatch(found: object, expected: object, is_drawn: bool) -> Mismatch | None:
    is_number = not isinstance(expected, torch.Tensor)
    x, y = _as_tensor(found), _as_tensor(expected)
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        is_plain = any(isinstance(z, torch.Tensor | str | None) for z in (x, y))
        is_same = type(x) is type(y) and (not is_plain or x == y)
        return None if is_same else Mismatch(math.inf, f"is {found!r}, and eager's {expected!r}")
    if x.dtype != y.dtype and not is_number:
        return Mismatch(math.inf, f"has dtype {x.dtype}, and eager's {y.dtype}")
    if is_drawn:  # Even its shape may follow from the draws.
        return None
    if x.shape != y.shape:
        return Mismatch(math.inf, f"has shape {tuple(x.shape)}, and eager's {tuple(y.shape)}")
    on_gpu = not y.is_cpu
    x, y = x.cpu().to(y.dtype), y.cpu()
    if (x.data_ptr(), x.stride()) == (y.data_ptr(), y.stride()) or torch.equal(x, y):
        return None
    allowed = _tolerance(y, is_number, on_gpu) if is_differentiable(y) else None
    worst, at = 0.0, 0
    chunks = zip(x.reshape(-1).split(_CHUNK), y.reshape(-1).split(_CHUNK))
    for number, (ours, theirs) in enumerate(chunks):
        if allowed and ((_widened(ours) - _widened(theirs)).abs() < allowed(theirs)).all():
            continue
        errors = _errors(ours, theirs)
        if allowed:
            errors = errors.where(~(errors < allowed(theirs)), 0)
            if y.itemsize <= 2:  # XLA computes these in float32, and so overflows later.
                errors = errors.where(_widened(theirs).isfinite(), 0)
        if (largest := float(errors.max())) > worst:
            worst, at = largest, number * _CHUNK + int(errors.argmax())
    if not worst:
        return None
    index = tuple(map(int, np.unravel_index(at, y.shape)))
    where = f" at {list(index)}" if index else ""
    return Mismatch(worst, f"is {x[index].item():.7g}{where}, and eager's {y[index].item():.7g}")


def _tolerance(
    y: torch.Tensor, is_number: bool, on_gpu: bool
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function from some entries of `y` to their absolute tolerances."""
    precision = torch.finfo(torch.float32 if is_number else y.dtype)
    tolerance = max(_TOLERANCES[precision.bits // 8], 4 * precision.eps, _TOLERANCE_ON_GPU * on_gpu)
    sizes = _widened(y.reshape(-1)[:: y.numel() // 4096 | 1]).abs()
    sizes = sizes[sizes < _MASK_VALUE]
    floor = tolerance * (float(sizes.mean()) if len(sizes) else 0) + 8 * min(precision.eps, 1e-6)
    return lambda entries: _widened(entries).abs().mul_(tolerance).add_(floor)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _errors(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return the distance of each entry. Between unequal integers it is infinite."""
    if not is_differentiable(y):
        return torch.where(x == y, 0.0, math.inf)
    x, y = _widened(x), _widened(y)
    same = (x == y) | (x.isnan() & y.isnan())
    if y.is_complex():
        same |= ~(x.isfinite() | y.isfinite())
    return (x - y).abs().nan_to_num(math.inf, math.inf).where(~same, 0)


def _spread(noisy: object, expected: object) -> float:
    x, y = _as_tensor(noisy), _as_tensor(expected)
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return 0.0
    if x.shape != y.shape:
        return math.inf
    errors = _errors(x.cpu(), y.cpu())
    if y.is_floating_point():  # Noise in the last digits of a large entry must not excuse others.
        digits = 1e-10 if torch.finfo(y.dtype).bits == 64 else 1e-5
        errors = errors.where(~(errors < digits * _widened(y.cpu()).abs()), 0)
    return float(errors.max()) if y.numel() else 0.0
