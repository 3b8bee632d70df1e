"""Saying where in a graph something went wrong."""

import linecache
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np

from jaxlinker.errors import with_context
from jaxlinker.graph import Node
from jaxlinker.linker.plan.dialect import Dialect
from jaxlinker.linker.plan.stages import Stage
from jaxlinker.lowering.masked import Masked
from jaxlinker.lowering.scope import Signal
from jaxlinker.numerics.sparse import SparseMatrix
from jaxlinker.ops.inferred import Inferred

_NAMES_SHOWN = 6


def layout(value: object) -> str:
    """Return a value's dtype and shape in short, as in ``float32[2, 3]``."""
    if isinstance(value, Masked):
        return f"masked {layout(value.data)}"
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, Inferred):
        return str(value)
    if isinstance(value, SparseMatrix):
        return f"{value.format} {value.dtype}{list(value.shape)} of {value.data.size}"
    if isinstance(value, list):
        return f"list of {len(value)}"
    return type(value).__name__


def size_in_bytes(count: float) -> str:
    """Return a number of bytes in a handy unit."""
    units = ["bytes", "kB", "MB", "GB", "TB", "PB", "EB"]
    while count >= 1000 and len(units) > 1:
        count, units = count / 1000, units[1:]
    return f"{count:.3g} {units[0]}"


def title(dialect: Dialect, node: Node, op: str) -> str:
    """Return ``a, b = op`` if the user has named a node's outputs, and else `op`."""
    made = ", ".join(name for name in map(dialect.label, node.outputs) if name)
    return f"{made} = {op}" if made else op


def describe(dialect: Dialect, node: Node, values: Sequence[object] = ()) -> str:
    """Return lines that name a node, its inputs and the user's line that built it."""
    made = [name for name in map(dialect.label, node.outputs) if name]
    lines = [f"  in node {dialect.name(node)}" + (f" (for {', '.join(made)})" if made else "")]
    if values:
        shown = [
            f"{name}: {layout(value)}" if (name := dialect.label(variable)) else layout(value)
            for variable, value in zip(node.inputs, values)
        ]
        lines.append(f"  with inputs {', '.join(shown)}")
    if source := dialect.source(node):
        lines.append(f"  built at {source}")
        path, _, number = source.partition("\n")[0].rpartition(":")
        if number.isdigit() and (text := linecache.getline(path, int(number)).strip()):
            lines.append(f"    {text}")
    return "\n".join(lines)


def listed(names: Sequence[str]) -> str:
    """Join the first few of some names, and count the others."""
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def summary(stage: Stage, layouts: Sequence[object]) -> str:
    """Return lines that name a stage's results, its inputs and its loops and other inner graphs."""
    program, dialect = stage.program, stage.program.dialect
    names = {slot: dialect.label(variable) for slot, variable in enumerate(program.inputs)}
    given = [
        f"{name}: {layout(x)}" if (name := names.get(slot)) else layout(x)
        for slot, x in zip(stage.inputs, layouts)
    ]
    last = [step for step in stage.steps if set(step.outputs).intersection(stage.outputs)]
    made = [title(dialect, step.node, dialect.name(step.node)) for step in last]
    inner = [dialect.name(s.node) for s in stage.steps if s.has_inner_graph and s not in last]
    parts = {"for": made, "with inputs": given, "through": [*dict.fromkeys(inner)]}
    lines = [f"  {label} {listed(part)}" for label, part in parts.items() if part]
    return "\n".join(["a function", *lines])


@contextmanager
def located(dialect: Dialect, node: Node) -> Iterator[None]:
    """Add the description of `node` to any error raised inside."""
    try:
        yield
    except Signal:
        raise
    except Exception as error:
        with_context(error, describe(dialect, node))
        raise
