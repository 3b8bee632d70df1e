"""Whether two outcomes of a call differ by more than rounding."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxlinker.torch.audit.eager import EagerRun, Outcome
from jaxlinker.torch.capture.modes import can_move

# What passes at once, relative to an entry and its typical neighbour, by the bytes of a float.
_TOLERANCES = {1: 0.3, 2: 4e-3, 4: 1e-4, 8: 1e-9}
_TOLERANCE_ON_GPU = 4e-3  # Products may be in TensorFloat-32.
# What does not pass at once is set against eager's own spread, in up to this many noisy calls.
_TRIES, _MARGIN = 12, 4
# An entry beyond this may stand for a mask, and says nothing of the size of the others.
_FILLER = 1e8
# So many entries are compared at a time, within the processor's cache.
_PIECE = 1 << 15


class Gap(NamedTuple):
    """The largest difference beyond the tolerance, and the words for it."""

    size: float
    text: str


def difference(
    found: Outcome, drawn: Collection[str], eager: Callable[[EagerRun], list[Outcome]]
) -> str | None:
    """Say how an outcome differs from ``eager(EagerRun())``, or return None if it does not.

    The values that `drawn` names depend on random draws, so only their types are compared.
    """
    with suppress(Exception):  # Most calls pass without a copy of the weights.
        if _first_difference(found, drawn, eager(EagerRun(borrows=True)), None) is None:
            return None
    return _first_difference(found, drawn, eager(EagerRun()), eager)


def _first_difference(
    found: Outcome,
    drawn: Collection[str],
    outcomes: list[Outcome],
    again: Callable[[EagerRun], list[Outcome]] | None,
) -> str | None:
    for number, expected in enumerate(outcomes):
        if found.reseeds != expected.reseeds:
            moved = " and ".join({**found.reseeds, **expected.reseeds})
            return f"eager leaves the generator of {moved} in another state"
        if len(found.results) != len(expected.results):
            return f"it gives {len(found.results)} results, and eager {len(expected.results)}"
        wanted = labelled(expected)
        gaps = _gaps(labelled(found), wanted, drawn)
        if gaps and again is None:
            return min(gaps)
        if gaps and again and (text := _unexplained(gaps, wanted, again, number)):
            return f"in a second call, {text}" if number else text
    return None


def labelled(outcome: Outcome) -> dict[str, Any]:
    """Return the values of an outcome, by the words that an error has for them."""
    return {
        **{f"result {i}": x for i, x in enumerate(outcome.results)},
        **{f"argument {i} after the call": x for i, x in outcome.arguments.items()},
        **{f"the new {name!r}": x for name, x in outcome.state.items()},
    }


def _unexplained(
    gaps: dict[str, Gap],
    expected: Mapping[str, Any],
    eager: Callable[[EagerRun], list[Outcome]],
    number: int,
) -> str | None:
    """Describe a gap that neither rounding nor something that eager leaves undefined explains."""
    expected = {label: expected[label] for label in gaps}
    if unsteady := _gaps(labelled(eager(EagerRun())[number]), expected):
        return f"{min(unsteady)} changes from one eager call to the next, and ours would not"
    for seed in range(_TRIES):
        run = EagerRun(seed)
        try:
            noisy = labelled(eager(run)[number])
        except Exception:  # The call is within rounding of one that fails.
            return None
        if run.is_undefined:
            return None
        for label in list(gaps):
            if _MARGIN * _spread(noisy.get(label), expected[label]) >= gaps[label].size:
                del gaps[label]
        if not gaps:
            return None
    return next(f"{label} {gap.text}" for label, gap in gaps.items())


def _gaps(
    found: Mapping[str, Any], expected: Mapping[str, Any], drawn: Collection[str] = ()
) -> dict[str, Gap]:
    pairs = ((label, found[label], y) for label, y in expected.items() if label in found)
    gaps = {label: _gap(x, y, label in drawn) for label, x, y in pairs}
    return {label: gap for label, gap in gaps.items() if gap is not None}


def _as_tensor(x: Any) -> Any:
    kinds = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    return torch.tensor(x, dtype=kinds[type(x)], device="cpu") if type(x) in kinds else x


def _gap(found: Any, expected: Any, is_drawn: bool) -> Gap | None:
    is_number = not isinstance(expected, torch.Tensor)
    x, y = _as_tensor(found), _as_tensor(expected)
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        is_plain = any(isinstance(z, torch.Tensor | str | None) for z in (x, y))
        is_same = type(x) is type(y) and (not is_plain or x == y)
        return None if is_same else Gap(math.inf, f"is {found!r}, and eager's {expected!r}")
    if x.dtype != y.dtype and not is_number:
        return Gap(math.inf, f"has dtype {x.dtype}, and eager's {y.dtype}")
    if is_drawn:  # Even its shape may follow from the draws.
        return None
    if x.shape != y.shape:
        return Gap(math.inf, f"has shape {tuple(x.shape)}, and eager's {tuple(y.shape)}")
    on_gpu, x, y = not y.is_cpu, x.cpu().to(y.dtype), y.cpu()
    if (x.data_ptr(), x.stride()) == (y.data_ptr(), y.stride()) or torch.equal(x, y):
        return None
    rounding = _rounding(y, is_number, on_gpu) if can_move(y) else None
    worst, at = 0.0, 0
    pieces = zip(x.reshape(-1).split(_PIECE), y.reshape(-1).split(_PIECE))
    for number, (ours, theirs) in enumerate(pieces):
        if rounding and ((_wide(ours) - _wide(theirs)).abs() < rounding(theirs)).all():
            continue
        errors = _errors(ours, theirs)
        if rounding:
            errors = errors.where(~(errors < rounding(theirs)), 0)
            if y.itemsize <= 2:  # We compute in more bits, and overflow later.
                errors = errors.where(_wide(theirs).isfinite(), 0)
        if (largest := float(errors.max())) > worst:
            worst, at = largest, number * _PIECE + int(errors.argmax())
    if not worst:
        return None
    index = tuple(map(int, np.unravel_index(at, y.shape)))
    where = f" at {list(index)}" if index else ""
    return Gap(worst, f"is {x[index].item():.7g}{where}, and eager's {y[index].item():.7g}")


def _rounding(
    y: torch.Tensor, is_number: bool, on_gpu: bool
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return what gives the errors that pass at once, for some entries of `y`."""
    precision = torch.finfo(torch.float32 if is_number else y.dtype)
    tolerance = max(_TOLERANCES[precision.bits // 8], 4 * precision.eps, _TOLERANCE_ON_GPU * on_gpu)
    sizes = _wide(y.reshape(-1)[:: y.numel() // 4096 | 1]).abs()
    sizes = sizes[sizes < _FILLER]
    floor = tolerance * (float(sizes.mean()) if len(sizes) else 0) + 8 * min(precision.eps, 1e-6)
    return lambda entries: _wide(entries).abs().mul_(tolerance).add_(floor)


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _errors(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return the distance of each entry. Between unequal whole numbers it is infinite."""
    if not can_move(y):
        return torch.where(x == y, 0.0, math.inf)
    x, y = _wide(x), _wide(y)
    same = (x == y) | (x.isnan() & y.isnan())
    if y.is_complex():
        same |= ~(x.isfinite() | y.isfinite())
    return (x - y).abs().nan_to_num(math.inf, math.inf).where(~same, 0)


def _spread(noisy: Any, expected: Any) -> float:
    x, y = _as_tensor(noisy), _as_tensor(expected)
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return 0.0
    if x.shape != y.shape:
        return math.inf
    errors = _errors(x.cpu(), y.cpu())
    if y.is_floating_point():  # The last digits of a large entry say nothing of the others.
        digits = 1e-10 if torch.finfo(y.dtype).bits == 64 else 1e-5
        errors = errors.where(~(errors < digits * _wide(y.cpu()).abs()), 0)
    return float(errors.max()) if y.numel() else 0.0
