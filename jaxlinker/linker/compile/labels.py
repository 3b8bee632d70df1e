"""Labels, by which the disk cache finds the code of a stage that has not been traced.

A front end that stores a graph gives it a label, and vouches for the graph and for our own code.
"""

import pickle
from typing import Any

import jax
import numpy as np

from jaxlinker.linker.cache import folder
from jaxlinker.linker.cache.machine import compiler_facts
from jaxlinker.linker.plan.stages import Stage
from jaxlinker.lowering.registry import is_builtin, jax_funcify


def has_own_lowerings() -> bool:
    """Whether no user has replaced a lowering of ours, by code that no label covers."""
    registry = jax_funcify.registry.items()
    return all(is_builtin(f) for cls, f in registry if cls.__module__.startswith("jaxlinker."))


def label_of(graph: str | None, stage: Stage) -> str | None:
    """Return a digest of all that decides a stage's traces but their arguments, if there is one."""
    if graph is None or folder.directory() is None:
        return None
    steps = [  # Revisions change these.
        (x.reads, x.outputs, sorted(x.static), sorted(x.wanted), x.eager, x.measures, x.may_mask)
        for x in stage.steps
    ]
    return folder.digest_of(
        graph, steps, stage.inputs, stage.outputs, stage.keyed, compiler_facts()
    )


def narrowed(label: str | None, *parts: object) -> str | None:
    """Return the label of one trace, with JAX's settings. Each part's ``repr`` must identify it."""
    if label is None:
        return None
    devices = [(d.id, d.device_kind, d.client.platform_version) for d in jax.devices()]
    return folder.digest_of(
        label, parts, sorted(jax.config.values.items()), devices, np.__version__
    )


def remember(label: str | None, value: object) -> None:
    """Store a value under a label."""
    if label is not None:
        with folder.harmless():
            folder.write(label, "xla", pickle.dumps(value))


def recall(label: str | None) -> Any:
    """Return what was stored under a label, or None."""
    with folder.harmless():
        if label is not None and (data := folder.read(label, "xla")) is not None:
            return pickle.loads(data)
    return None
