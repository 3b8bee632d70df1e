"""The JAX programs of a file, for the platforms that they can be lowered for, and their checks."""

import builtins
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import jax
from jax.export import DisabledSafetyCheck, Exported
from jax.stages import Wrapped

from jaxlinker.errors import ExportError
from jaxlinker.linker.compile.stage import OutputInfo, Trace
from jaxlinker.linker.export.padded import PaddedForm
from jaxlinker.lowering.checks import FailedCheck, to_words

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

_REFUSALS = (NotImplementedError, ValueError, jax.errors.InconclusiveDimensionOperation)


class Programs:
    """Jitted functions of flat arrays, each with the layouts that it has been traced for.

    `pinned` says that the export calls a LAPACK kernel that JAX does not promise to keep.
    """

    def __init__(self) -> None:
        self._traced: list[tuple[Wrapped, list[jax.ShapeDtypeStruct]]] = []
        self.pinned = False

    def add(self, function: Trace, layouts: list[jax.ShapeDtypeStruct]) -> tuple[int, OutputInfo]:
        """Trace a function of a list of arrays. Return its number, and what its outputs are."""
        infos = []

        @jax.jit
        def linked(*leaves: jax.Array) -> list[jax.Array]:
            results, info = function(leaves)
            infos.append(info)
            # The status becomes two 32-bit words, for callers that have 64 bits off.
            return [*results[:-1], to_words(results[-1])] if info.has_status else results

        linked.trace(*layouts)
        self._traced.append((linked, layouts))
        return len(self._traced) - 1, infos[-1]

    def padded(self, number: int, exact: Exported, pad: bool) -> tuple[dict[str, object], bytes]:
        """Describe the sizes of a program that has some, and return its padded form or nothing."""
        function, layouts = self._traced[number]
        form = PaddedForm(function.trace(*layouts).jaxpr)
        entry: dict[str, object] = {"spec": asdict(form.spec)}
        if not pad:
            return entry | {"unpadded": "the function was exported with pad=False"}, b""
        try:
            return entry, bytes(form.export(exact).serialize())
        except Exception as error:  # The exact program serves every size.
            return entry | {"unpadded": str(error).partition("\n")[0]}, b""

    def export(self, platforms: str | Sequence[str] | None) -> list[jax.export.Exported]:
        """Lower for all of `platforms`, or else for JAX's own and, if possible, CPU and CUDA."""
        if platforms is not None:
            names = list(dict.fromkeys([platforms] if isinstance(platforms, str) else platforms))
            if not names or not set(names) <= set(_PLATFORMS):
                raise ExportError(f"platforms must be some of {_PLATFORMS}, got {platforms!r}")
            return self._lowered(names)
        own = jax.export.default_export_platform()
        for others in (("cpu", "cuda"), ("cpu",)):
            with suppress(ExportError):
                return self._lowered(list(dict.fromkeys([*others, own])))
        return self._lowered([own])

    def _lowered(self, platforms: list[str]) -> list[jax.export.Exported]:
        if platforms == ["cpu"]:
            with suppress(*_REFUSALS):
                return [jax.export.export(f, platforms=platforms)(*xs) for f, xs in self._traced]
            self.pinned = True
        try:
            return [
                jax.export.export(
                    f, platforms=platforms, disabled_checks=_lapack(f, xs) if self.pinned else ()
                )(*xs)
                for f, xs in self._traced
            ]
        except _REFUSALS as error:
            self.pinned = False
            where = " and ".join(platforms)
            raise ExportError(f"JAX cannot store this program for {where}: {error}") from error


def _lapack(function: Wrapped, layouts: list[jax.ShapeDtypeStruct]) -> list[DisabledSafetyCheck]:
    """Return the safety checks of ``jax.export`` that would refuse a function's LAPACK calls."""
    text = function.trace(*layouts).lower(lowering_platforms=("cpu",)).as_text()
    kernels = sorted(set(re.findall(r"custom_call @(lapack_\w+)", text)))
    return list(map(DisabledSafetyCheck.custom_call, kernels))


def stored_checks(info: OutputInfo) -> list[dict[str, object]]:
    return list(map(stored_check, info.table)) if info.has_status else []


def stored_check(check: FailedCheck) -> dict[str, object]:
    """Return a check as JSON. Its error's class becomes the nearest builtin one."""
    sample = check.error(check.message)
    kind = next(c for c in type(sample).__mro__ if getattr(builtins, c.__name__, None) is c)
    text = sample.args[0] if len(sample.args) == 1 else sample
    return {
        "error": kind.__name__,
        "message": str(text) if kind is type(sample) else f"{type(sample).__name__}: {text}",
        "shows_value": check.shows_value,
        "where": check.where,
    }


def loaded_check(entry: dict[str, Any]) -> FailedCheck:
    """Return the check that `stored_check` described."""
    error = getattr(builtins, entry["error"], None)
    if not (isinstance(error, type) and issubclass(error, Exception)):
        raise ExportError(f"a check raises {entry['error']!r}, which is no builtin exception")
    return FailedCheck(error, entry["message"], entry["shows_value"], entry["where"])
