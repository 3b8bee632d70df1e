"""The axes that have symbolic lengths in a file: choosing them, and checking a call's lengths."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

import jax

from jaxlinker.errors import ExportError
from jaxlinker.linker.export.trees import Leaf, numbered
from jaxlinker.linker.pad.buckets import PREFIX
from jaxlinker.linker.plan.describe import layout
from jaxlinker.linker.plan.stages import is_small
from jaxlinker.lowering.values import Value

# The name of each open length, by argument and axis.
Axes = dict[tuple[int, int], str]
# A call's positional and keyword arguments with a `Leaf` for each array, and the positions' names.
GivenArguments = tuple[tuple[object, ...], dict[str, object], Sequence[str | None]]
# The least and the greatest length of each name.
Limits = dict[str, tuple[int, int | None]]
# Lengths for which a file has no program, and the reason.
Gap = tuple[Limits, str]

_BATCH = "batch"
# The excluded names are those of the sizes that stages compute.
_NAME = re.compile(r"(?!n\d+_\d+$)[A-Za-z]\w*", re.ASCII)


def called(names: Sequence[str]) -> str:
    return " and ".join("the batch size" if n == _BATCH else f"the length {n!r}" for n in names)


def refusal(names: Sequence[str], reason: str) -> ExportError:
    return ExportError(f"{called(names)} cannot be symbolic: {reason}")


def with_names(text: str, names: Iterable[str]) -> str:
    """Return a message of a symbolic trace with the user's `names` for its numbered symbols."""
    by_symbol = {f"{PREFIX}{i}": name for i, name in enumerate(names)}
    return re.sub(rf"\b{PREFIX}\d+", lambda found: by_symbol.get(found[0], found[0]), text)


def open_axes(
    arguments: Sequence[Value],
    labels: Sequence[object],
    static: Collection[int],
    call: GivenArguments,
    batch: bool | Sequence[int | str],
    named: Mapping[int | str, Mapping[int, str]],
) -> Axes:
    """Return what the keywords of `export` ask for, by position among the flat `arguments`.

    Messages call those by their `labels`. The values of those at `static` may be compiled in.
    """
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
            shapes = ", ".join(f"{labels[i]}: {layout(arguments[i])}" for i, _ in places)
            message = f"the axes for {called([name])} must have one length, got {shapes}"
            if batch is True and name == _BATCH:
                message += ": name them, as in symbolic_batch=[0]"
            raise ExportError(message)
    return axes


def stored_shape(entry: dict[str, Any]) -> tuple[int | str, ...]:
    """Return an input's fixed lengths, and names for the others. Older files have None for one."""
    return tuple(_BATCH if n is None else n for n in entry["shape"])


def open_lengths(header: dict[str, Any], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """Return the value of each open length in a call of a loaded file, or refuse the shapes."""
    found = defaultdict[str, dict[str, int]](dict)
    for position, (entry, shape) in enumerate(zip(header["inputs"], shapes)):
        label = entry["name"] or f"input {position}"
        stored = stored_shape(entry)
        differs = any(type(m) is int and n != m for n, m in zip(shape, stored))
        if differs or len(shape) != len(stored):
            raise ValueError(f"{label} has shape {shape}, but was exported with shape {stored}")
        for axis, (n, name) in enumerate(zip(shape, stored)):
            if isinstance(name, str):
                found[name][f"{label}, axis {axis}" if axis else label] = n
    for name, sizes in found.items():
        if len({*sizes.values()}) > 1:
            raise ValueError(f"{called([name])} must be one number, got {sizes}")
    return {name: next(iter(sizes.values())) for name, sizes in found.items()}


def limits_of(header: dict[str, Any]) -> Limits:
    """Return the lengths that a program of a file is for. Format 1 has only a batch size."""
    if "limits" in header:
        return header["limits"]
    return {_BATCH: header[_BATCH]} if header.get(_BATCH) else {}


def within(limits: Limits, lengths: Mapping[str, int]) -> bool:
    """Whether each of the `lengths` is in its range."""
    return all(
        limits[name][0] <= n and (limits[name][1] is None or n <= cast(int, limits[name][1]))
        for name, n in lengths.items()
    )


def described(limits: Limits) -> str:
    """Return a range of lengths in words."""

    def one(low: int, high: int | None) -> str:
        return (
            f"at least {low}" if high is None else str(low) if low == high else f"{low} to {high}"
        )

    return " and ".join(f"{called([name])} is {one(*span)}" for name, span in limits.items())


def not_served(lengths: Mapping[str, int], served: Sequence[Limits], gaps: list[Gap]) -> ValueError:
    """Return the error for lengths that are within none of the limits `served`."""
    reason = "".join(f": {why}" for limits, why in gaps if within(limits, lengths))
    for name, n in lengths.items():
        lows, highs = zip(*(limits[name] for limits in served))
        low, high = min(lows), None if None in highs else max(highs)
        if not within({name: (low, high)}, {name: n}):
            span = f"at least {low}" + ("" if high is None else f" and at most {high}")
            return ValueError(f"{called([name])} must be one number, {span}, got {n}{reason}")
    where = described({name: (n, n) for name, n in lengths.items()})
    return ValueError(f"the file has no program where {where}{reason}")
