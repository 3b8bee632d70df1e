"""The axes that have symbolic lengths in a file: choosing them, and checking a call's lengths."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxlinker.errors import ExportError
from jaxlinker.linker.export.trees import Leaf, numbered
from jaxlinker.linker.plan.describe import layout
from jaxlinker.linker.plan.stages import is_small
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.lowering.values import Value

# The name of each open length, by argument and axis.
Axes = dict[tuple[int, int], str]
# A call's positional and keyword arguments with a `Leaf` for each array, and the positions' names.
GivenArguments = tuple[tuple[object, ...], dict[str, object], Sequence[str | None]]
# The least and the greatest length of each name.
Limits = dict[str, tuple[int, int | None]]

_BATCH = "batch"
# The excluded names are those of JAX's functions of sizes, and of the sizes that stages compute.
_NAME = re.compile(r"(?!(min|max|mod|floordiv|n\d+_\d+)$)[A-Za-z]\w*", re.ASCII)


def called(names: Sequence[str]) -> str:
    return " and ".join("the batch size" if n == _BATCH else f"the length {n!r}" for n in names)


def refusal(names: Sequence[str], reason: str) -> ExportError:
    return ExportError(f"{called(names)} cannot be symbolic: {reason}")


def open_axes(
    stateful: StatefulGraph,
    arguments: list[Value],
    call: GivenArguments,
    batch: bool | Sequence[int | str],
    named: Mapping[int | str, Mapping[int, str]],
) -> Axes:
    """Return what the keywords of `export` ask for, by position among the graph's arguments."""
    args, kwargs, names = call
    given = dict[object, object]([*enumerate(args), *zip(names, args), *kwargs.items()])
    slots = {x.position: i for i, x in enumerate(numbered(arguments)) if isinstance(x, Leaf)}

    def arrays_of(keys: Sequence[int | str], keyword: str) -> list[int]:
        if unknown := [key for key in keys if key not in given]:
            raise ExportError(f"{keyword} names {unknown}, but the call has {list(given)}")
        leaves = jax.tree.leaves([given[key] for key in keys])
        return [slots[x.position] for x in leaves if isinstance(x, Leaf) and x.position in slots]

    found: list[int] = []
    if batch is True:
        static = stateful.linked.wanted
        found = [i for i in slots.values() if not (i in static and is_small(arguments[i]))]
    elif batch:
        found = arrays_of([batch] if isinstance(batch, int | str) else batch, "symbolic_batch")
    axes = {(i, 0): _BATCH for i in sorted(found) if arguments[i].ndim}
    if batch and not axes:
        raise ExportError("symbolic_batch finds no argument that has an axis")
    for key, own in named.items():
        if not isinstance(own, Mapping) or not all(_NAME.fullmatch(str(n)) for n in own.values()):
            raise ExportError(f"symbolic_axes needs plain names, as in {{1: 'length'}}, got {own}")
        for axis, name in own.items():
            found = arrays_of([key], "symbolic_axes")
            arrays = [i for i in found if -arguments[i].ndim <= axis < arguments[i].ndim]
            if not arrays:
                raise ExportError(f"the argument {key!r} has no array with an axis {axis}")
            axes |= {(i, axis % arguments[i].ndim): name for i in arrays}
    for name in axes.values():
        places = [place for place in axes if axes[place] == name]
        if len({arguments[i].shape[axis] for i, axis in places}) > 1:
            inputs = stateful.graph.inputs
            shapes = ", ".join(f"{inputs[i]}: {layout(arguments[i])}" for i, _ in places)
            message = f"the axes for {called([name])} must have one length, got {shapes}"
            if batch is True and name == _BATCH:
                message += ": name them, as in symbolic_batch=[0]"
            raise ExportError(message)
    return axes


def open_lengths(header: dict[str, Any], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """Return the value of each open length in a call of a loaded file, or refuse the shapes.

    If only the batch size is open, older files have None for it, and "batch" for "limits".
    """
    found = defaultdict[str, dict[str, int]](dict)
    for position, (entry, shape) in enumerate(zip(header["inputs"], shapes)):
        label = entry["name"] or f"input {position}"
        stored = tuple(_BATCH if n is None else n for n in entry["shape"])
        differs = any(type(m) is int and n != m for n, m in zip(shape, stored))
        if differs or len(shape) != len(stored):
            raise ValueError(f"{label} has shape {shape}, but was exported with shape {stored}")
        for axis, (n, name) in enumerate(zip(shape, stored)):
            if isinstance(name, str):
                found[name][f"{label}, axis {axis}" if axis else label] = n
    for name, sizes in found.items():
        low, high = header["limits"][name] if "limits" in header else header[_BATCH]
        if len({*sizes.values()}) > 1 or not all(low <= n <= (high or n) for n in sizes.values()):
            limits = f"at least {low}" + (f" and at most {high}" if high else "")
            raise ValueError(f"{called([name])} must be one number, {limits}, got {sizes}")
    return {name: next(iter(sizes.values())) for name, sizes in found.items()}
