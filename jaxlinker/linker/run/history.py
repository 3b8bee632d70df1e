"""Why a function was compiled again."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxlinker.errors import RecompileWarning, warn
from jaxlinker.linker.compile.signature import Frozen, Signature, abstract
from jaxlinker.linker.plan.describe import layout
from jaxlinker.linker.plan.stages import Stage
from jaxlinker.pickles import Portable

WARN_AFTER = 20
_REMEMBERED = 5


def origin(stage: Stage, slot: int) -> str:
    """Return what a user would call the value in a slot that a stage reads."""
    program = stage.program
    if slot < len(program.inputs):
        name = program.dialect.label(program.inputs[slot])
        return f"argument {name!r}" if name else f"argument {slot}"
    step = next(step for step in program.steps if slot in step.outputs)
    return f"the {'size' if step.measures else 'result'} of node {program.dialect.name(step.node)}"


def shown(value: object) -> str:
    """Return a compile-time value in one short line."""
    texts = [np.array2string(x, threshold=8, separator=", ") for x in jax.tree.leaves(value)]
    return " ".join(" ".join(texts).split())


def describe_entry(entry: Any) -> str:
    """Return what one entry of a signature holds, with its placement."""
    if not isinstance(entry[0], tuple):
        return layout(abstract(entry))
    x = abstract(entry)
    text = f"weak {layout(x)}" if x.weak_type else layout(x)
    if x.sharding is None:
        return text
    return f"{text} on {getattr(x.sharding, 'spec', min(map(str, x.sharding.device_set)))}"


class History(Portable):
    """Counts the compilations of one function. `reasons` explains the latest recompilations.

    `padded` counts the padded programs, and `unpadded` says why padding has failed, if it has.
    """

    def __init__(self, count: int = 0) -> None:
        self.count = count
        self.padded = 0
        self.unpadded: str | None = None
        self.reasons: deque[str] = deque(maxlen=_REMEMBERED)
        self._culprits: Counter[str] = Counter()
        self._previous: dict[tuple[int, ...], list[tuple[object, Frozen | None]]] = {}
        self._repeats: Counter[tuple[int, ...]] = Counter()
        self._warned = False

    def note(
        self, stage: Stage, signature: Signature, keyed: Sequence[Frozen], padded: bool = False
    ) -> None:
        """Record a compilation, and warn once if there have been many for single sizes."""
        self.count += 1
        self.padded += padded
        values = dict(zip(stage.keyed, keyed))
        name = id(stage.program.inputs), *stage.inputs  # The same in every revision.
        now = [(entry, values.get(i)) for i, entry in enumerate(signature)]
        before = self._previous.get(name, now)
        self._previous[name] = now
        changes = {}
        for slot, (old_entry, old), (entry, new) in zip(stage.inputs, before, now):
            if old_entry != entry:
                first, second = describe_entry(old_entry), describe_entry(entry)
                changes[origin(stage, slot)] = f"went from {first} to {second}"
            elif old is not None and new is not None and old != new:
                user = stage.program.dialect.name(stage.needed[slot].node)
                changes[origin(stage, slot)] = (
                    f"went from {shown(old.value)} to {shown(new.value)}, "
                    f"and node {user} needs it at compile time"
                )
        if not changes:
            return
        self.reasons.append("; ".join(f"{what} {how}" for what, how in changes.items()))
        self._culprits.update(changes.keys())
        self._repeats[name] += not padded
        if self._repeats[name] >= WARN_AFTER and not self._warned:
            self._warned = True
            culprit = self._culprits.most_common(1)[0][0]
            cause = f"No program can serve a range of sizes: {self.unpadded}. "
            warn(
                f"A function has been compiled {self.count} times, mostly because {culprit} keeps "
                f"changing (last: {self.reasons[-1]}). {cause if self.unpadded else ''}"
                "Pad it to a few fixed sizes if you can; explain() tells more.",
                RecompileWarning,
            )
