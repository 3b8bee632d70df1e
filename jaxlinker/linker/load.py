"""`load`: a stored program as the one node of a native graph, and so a Function like any other."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlinker.errors import ExportError
from jaxlinker.graph import Graph, TensorType
from jaxlinker.linker.compile.exact import Exact
from jaxlinker.linker.export import container, trees
from jaxlinker.linker.export.axes import open_lengths
from jaxlinker.linker.export.calls import mappable, with_narrow_integers
from jaxlinker.linker.export.programs import loaded_check
from jaxlinker.linker.function import Bound, Function, by_position
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.linker.trace.settings import standard
from jaxlinker.lowering.checks import PASSED, failure_of, from_words
from jaxlinker.lowering.registry import Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import NeedsValue, current_scope, keeps_checks
from jaxlinker.lowering.values import canonical
from jaxlinker.ops.arguments import coerce
from jaxlinker.ops.base import Op, Tensor, shared


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Op):
    """A program from a file. `fixed` holds the inputs' values that were compiled into it."""

    header: dict[str, Any]
    program: bytes
    fixed: dict[int, np.ndarray]

    @property
    def n_outputs(self) -> int:
        return self.header["n_results"]

    def __repr__(self) -> str:
        return "Stored"


@dataclass(frozen=True, eq=False, repr=False)
class StoredStages(Op):
    """Like `Stored`, for the programs of a function of several stages."""

    header: dict[str, Any]
    programs: tuple[bytes, ...]
    fixed: dict[int, np.ndarray]

    @property
    def n_outputs(self) -> int:
        return self.header["n_results"]

    def __repr__(self) -> str:
        return "StoredStages"


def _require_as_exported(op: Stored | StoredStages, inputs: tuple[Any, ...]) -> dict[str, int]:
    """Refuse other inputs than the file is for. Return the length of each open axis."""
    for position, value in op.fixed.items():
        x, entry = inputs[position], op.header["inputs"][position]
        if x.shape == value.shape and not np.array_equal(x, value, equal_nan=True):
            raise ValueError(
                f"{entry['name'] or f'input {position}'} is {x}, but was exported as {value}: "
                f"node {entry['fixed_for']} needs its value at compile time"
            )
    return open_lengths(op.header, [x.shape for x in inputs])


def _deserialized(program: bytes, header: dict[str, Any]) -> jax.export.Exported:
    if header.get("pinned") and header["jax"] != jax.__version__:
        raise ExportError(
            f"this program calls a LAPACK kernel of jax {header['jax']}, which may differ in jax "
            f"{jax.__version__}: install that version, or export it again"
        )
    try:
        exported = jax.export.deserialize(bytearray(program))
        exported.mlir_module()
    except ImportError:
        raise
    except Exception as error:
        raise ExportError(
            f"jax {jax.__version__} cannot read this program, which jax {header['jax']} wrote"
        ) from error
    return exported


@jax_funcify.register(StoredStages)
def lower_stored_stages(op: StoredStages) -> Lowering:
    programs = [Exact(_deserialized(program, op.header).call) for program in op.programs]

    def call(*inputs: Any) -> Any:
        if not current_scope().concrete:
            raise NeedsValue(reason="the exported function has several stages")
        stage, arrays, sizes = op.header["stages"], list(inputs), _require_as_exported(op, inputs)
        while True:
            markers = [np.zeros((sizes[name], 0), bool) for name in stage["sizes"]]
            results = programs[stage["program"]](*(arrays[i] for i in stage["reads"]), *markers)
            if stage["checks"] and (status := np.asarray(results.pop()).view("i8")[0]) != PASSED:
                raise failure_of(int(status), list(map(loaded_check, stage["checks"])))
            if "cases" not in stage:
                return pack(results)
            arrays.extend(results)
            stage, sizes = _next_stage(stage, arrays, sizes)

    return Lowering(call, op.fixed, eager=True)


def _next_stage(
    stage: dict[str, Any], arrays: list[Any], sizes: dict[str, int]
) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the stage for the numbers just computed. A symbol is one less than its number."""
    numbers = [int(np.ravel(arrays[place])[i]) for place, i, _ in stage["decides"]]
    for case in stage["cases"]:
        bound = dict(sizes)
        if all(
            n > 1 and bound.setdefault(want, n - 1) == n - 1 if isinstance(want, str) else n == want
            for want, n in zip(case["when"], numbers)
        ):
            if "error" in case:
                raise loaded_check(case["error"]).failure(None)
            return case["stage"], bound
    found = ", ".join(f"{what} is {n}" for (*_, what), n in zip(stage["decides"], numbers))
    raise ValueError(f"the file has no program for these data, where {found}: export it with them")


@jax_funcify.register(Stored)
def lower_stored(op: Stored) -> Lowering:
    exported = _deserialized(op.program, op.header)
    checks = list(map(loaded_check, op.header["checks"]))
    dtypes = {x.dtype for x in (*exported.in_avals, *exported.out_avals)}
    narrowed = cache(partial(with_narrow_integers, exported))

    def call(*inputs: Any) -> Any:
        wide = [dtype for dtype in dtypes if canonical(dtype) != dtype]
        if floats := [dtype.name for dtype in wide if dtype.kind not in "iu"]:
            raise TypeError(
                f"this program takes or returns {floats[0]}: call it inside "
                "`with jax.enable_x64(True):`, around any jax.jit or jax.grad"
            )
        _require_as_exported(op, inputs)
        run = (narrowed() if wide else exported).call
        results = list((run if current_scope().direct else mappable(run))(*inputs))
        if checks and keeps_checks():
            current_scope().adopt(from_words(results[-1]), checks)
        return pack(results[: op.n_outputs])

    return Lowering(call if op.header["no_gradient"] is None else _no_gradient(call, op), op.fixed)


def _no_gradient(call: Any, op: Stored) -> Any:
    @jax.custom_jvp
    def guard(x: jax.Array) -> jax.Array:
        return x

    @guard.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise ExportError(f"no gradient could be exported: {op.header['no_gradient']}")

    return lambda *inputs: call(*(x if i in op.fixed else guard(x) for i, x in enumerate(inputs)))


class LoadedFunction(Function):
    """Takes and returns what the exported function did."""

    pickled_as = "loaded function"

    def __init__(self, header: dict[str, Any], blobs: list[memoryview]) -> None:
        inputs, cells, fixed = list[Tensor](), {}, {}
        for position, entry in enumerate(header["inputs"]):
            name, dtype = entry["name"], entry["dtype"]
            shape: Any = tuple(n if isinstance(n, int) else None for n in entry["shape"])
            if "blob" in entry:
                value = container.from_blob(blobs[entry["blob"]], dtype, shape)
            if "fixed_for" in entry:
                fixed[position] = value.copy()
            if entry["is_state"]:
                cells[name] = shared(value, name)
            inputs.append(
                cells[name] if entry["is_state"] else Tensor(TensorType(dtype, shape), name)
            )
        programs = tuple(map(bytes, blobs[: header.get("n_programs", 1)]))
        op = (
            StoredStages(header, programs, fixed)
            if "stages" in header
            else Stored(header, programs[0], fixed)
        )
        results = op.make_node(*inputs).outputs
        updates = {header["inputs"][old]["name"]: results[new] for old, new in header["updates"]}
        outputs = [*results[: len(results) - len(updates)], *updates.values()]
        super().__init__(cells)
        self._header = header
        self._stateful = StatefulGraph(Graph(inputs, outputs), cells, list(updates))

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        header = self._header
        count, keys = len(header["args"]["items"]), header["kwargs"]["keys"]
        names = [*header["names"], *[None] * count][:count]
        values = by_position([*names, *keys], args, kwargs)
        return values[:count], dict(zip(keys, values[count:]))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        header, given = self._header, dict[int, Any]()
        for label, value in zip(("args", "kwargs"), self._by_position(args, kwargs)):
            trees.gather(header[label], value, label, given)
        arguments = [
            coerce(given[i], v.type, f"argument {i}" + (f" ({v.name!r})" if v.name else ""))
            for i, v in enumerate(self._stateful.graph.inputs[: len(given)])
        ]
        return Bound(self._stateful, arguments, lambda ys: trees.build(header["results"], ys))

    def _arguments_as_given(self, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        found = (trees.build(self._header[label], leaves) for label in ("args", "kwargs"))
        return *found, self._header["names"]


def load(path: str | os.PathLike[str]) -> Function:
    """Return the function that `Function.export` wrote to `path`.

    The file holds no pickle, but it does hold a program that XLA runs: load only files you trust.
    """
    with standard():
        return LoadedFunction(*container.read(Path(path)))
