"""Saying where in a graph something went wrong."""

import linecache
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np

from jaxlinker.errors import with_context
from jaxlinker.graph import Node
from jaxlinker.linker.plan.dialect import Dialect
from jaxlinker.lowering.masked import Masked
from jaxlinker.lowering.scope import Signal
from jaxlinker.numerics.sparse import SparseMatrix


def layout(value: object) -> str:
    """Return a value's dtype and shape in short, as in ``float32[2, 3]``."""
    if isinstance(value, Masked):
        return f"masked {layout(value.data)}"
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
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
