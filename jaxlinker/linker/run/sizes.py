"""Choosing between an exact program, for one size, and a padded one, for a range of sizes.

Every choice follows from the sequence of calls and never from a clock, so a run can be repeated.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.linker.pad.buckets import Bucket, Sizes
from jaxlinker.linker.pad.constraints import Numbers
from jaxlinker.linker.pad.context import Unpaddable
from jaxlinker.linker.pad.history import SizeHistory
from jaxlinker.linker.pad.stage import PaddedStage, StageCall, SymbolicStage
from jaxlinker.linker.pad.varying import VaryingBuckets
from jaxlinker.linker.plan.lower import Chunked, Options, Varying
from jaxlinker.linker.plan.stages import Stage
from jaxlinker.linker.run.history import History
from jaxlinker.lowering.values import Value

Runner = Callable[[Sequence[Value]], list[Value]]

# A padded size gets an exact program after this many calls in a row. Each such program makes the
# next streak longer by as much, for callers who stay a while at every size.
STREAK = 200
# A miss is a call that no symbolic trace holds for. After this many, only the 32nd, the 64th and
# so on get a new trace, so little time is lost if those keep failing or hold for too few sizes.
TRACED_MISSES = 16
MAX_PROGRAMS = 32


class SizeDispatcher:
    """Chooses programs for the calls of one stage that differ only in their sizes."""

    def __init__(
        self, stage: Stage, options: Options, to_numpy: bool, history: History, label: str | None
    ) -> None:
        self._label = label
        self.stage, self.to_numpy, self.history = stage, to_numpy, history
        self.checks = options.checks
        self._chunked = options.pad if isinstance(options.pad, Chunked) else None
        self._varying = options.pad if isinstance(options.pad, Varying) else None
        self._buckets: VaryingBuckets | None = None
        if self._varying is not None:
            self._buckets = VaryingBuckets(len(stage.steps), self._varying.weights)
        # Calls that were never made, in each of which one of the `Varying` sizes differs.
        self._variants: list[Numbers] = []
        self.latest: PaddedRunner | None = None
        self.streak_needed = STREAK if self._chunked is None else math.inf
        self._sizes = SizeHistory[int]()
        self._misses = 0
        # The latest misses, which show which sizes vary together.
        self._examples: deque[Numbers] = deque(maxlen=TRACED_MISSES)
        self._traces: deque[SymbolicStage] = deque(maxlen=TRACED_MISSES)
        self._refused: set[SymbolicStage] = set()
        self._programs: dict[tuple[SymbolicStage, Bucket], PaddedStage] = {}
        self._lock = threading.RLock()

    def runner(self, call: StageCall, numbers: Numbers, exact: Callable[[bool], Runner]) -> Runner:
        """Return the runner for a call of new sizes. ``exact(is_new)`` compiles for those alone."""
        with self._lock:
            self._foresee(numbers)
            self._vary(call, numbers)
            is_miss = numbers not in self._examples and self._trace_for(numbers) is None
            misses = self._misses + is_miss
            padded, refusal = None, None
            if not self._is_exact(numbers):
                try:
                    if is_miss and (misses <= TRACED_MISSES or misses.bit_count() == 1):
                        self._add_trace(call, numbers)
                    padded = self._padded(call, numbers)
                except Unpaddable as error:
                    refusal = str(error)
            runner = PaddedRunner(self, padded, exact).run if padded else exact(True)
            # Only now, so that invalid sizes, for which `exact` raises, change nothing.
            self._sizes.record(dict(enumerate(numbers)))
            self._misses = misses
            if is_miss:
                self._examples.append(numbers)
            self.history.unpadded = refusal or self.history.unpadded
            return runner

    def _foresee(self, numbers: Numbers) -> None:
        """Before the first call, note one in which the length that is to change has done so."""
        length = None if self._chunked is None else self._chunked.changing
        if length in numbers and not self._examples:
            self._examples.append(tuple(n + (n == length) for n in numbers))

    def _vary(self, call: StageCall, numbers: Numbers) -> None:
        """Before the first call, make the variants of it that show which sizes are independent."""
        if self._varying is None or self._examples:
            return
        known = [self._varying.names.get(variable, ()) for variable in self.stage.program.inputs]
        names = call.names([known[slot] if slot < len(known) else () for slot in self.stage.inputs])
        self._variants = [
            tuple(n + (own == name) for n, own in zip(numbers, names, strict=True))
            for name in dict.fromkeys(filter(None, names))
        ]

    def _is_exact(self, numbers: Numbers) -> bool:
        if self._variants:
            return False
        if self._chunked is None:
            return self._sizes.is_exact(dict(enumerate(numbers)))
        return all(seen == numbers for seen in self._examples)

    def _add_trace(self, call: StageCall, numbers: Numbers) -> None:
        seen = [*self._variants, *self._examples, numbers]
        with collector_paused():
            self._traces.append(SymbolicStage(self.stage, self.checks, call, seen, self._label))

    def _trace_for(self, numbers: Numbers) -> tuple[SymbolicStage, Sizes] | None:
        """Return a symbolic trace that holds for a call, and the values of its symbols."""
        for symbolic in self._traces:
            sizes = symbolic.constraints.sizes(numbers)
            if sizes is not None and symbolic.spec.admits(sizes):
                return symbolic, sizes
        return None

    def _padded(self, call: StageCall, numbers: Numbers) -> Runner | None:
        """Return a padded program's runner, unless no trace holds or its program has failed."""
        found = self._trace_for(numbers)
        if found is None or found[0] in self._refused:
            return None
        symbolic, sizes = found
        compiled = [bucket for owner, bucket in self._programs if owner is symbolic]
        if self._buckets is None:
            bucket = due = symbolic.spec.bucket(sizes, compiled)
        else:
            bucket, due = self._buckets.choose(symbolic.spec, sizes, compiled)
        program = self._programs.pop((symbolic, bucket), None)
        if program is None:
            try:
                program = PaddedStage(symbolic, bucket, self.to_numpy)
            except Exception as error:  # An exact program may still work, as in less memory.
                self._refused.add(symbolic)
                if isinstance(error, Unpaddable):
                    raise
                raise Unpaddable(f"the padded program fails to compile ({error})") from error
            self.history.note(self.stage, call.key, [*call.keyed.values()], padded=True)
        self._programs[symbolic, bucket] = program  # The most recently used comes last.
        if len(self._programs) > MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        run = partial(program.run_padded, program.regions(sizes))
        if self._buckets is None or bucket == due:
            return run
        charge = partial(self._buckets.charge, symbolic.spec, bucket, due)
        return _StandIn(run, charge, partial(self._padded_again, call, numbers)).run

    def _padded_again(self, call: StageCall, numbers: Numbers) -> Runner | None:
        with self._lock, suppress(Unpaddable):
            return self._padded(call, numbers)
        return None


class _StandIn:
    """Runs one size on a program that is too wide, until `charge` says to ask `again`."""

    def __init__(
        self, run: Runner, charge: Callable[[], bool], again: Callable[[], Runner | None]
    ) -> None:
        self._run, self._again = run, again
        self._charge: Callable[[], bool] = charge

    def run(self, values: Sequence[Value]) -> list[Value]:
        if self._charge():
            self._run, self._charge = self._again() or self._run, bool
        return self._run(values)


class PaddedRunner:
    """Runs one size on a padded program, and on an exact one after a streak of calls."""

    def __init__(self, owner: SizeDispatcher, run: Runner, exact: Callable[[bool], Runner]) -> None:
        self._owner, self._run = owner, run
        self._exact: Callable[[bool], Runner] | None = exact
        self._streak = 0

    def run(self, values: Sequence[Value]) -> list[Value]:
        if (exact := self._exact) is not None:
            owner = self._owner
            self._streak = self._streak + 1 if owner.latest is self else 1
            owner.latest = self
            if self._streak > owner.streak_needed:
                owner.streak_needed += STREAK
                self._run = exact(False)
                self._exact = None
        return self._run(values)
