"""The audit: comparing one call of a program with the same call in eager PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import torch

from jaxlinker.graph.order import toposort
from jaxlinker.linker.trace.settings import lenient
from jaxlinker.lowering.values import is_traced
from jaxlinker.pickles import Portable
from jaxlinker.torch.audit.compare import by_label, difference
from jaxlinker.torch.audit.eager import EagerRun, Outcome, Reference, forked_rng
from jaxlinker.torch.capture import caches
from jaxlinker.torch.run.arguments import FlatCall
from jaxlinker.torch.run.program import Translated
from jaxlinker.torch.run.state import State
from jaxlinker.torch.run.tensors import on_host, to_numpy

_IN_EAGER = (
    "Eager PyTorch raised this in the audit of a compiled call, which audit=False turns off."
)
# How many entries of each example are kept, to stand in for traced arguments.
_SAMPLE = 4096


class Inconclusive(Exception):
    """This call cannot tell whether the program is right."""


class _EagerFailed(Exception):
    """Its cause is the error that the eager call raised."""


def compare(
    translated: Translated, reference: Reference, state: State, call: FlatCall
) -> str | None:
    """Say how a program's call differs from eager's, or return None. The state stays as it is.

    If only eager fails, raise its error. The caller holds the lock of the state.
    """

    def eager(run: EagerRun) -> list[Outcome]:
        try:
            return reference.outcomes(call, run)
        except Exception as error:
            raise _EagerFailed from error

    try:
        found = _run_compiled(translated, state, call)
    except Exception as error:
        if not translated.is_open or translated.lengths:
            raise Inconclusive from error
        try:
            eager(EagerRun())
        except _EagerFailed:
            raise Inconclusive from error
        return f"it raises {error!r}, and eager does not"
    try:
        return difference(found, _drawn(translated, state), eager)
    except _EagerFailed as failed:
        cause = failed.__cause__ or failed
    if isinstance(cause, NotImplementedError):  # An operator has no kernel: there is no answer.
        return None
    if not translated.stateful.options.checks:
        raise Inconclusive from cause
    cause.add_note(_IN_EAGER)
    raise cause


def _run_compiled(translated: Translated, state: State, call: FlatCall) -> Outcome:
    stateful = translated.stateful
    before = {name: state.slots[name].stored.value for name in stateful.writes}
    arguments = translated.arguments(call)

    def run() -> list[torch.Tensor]:
        with jax.enable_x64(True), lenient(search=False):
            return list(map(on_host, stateful.call(arguments)))

    try:
        with forked_rng():  # An operator that runs in PyTorch may draw there.
            outputs = _outside_of_traces(run)
            new = {name: slot.view() for name, slot in state.slots.items()}
    finally:
        for name, value in before.items():
            state.slots[name].stored.value = value
    found = _outcome(translated, outputs, new)
    changed = {id(call.leaves[i]) for i in (*found.arguments, *caches.positions_inside(call.spec))}
    tensors = ((i, x) for i, x in enumerate(call.leaves) if isinstance(x, torch.Tensor))
    others = {i: x.detach() for i, x in tensors if id(x) not in changed}
    return found._replace(arguments={**others, **found.arguments})


def _outside_of_traces(run: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
    """Return ``run()``. Only another thread gets out of a ``shard_map`` or a named ``vmap``."""
    with jax.core.eval_context():
        try:
            jax.sharding.get_mesh()  # A direct call asks this, which JAX refuses in those.
        except ValueError:
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(jax.default_device(jax.default_device.value)(run)).result()
        return run()


def _outcome(
    translated: Translated, outputs: Sequence[object], state: Mapping[str, object]
) -> Outcome:
    rest = iter(outputs)
    results = translated.results(rest)
    return Outcome(results, dict(zip(translated.written, rest)), state, translated.notes.reseeds)


def _drawn(translated: Translated, state: State) -> set[str]:
    """Return the labels of the values that depend on the random key."""
    stateful = translated.stateful
    if state.key_name not in stateful.cells:
        return set()
    graph = stateful.graph
    key = graph.inputs[len(translated.passed) + list(stateful.cells).index(state.key_name)]
    reached = {key}
    for node in toposort(graph.outputs, graph.inputs):
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    flags = [key if y in reached else None for y in graph.outputs]
    count = stateful.n_outputs
    outcome = _outcome(translated, flags[:count], dict(zip(stateful.writes, flags[count:])))
    return {label for label, flag in by_label(outcome).items() if flag is key}


class Examples(Portable):
    """Some values of each example array, with which a call on tracers is audited."""

    pickled_as = "examples for an audit"

    def __init__(self, call: FlatCall) -> None:
        self._samples = {
            call.label(position): _head(x)
            for position, x in enumerate(call.leaves)
            if call.dtypes[position] is not None and not is_traced(x)
            if not (isinstance(x, torch.Tensor) and x.is_meta)
        }

    def __getstate__(self) -> dict[str, object]:
        return {"_samples": {}}  # A pickle holds none of the user's data.

    def replace_tracers(self, call: FlatCall) -> FlatCall:
        """Return a call with arrays in the place of its tracers."""
        leaves, noise = list(call.leaves), np.random.default_rng(0)
        for position, (x, name) in enumerate(zip(call.leaves, call.dtypes)):
            if is_traced(x):
                sample, dtype = self._samples.get(call.label(position)), jax.numpy.dtype(name)
                if sample is None or not sample.size:
                    sample = noise.random(_SAMPLE) if dtype.kind not in "biu" else np.ones(1)
                leaves[position] = np.resize(sample, x.shape).astype(dtype)
        for position, first in call.repeats():
            leaves[position] = leaves[first]
        return call._replace(leaves=leaves)


def _head(x: object) -> np.ndarray:
    if isinstance(x, torch.Tensor):
        return to_numpy(x.detach().reshape(-1)[:_SAMPLE].clone())
    return np.asarray(x).flat[:_SAMPLE]
