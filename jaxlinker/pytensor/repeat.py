"""Many calls of a PyTensor function that has only state, as one loop inside XLA."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.compile.executor import Function

from jaxlinker.errors import TracedValueError
from jaxlinker.linker.compile.signature import Frozen, signature
from jaxlinker.linker.compile.stage import CompiledStage, OutputInfo, with_status
from jaxlinker.linker.plan.stages import uncut
from jaxlinker.linker.run.shortcut import read_all
from jaxlinker.linker.trace import nans, observe
from jaxlinker.linker.trace.settings import are_strict
from jaxlinker.lowering.checks import PASSED, FailedCheck, failure_of
from jaxlinker.lowering.scope import Scope
from jaxlinker.lowering.values import Value
from jaxlinker.pytensor import generators
from jaxlinker.pytensor.inplace import updated_inputs
from jaxlinker.pytensor.linker import VM
from jaxlinker.pytensor.values import from_update

MOST_CALLS = 512
# The number of calls made, the state after them, their results, and the status of the last try.
_Carry = tuple[jax.Array, list[Value], jax.Array, jax.Array]


class Repeater:
    """Repeats a function of no arguments, which returns one float and updates shared variables.

    A generator's key passes from call to call as it is. So the draws are the same however the
    calls are grouped, but they are not those of the function itself. It does not keep that alive.
    """

    def __init__(self, function: Function) -> None:
        fgraph = function.maker.fgraph
        self._vm = cast(VM, weakref.proxy(function.vm))
        self._updates = updated_inputs(fgraph)
        self._types = [variable.type for variable in fgraph.inputs]
        self._dtype = fgraph.outputs[0].type.dtype
        self.compilations = 0
        self._known: list[int] = []  # The inputs whose values are compiled in.
        self._compiled: tuple[Hashable, CompiledStage, list[FailedCheck]] | None = None
        # For each generator that was stored: what it hashes to, and the key that it stands for.
        self._keys: dict[int, tuple[bytes, Value]] = {}

    @staticmethod
    def suits(function: object) -> bool:
        """Whether a loop would do all that calls of this function do now."""
        if not isinstance(function, Function) or not isinstance(vm := function.vm, VM):
            return False
        is_watched = function.profile or are_strict() or nans.wanted.get() or observe.current.get()
        return not (is_watched or vm.in_place.needed or vm.stateful.findings.fallbacks)

    def read(self) -> list[Value]:
        """Return the values of the function's shared variables."""
        values = read_all(self._vm.readers)
        for i, (digest, key) in self._keys.items():
            if values[i].tobytes() == digest:  # No one else has used or replaced the generator.
                values[i] = key
        return values

    def compile(self, values: Sequence[Value]) -> tuple[CompiledStage, list[FailedCheck]]:
        """Return the loop for such values, and its checks. Raise if the graph can have none."""
        with jax.enable_x64(True):
            layouts = signature([*values, np.zeros((), "int64")])
            key = layouts, jax.default_device.value, *(Frozen(values[i]) for i in self._known)
            if self._compiled is None or self._compiled[0] != key:
                table: list[FailedCheck] = []
                trace = partial(self._trace, {i: np.array(values[i]) for i in self._known}, table)
                stage = uncut(self._vm.stateful.linked.traced_program)
                try:
                    self._compiled = key, CompiledStage(stage, trace, layouts, True), table
                except TracedValueError:
                    if self._known or not (known := self._masks_and_sizes(values)):
                        raise
                    self._known = known
                    return self.compile(values)
                self.compilations += 1
        return self._compiled[1:]

    def _masks_and_sizes(self, values: Sequence[Value]) -> list[int]:
        fixed = (i for i in range(len(values)) if i not in self._updates.values())
        return [i for i in fixed if np.dtype(getattr(values[i], "dtype", float)).kind in "biu"]

    def _trace(
        self, known: dict[int, Value], table: list[FailedCheck], inputs: Sequence[Value]
    ) -> tuple[list[jax.Array], OutputInfo]:
        *values, count = inputs

        def goes_on(carry: _Carry) -> jax.Array:
            made, _, results, status = carry
            return (made < count) & (status == PASSED) & ~jnp.isnan(results[made - 1])

        def call(carry: _Carry) -> _Carry:
            made, state, results, _ = carry
            given = dict(enumerate(values)) | known | dict(zip(self._updates.values(), state))
            scope = Scope([], checking=True)
            outputs = self._vm.stateful.trace([*given.values()], scope)
            table[:] = scope.table or ()
            state = [outputs[i] for i in self._updates]
            return made + 1, state, results.at[made].set(outputs[0]), jnp.int64(scope.status())

        state = [values[i] for i in self._updates.values()]
        start = jnp.int64(0), state, jnp.zeros(MOST_CALLS, self._dtype), jnp.int64(PASSED)
        return with_status([*jax.lax.while_loop(goes_on, call, start)], Scope())

    def run(self, values: Sequence[Value], count: int) -> np.ndarray:
        """Make some of `count` calls from these values, store the state, and return the results.

        The last call is one that returns NaN, or comes before one that fails. If the first fails,
        its error is raised.
        """
        stage, table = self.compile(values)
        with jax.enable_x64(True):
            made, state, results, status = stage.run([*values, np.array(count, "int64")])
        if status != PASSED:
            if made == 1:
                raise failure_of(int(status), table)
            return self.run(values, int(made) - 1)
        cells, positions = self._vm.cells, self._updates.values()
        new = [from_update(self._types[i], x, cells[i][0]) for i, x in zip(positions, state)]
        for i, value, stored in zip(positions, state, new):
            cells[i][0] = stored
            if isinstance(stored, np.random.Generator):
                self._keys[i] = generators.to_key(stored).tobytes(), value
        return results[:made]
