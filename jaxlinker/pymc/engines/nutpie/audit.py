"""Auditing nutpie's draws, while it runs and at its end."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow
from pyarrow import RecordBatch

from jaxlinker.errors import AuditError
from jaxlinker.pymc.audit import EARLY_DRAW, Audit
from jaxlinker.pymc.engines import upstream
from jaxlinker.pymc.engines.nutpie.run import Run
from jaxlinker.pymc.graphs import ModelGraph

_FIRST_LOOK_SECONDS = 0.1


@dataclass(frozen=True)
class DrawAudit:
    """Checks the log density of a draw, and with `stored` also its values under `names`."""

    audit: Audit
    stored: ModelGraph | None = None
    names: Sequence[str] = ()

    def check(self, draws: RecordBatch, statistics: RecordBatch, row: int) -> None:
        """Check a row of a chain's two Arrow tables."""

        def read(table: RecordBatch, name: str) -> np.ndarray:
            column = table.slice(row, 1).column(name)
            shape = [int(n) for n in column.field.metadata.get(b"shape", b"").split(b",") if n]
            (cell,) = pyarrow.array(column)
            return np.reshape(cell.values if hasattr(cell, "values") else cell.as_py(), shape)

        draw = {name: read(draws, name) for name in draws.column_names}
        where = f"draw {row} of chain {read(statistics, 'chain')}"
        self.audit.check(float(read(statistics, "logp")), draw, where)
        if self.stored is not None:
            self.audit.check_stored(self.stored, self.names, draw, where)


class AuditedSampler:
    """Stands in for nutpie's running sampler, and looks at its draws while the caller waits."""

    def __init__(self, sampler: Any, audit: DrawAudit) -> None:
        self._sampler, self._audit = sampler, audit
        self._pause: float | None = _FIRST_LOOK_SECONDS  # None once an early draw has passed.

    def __getattr__(self, name: str) -> object:
        return getattr(self._sampler, name)

    def wait(self, timeout: float | None = None) -> None:
        end = time.monotonic() + (np.inf if timeout is None else timeout)
        try:
            while not self._finishes_by(end):
                self._check_early(self._chains())
            chains = self._chains()
            self._check_early(chains)
            first_and_last = [*chains[:1], *chains[1:][-1:]]
            for draws, statistics in first_and_last:
                self._audit.check(draws, statistics, draws.num_rows - 1)
        except AuditError:
            self._sampler.abort()
            raise

    def _finishes_by(self, end: float) -> bool:
        """Return whether the run ends before the next check. Checks copy draws, so waits double."""
        seconds = min(self._pause or np.inf, max(end - time.monotonic(), 0.001))
        try:
            self._sampler.wait(None if seconds == np.inf else seconds)
        except TimeoutError:
            if time.monotonic() >= end:
                raise
            if self._pause is not None:
                self._pause *= 2
            return False
        return True

    def _chains(self) -> list[tuple[RecordBatch, RecordBatch]]:
        trace = self._sampler.inspect()
        tables = zip(*trace.get_arrow_trace()) if trace.is_arrow() else ()
        return [(draws, statistics) for draws, statistics in tables if draws.num_rows]

    def _check_early(self, chains: Sequence[tuple[RecordBatch, RecordBatch]]) -> None:
        for draws, statistics in chains:
            if self._pause is not None and draws.num_rows > EARLY_DRAW:
                with (
                    self._sampler.outside_python()
                    if isinstance(self._sampler, Run)
                    else nullcontext()
                ):
                    self._audit.check(draws, statistics, EARLY_DRAW)
                self._pause = None


def start_sampler(
    original: Callable[..., None],
    background: object,
    compiled: object,
    /,
    *args: object,
    **options: object,
) -> None:
    """Start nutpie's sampler, and show its draws to any audit that the compiled model has."""
    original(background, compiled, *args, **options)
    if isinstance(audit := getattr(compiled, "audit", None), DrawAudit):
        upstream.wrap_sampler(background, lambda sampler: AuditedSampler(sampler, audit))
