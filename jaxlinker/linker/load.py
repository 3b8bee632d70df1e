"""`load`, which makes a native graph of each variant in a file, and a `Function` of those."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxlinker.graph import Graph, TensorType
from jaxlinker.linker.export import container, trees
from jaxlinker.linker.export.axes import (
    GivenArguments,
    limits_of,
    not_served,
    open_lengths,
    stored_shape,
    within,
)
from jaxlinker.linker.export.stored import stored_op
from jaxlinker.linker.function import Bound, Function, argument_label, by_position
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.linker.trace.settings import standard
from jaxlinker.lowering.values import Value
from jaxlinker.ops.arguments import coerce
from jaxlinker.ops.base import Tensor, shared

Header = dict[str, Any]


def _graph(header: Header, blobs: list[memoryview], state: dict[str, Any]) -> StatefulGraph:
    """Return the graph of a variant. Add the shared variables that are new to `state`."""
    inputs, cells, fixed = list[Tensor](), {}, {}
    for position, entry in enumerate(header["inputs"]):
        name, dtype = entry["name"], entry["dtype"]
        if "blob" in entry:
            value = container.from_blob(blobs[entry["blob"]], dtype, entry["shape"])
        if "fixed_for" in entry:
            fixed[position] = value.copy()
        if entry["is_state"]:
            if name not in state:
                state[name] = shared(value, name)
            cells[name] = state[name]
            inputs.append(cells[name])
        else:
            shape = tuple(n if isinstance(n, int) else None for n in entry["shape"])
            inputs.append(Tensor(TensorType(dtype, shape), name))
    results = stored_op(header, fixed, blobs).make_node(*inputs).outputs
    updates = {header["inputs"][old]["name"]: results[new] for old, new in header["updates"]}
    outputs = [*results[: len(results) - len(updates)], *updates.values()]
    return StatefulGraph(Graph(inputs, outputs), cells, list(updates))


class LoadedFunction(Function):
    """Takes and returns what the exported function did."""

    pickled_as = "loaded function"
    # The variants after the first, which serve other lengths.
    _others: Sequence[tuple[Header, StatefulGraph]] = ()

    def __init__(self, header: Header, blobs: list[memoryview]) -> None:
        state: dict[str, Any] = {}
        # Before format 3, the header itself describes the only variant.
        variants = [header | own for own in header.pop("variants", [{}])]
        graphs = [(variant, _graph(variant, blobs, state)) for variant in variants]
        super().__init__(state)
        (self._header, self._stateful), *self._others = graphs

    def zeros(self, argument: int | str, /, **lengths: int) -> Any:
        """Return zeros in the shape of an argument, such as an empty [cache](export.md#caches).

        Only a function from `jl.load` has this method.

        Args:
            argument: The position or the name of the argument.
            **lengths: The length of each of its open axes, by the name that the export gave it.
                The axis of `symbolic_batch` is named `batch`.

        Returns:
            NumPy arrays, in the structure of the argument.

        Examples:
            >>> x = jl.tensor("x", "float64", (None, 3))
            >>> jl.function([x], x + 1).export("add.jlx", np.ones((4, 3)), symbolic_batch=True)
            >>> jl.load("add.jlx").zeros("x", batch=1)
            array([[0., 0., 0.]])
        """
        given = dict[object, Header](
            [*enumerate(self._trees()), *zip(self._names(), self._trees())]
        )
        given.pop(None, None)
        if argument not in given:
            raise KeyError(f"there is no argument {argument!r}; the function has {list(given)}")
        entries = {i: self._header["inputs"][i] for i in trees.positions(given[argument])}
        shapes = {i: stored_shape(entry) for i, entry in entries.items()}
        names = {n for shape in shapes.values() for n in shape if isinstance(n, str)}
        if names != set(lengths):
            raise TypeError(
                f"argument {argument!r} needs the lengths {sorted(names)}, got {sorted(lengths)}"
            )
        arrays = {
            i: np.zeros(
                [lengths[n] if isinstance(n, str) else n for n in shape], entries[i]["dtype"]
            )
            for i, shape in shapes.items()
        }
        return trees.build(given[argument], arrays)

    def _trees(self) -> list[Header]:
        return [*self._header["args"]["items"], *self._header["kwargs"]["items"]]

    def _names(self) -> list[str | None]:
        header, count = self._header, len(self._header["args"]["items"])
        return [*[*header["names"], *[None] * count][:count], *header["kwargs"]["keys"]]

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Bound:
        header, given = self._header, dict[int, object]()
        count, keys = len(header["args"]["items"]), header["kwargs"]["keys"]
        values = by_position(self._names(), args, kwargs)
        trees.gather(header["args"], values[:count], "args", given)
        trees.gather(header["kwargs"], dict(zip(keys, values[count:])), "kwargs", given)
        arguments = [
            coerce(given[i], v.type, argument_label(i, v))
            for i, v in enumerate(self._stateful.graph.inputs[: len(given)])
        ]
        header, stateful = self._variant_for(arguments)
        return Bound(stateful, arguments, partial(trees.build, header["results"]))

    def _variant_for(self, arguments: list[Value]) -> tuple[Header, StatefulGraph]:
        variants = [(self._header, self._stateful), *self._others]
        if not (self._others or self._header.get("gaps")):  # Its lowering checks the lengths.
            return variants[0]
        lengths = open_lengths(self._header, [x.shape for x in arguments])
        for variant in variants:
            if within(limits_of(variant[0]), lengths):
                return variant
        raise not_served(lengths, [limits_of(own) for own, _ in variants], self._header["gaps"])

    def _arguments_as_given(
        self, args: tuple[object, ...], kwargs: dict[str, object], flat: list[Value]
    ) -> GivenArguments:
        header = self._header
        return (
            trees.build(header["args"], flat),
            trees.build(header["kwargs"], flat),
            header["names"],
        )


def load(path: str | os.PathLike[str]) -> LoadedFunction:
    """Read a function from a file that `Function.export` wrote.

    This needs the extra `export`, and neither PyTensor nor PyTorch. The file holds no pickle, but
    it does hold a program that XLA runs: load only files that you trust.

    Args:
        path: The file to read.

    Returns:
        A `jl.Function` with the state that was exported, and with the extra method `zeros`.

    Raises:
        ExportError: The file is damaged, or too new for this version of jaxlinker or of JAX.

    Examples:
        >>> x = jl.scalar("x")
        >>> jl.function([x], 2 * x).export("double.jlx", 1.0)
        >>> print(jl.load("double.jlx")(21.0))
        42.0
    """
    with standard():
        return LoadedFunction(*container.read(Path(path)))
