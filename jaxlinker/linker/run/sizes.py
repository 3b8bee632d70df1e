"""Choosing between a program for one size and a program for a range of sizes.

Every choice follows from the sequence of calls and never from a clock, so a run can be repeated.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.linker.pad.buckets import SLACK, Bucket, Sizes
from jaxlinker.linker.pad.constraints import Form, Numbers
from jaxlinker.linker.pad.context import Unpaddable
from jaxlinker.linker.pad.stage import Call, PaddedStage, SymbolicStage
from jaxlinker.linker.plan.stages import Stage
from jaxlinker.linker.run.history import History
from jaxlinker.lowering.values import Value

Runner = Callable[[Sequence[Value]], list[Value]]

# The first shapes get exact programs: a data set's batches have two.
EXACT_SHAPES = 2
# A size gets an exact program after this many calls in a row, or once its calls have computed so
# many elements that they took about as long as a compilation. A call itself counts as some. Each
# such program makes the next streak longer, for callers who linger at every size.
STREAK = 200
_COMPILATION, _CALL, _FEWEST_CALLS = 1 << 30, 1 << 15, 16
# After this many sizes, closer bucket repay their compilations.
_MANY_SIZES, _LESSER_SLACK = 256, 1 << 13
_SAMPLES, _TEMPLATES, PROGRAMS = 8, 8, 32
# Symbolic traces are paid for in new sizes, so that a function for which they fail or hold too
# narrowly loses little time to them.
_PRICE, _PRICE_OF_FAILURE, _CREDIT = 16, 64, 128


class Series:
    """The calls of one stage that differ only in their sizes."""

    def __init__(self, stage: Stage, checks: bool, to_numpy: bool, history: History) -> None:
        self.stage, self.checks, self.to_numpy, self.history = stage, checks, to_numpy, history
        self.latest: Lease | None = None
        self.streak_needed = STREAK
        self._samples: list[Numbers] = []
        self._templates: deque[SymbolicStage] = deque(maxlen=_TEMPLATES)
        self._refused: set[Form] = set()
        self._programs: dict[tuple[SymbolicStage, Bucket], PaddedStage] = {}
        self._first: Call | None = None
        self._count, self._credit = 0, _CREDIT
        self._lock = threading.RLock()

    def runner(self, call: Call, numbers: Numbers, exact: Callable[[bool], Runner]) -> Runner:
        """Return what runs a call of new sizes. ``exact(is_new)`` compiles for those alone."""
        with self._lock:
            self._first = self._first or call
            self._count, self._credit = self._count + 1, min(self._credit + 1, _CREDIT)
            samples = self._samples if numbers in self._samples else [*self._samples, numbers]
            # A size that is given as a value is likelier to change again.
            exact_calls = 1 if call.key == self._first.key else EXACT_SHAPES
            runner, refusal = None, None
            try:
                if len(samples) > exact_calls:
                    runner = self._lease(call, numbers, samples[-_SAMPLES:], partial(exact, False))
            except Unpaddable as caught:
                refusal = str(caught)
            runner = runner or exact(True)  # Sizes at which that raises teach nothing.
            self._samples = samples[-_SAMPLES:]
            if refusal is not None:
                self._credit -= _PRICE_OF_FAILURE
                self.history.unpadded = refusal
            return runner

    def _lease(
        self, call: Call, numbers: Numbers, samples: list[Numbers], exact: Callable[[], Runner]
    ) -> Runner | None:
        if (found := self._admitting(numbers)) is None:
            form = Form.of([*(other for other in samples if other != numbers), numbers])
            if self._credit < _PRICE or form in self._refused:
                return None
            with collector_paused():
                example = [numbers[i] for i in form.free]
                self._templates.append(SymbolicStage(self.stage, self.checks, call, form, example))
            self._credit -= _PRICE
            if (found := self._admitting(numbers)) is None:
                return None
        symbolic, sizes = found
        try:
            program, bucket = self._program(call, symbolic, sizes)
        except Unpaddable:
            self._templates.remove(symbolic)
            self._refused.add(symbolic.form)
            raise
        calls = max(_COMPILATION // (symbolic.spec.work(bucket) + _CALL), _FEWEST_CALLS)
        return Lease(self, partial(program.run_fitted, program.fit(sizes)), exact, calls).run

    def _admitting(self, numbers: Numbers) -> tuple[SymbolicStage, Sizes] | None:
        for symbolic in self._templates:
            sizes = symbolic.form.sizes(numbers)
            if sizes is not None and symbolic.spec.admits(sizes):
                return symbolic, sizes
        return None

    def _program(
        self, call: Call, symbolic: SymbolicStage, sizes: Sizes
    ) -> tuple[PaddedStage, Bucket]:
        compiled = [bucket for owner, bucket in self._programs if owner is symbolic]
        slack = SLACK if self._count <= _MANY_SIZES else _LESSER_SLACK
        bucket = symbolic.spec.bucket(sizes, compiled, slack)
        program = self._programs.pop((symbolic, bucket), None)
        if program is None:
            try:
                program = PaddedStage(symbolic, bucket, self.to_numpy)
            except Unpaddable:
                raise
            except Exception as error:  # An exact program may fit the memory, for one.
                raise Unpaddable(f"the padded program fails to compile ({error})") from error
            self.history.note(self.stage, call.key, [*call.keyed.values()], padded=True)
        self._programs[symbolic, bucket] = program
        if len(self._programs) > PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program, bucket


class Lease:
    """Runs one size on a padded program, until it has earned an exact one."""

    def __init__(
        self, series: Series, padded: Runner, exact: Callable[[], Runner], calls: int
    ) -> None:
        self._series, self._run, self._calls_left = series, padded, calls
        self._exact: Callable[[], Runner] | None = exact
        self._streak = 0

    def run(self, values: Sequence[Value]) -> list[Value]:
        if (exact := self._exact) is not None:
            series = self._series
            self._streak = self._streak + 1 if series.latest is self else 1
            series.latest = self
            self._calls_left -= 1
            if self._streak > series.streak_needed or self._calls_left < 0:
                series.streak_needed += STREAK
                self._run, self._exact = exact(), None
        return self._run(values)
