"""The compiled forms of a graph's stages, of which a bounded number is kept."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from weakref import WeakValueDictionary

import jax

from jaxlinker.linker import upstream
from jaxlinker.linker.compile.signature import Frozen, Signature
from jaxlinker.linker.compile.stage import CompiledStage, trace_stage
from jaxlinker.linker.pad.stage import StageCall
from jaxlinker.linker.plan.lower import Options
from jaxlinker.linker.plan.program import Program
from jaxlinker.linker.plan.stages import Stage, plan
from jaxlinker.linker.run.history import History
from jaxlinker.linker.run.sizes import Runner, SizeDispatcher
from jaxlinker.linker.trace import observe

CACHED_STAGES = 128


class Variants:
    """Serves all revisions of one program, so that a stage which they share is compiled once.

    A stage is compiled for JAX's default device, so that is part of the keys.
    """

    def __init__(self, options: Options, history: History) -> None:
        self.options, self.history = options, history
        self.runner = lru_cache(CACHED_STAGES)(self._runner)
        self._dispatcher = lru_cache(CACHED_STAGES)(self._new_dispatcher)
        self._stages: WeakValueDictionary[Hashable, Stage] = WeakValueDictionary()
        self._compilations = 0

    def plan(self, program: Program, small: Sequence[bool]) -> list[Stage]:
        """Cut a program into stages. One that an earlier plan had is that very object."""

        def interned(stage: Stage) -> Stage:
            slots = map(tuple, (stage.inputs, stage.outputs, list(stage.needed)))
            return self._stages.setdefault((stage.eager, tuple(stage.steps), *slots), stage)

        return list(map(interned, plan(program, small)))

    def _runner(
        self, stage: Stage, key: Signature, to_numpy: bool, device: Hashable, *keyed: Frozen
    ) -> Runner:
        exact = partial(self._exact, stage, key, to_numpy, keyed)
        if not (self.options.pad and jax.config.jax_enable_x64) or observe.current.get():
            return exact(True)
        call = StageCall(key, dict(zip(stage.keyed, keyed)))
        shared, numbers = call.split()
        return self._dispatcher(stage, to_numpy, device, shared).runner(call, numbers, exact)

    def _new_dispatcher(self, stage: Stage, to_numpy: bool, *_: Hashable) -> SizeDispatcher:
        return SizeDispatcher(stage, self.options.checks, to_numpy, self.history)

    def _exact(
        self, stage: Stage, key: Signature, to_numpy: bool, keyed: Sequence[Frozen], is_new: bool
    ) -> Runner:
        self._compilations += 1
        if self._compilations % (2 * CACHED_STAGES) == 0:  # Shapes come and go.
            upstream.forget_traces()
        trace = partial(trace_stage, stage, keyed, self.options.checks)
        result = CompiledStage(stage, trace, key, to_numpy)
        if (observer := observe.current.get()) is not None:
            observer.compiled(stage, result.compiled)
        elif is_new:
            self.history.note(stage, key, keyed)
        else:
            self.history.count += 1
        return result.run
