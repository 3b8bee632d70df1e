"""`load`, which makes a file's program the one node of a native graph, and that a `Function`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from jaxlinker.errors import ExportError
from jaxlinker.graph import Graph, TensorType
from jaxlinker.linker.compile.subnormals import SubnormalJit
from jaxlinker.linker.export import container, trees
from jaxlinker.linker.export.axes import GivenArguments, open_lengths
from jaxlinker.linker.export.calls import mappable, with_narrow_integers
from jaxlinker.linker.export.programs import loaded_check
from jaxlinker.linker.function import Bound, Function, argument_label, by_position
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.linker.trace.settings import standard
from jaxlinker.lowering.checks import PASSED, failure_of, from_words
from jaxlinker.lowering.registry import Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import NeedsValue, current_scope, keeps_checks
from jaxlinker.lowering.values import Value, canonical
from jaxlinker.ops.arguments import coerce
from jaxlinker.ops.base import Op, Tensor, shared


@dataclass(frozen=True, eq=False, repr=False)
class _FromFile(Op):
    """An Op that runs an exported file. `fixed` holds the inputs' values that were compiled in."""

    header: dict[str, Any]
    fixed: dict[int, np.ndarray]

    @property
    def n_outputs(self) -> int:
        return self.header["n_results"]

    def __repr__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True, eq=False, repr=False)
class Stored(_FromFile):
    program: bytes


@dataclass(frozen=True, eq=False, repr=False)
class StoredStages(_FromFile):
    programs: tuple[bytes, ...]


def _require_as_exported(op: _FromFile, inputs: Sequence[jax.Array]) -> dict[str, int]:
    """Refuse other inputs than the file is for. Return the length of each open axis."""
    for position, value in op.fixed.items():
        x, entry = inputs[position], op.header["inputs"][position]
        if x.shape == value.shape and not np.array_equal(x, value, equal_nan=True):
            raise ValueError(
                f"{entry['name'] or f'input {position}'} is {x}, but was exported as {value}: "
                f"node {entry['fixed_for']} needs its value at compile time"
            )
    return open_lengths(op.header, [x.shape for x in inputs])


def _deserialized(program: bytes, op: _FromFile) -> jax.export.Exported:
    header = op.header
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
    programs = [SubnormalJit(_deserialized(program, op).call) for program in op.programs]

    def call(*inputs: jax.Array) -> Value:
        if not current_scope().concrete:
            raise NeedsValue(reason="the exported function has several stages")
        sizes = _require_as_exported(op, inputs)
        stage, arrays = op.header["stages"], list(inputs)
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
    stage: dict[str, Any], arrays: list[jax.Array], sizes: dict[str, int]
) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the stage for the numbers just computed, and the values of its symbols."""
    numbers = [int(np.ravel(arrays[place])[i]) for place, i, _ in stage["decides"]]
    for case in stage["cases"]:
        bound = dict(sizes)
        if all(map(partial(_matches, bound), case["when"], numbers)):
            if "error" in case:
                raise loaded_check(case["error"]).failure(None)
            return case["stage"], bound
    found = ", ".join(f"{what} is {n}" for (*_, what), n in zip(stage["decides"], numbers))
    raise ValueError(f"the file has no program for these data, where {found}: export it with them")


def _matches(symbols: dict[str, int], pattern: int | str, number: int) -> bool:
    """A name matches any number above 1, and binds its symbol to one less than that."""
    if isinstance(pattern, int):
        return number == pattern
    return number > 1 and symbols.setdefault(pattern, number - 1) == number - 1


@jax_funcify.register(Stored)
def lower_stored(op: Stored) -> Lowering:
    exported = _deserialized(op.program, op)
    checks = list(map(loaded_check, op.header["checks"]))
    dtypes = {x.dtype for x in (*exported.in_avals, *exported.out_avals)}
    narrowed = cache(partial(with_narrow_integers, exported))

    def call(*inputs: jax.Array) -> Value:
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


def _no_gradient(call: Callable[..., Value], op: Stored) -> Callable[..., Value]:
    @jax.custom_jvp
    def guard(x: jax.Array) -> jax.Array:
        return x

    @guard.defjvp
    def refuse(primals: object, tangents: object) -> NoReturn:
        raise ExportError(f"no gradient could be exported: {op.header['no_gradient']}")

    return lambda *inputs: call(*(x if i in op.fixed else guard(x) for i, x in enumerate(inputs)))


class LoadedFunction(Function):
    """Takes and returns what the exported function did."""

    pickled_as = "loaded function"

    def __init__(self, header: dict[str, Any], blobs: list[memoryview]) -> None:
        inputs, cells, fixed = list[Tensor](), {}, {}
        for position, entry in enumerate(header["inputs"]):
            name, dtype = entry["name"], entry["dtype"]
            shape = tuple(n if isinstance(n, int) else None for n in entry["shape"])
            if "blob" in entry:
                value = container.from_blob(blobs[entry["blob"]], dtype, entry["shape"])
            if "fixed_for" in entry:
                fixed[position] = value.copy()
            if entry["is_state"]:
                cells[name] = shared(value, name)
                inputs.append(cells[name])
            else:
                inputs.append(Tensor(TensorType(dtype, shape), name))
        if "stages" in header:
            op: Op = StoredStages(header, fixed, tuple(map(bytes, blobs[: header["n_programs"]])))
        else:
            op = Stored(header, fixed, bytes(blobs[0]))
        results = op.make_node(*inputs).outputs
        updates = {header["inputs"][old]["name"]: results[new] for old, new in header["updates"]}
        outputs = [*results[: len(results) - len(updates)], *updates.values()]
        super().__init__(cells)
        self._header = header
        self._stateful = StatefulGraph(Graph(inputs, outputs), cells, list(updates))

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Bound:
        header, given = self._header, dict[int, object]()
        count, keys = len(header["args"]["items"]), header["kwargs"]["keys"]
        names = [*header["names"], *[None] * count][:count]
        values = by_position([*names, *keys], args, kwargs)
        trees.gather(header["args"], values[:count], "args", given)
        trees.gather(header["kwargs"], dict(zip(keys, values[count:])), "kwargs", given)
        arguments = [
            coerce(given[i], v.type, argument_label(i, v))
            for i, v in enumerate(self._stateful.graph.inputs[: len(given)])
        ]
        return Bound(self._stateful, arguments, lambda ys: trees.build(header["results"], ys))

    def _arguments_as_given(
        self, args: tuple[object, ...], kwargs: dict[str, object], flat: list[Value]
    ) -> GivenArguments:
        header = self._header
        return (
            trees.build(header["args"], flat),
            trees.build(header["kwargs"], flat),
            header["names"],
        )


def load(path: str | os.PathLike[str]) -> Function:
    """Return the function that `Function.export` wrote to `path`, as in ``jl.load("f.jlx")(x)``.

    The file holds no pickle, but it does hold a program that XLA runs: load only files you trust.
    """
    with standard():
        return LoadedFunction(*container.read(Path(path)))
