"""`load`: a stored program as the one node of a native graph, and so a Function like any other."""

from __future__ import annotations

import builtins
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.dispatch.registry import Lowering, jax_funcify, pack
from jaxlinker.dispatch.scope import Check, current_scope
from jaxlinker.dispatch.values import canonical
from jaxlinker.errors import ExportError
from jaxlinker.graph import Graph, TensorType
from jaxlinker.linker.export import container, trees
from jaxlinker.linker.function import Bound, Function
from jaxlinker.linker.routine import Routine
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


def _check(entry: dict[str, Any]) -> Check:
    error = getattr(builtins, entry["error"], None)
    if not (isinstance(error, type) and issubclass(error, Exception)):
        raise ExportError(f"a check raises {entry['error']!r}, which is no builtin exception")
    return Check(error, entry["message"], entry["shows_value"], entry["where"])


def _require_as_exported(op: Stored, inputs: tuple[Any, ...]) -> None:
    low, high = op.header["batch"]
    sizes = {}
    for position, (entry, x) in enumerate(zip(op.header["inputs"], inputs)):
        name, shape = entry["name"] or f"input {position}", tuple(entry["shape"])
        if shape[:1] == (None,):
            sizes[name] = len(x)
        elif x.shape != shape:
            raise ValueError(f"{name} has shape {x.shape}, but was exported with shape {shape}")
        if position in op.fixed and not np.array_equal(x, op.fixed[position], equal_nan=True):
            raise ValueError(
                f"{name} is {x}, but was exported as {op.fixed[position]}: "
                f"node {entry['fixed_for']} needs its value at compile time"
            )
    if len(set(sizes.values())) > 1 or not all(low <= n <= (high or n) for n in sizes.values()):
        limits = f"at least {low}" + (f" and at most {high}" if high else "")
        raise ValueError(f"the batch size must be one number, {limits}, got {sizes}")


@jax_funcify.register(Stored)
def lower_stored(op: Stored) -> Lowering:
    try:
        exported = jax.export.deserialize(bytearray(op.program))
        exported.mlir_module()
    except ImportError:
        raise
    except Exception as error:
        raise ExportError(
            f"jax {jax.__version__} cannot read this program, which jax {op.header['jax']} wrote"
        ) from error
    checks = list(map(_check, op.header["checks"]))
    dtypes = {x.dtype for x in (*exported.in_avals, *exported.out_avals)}

    def call(*inputs: Any) -> Any:
        if wide := [dtype.name for dtype in dtypes if canonical(dtype) != dtype]:
            raise TypeError(
                f"this program takes or returns {wide[0]}: call it inside "
                "`with jax.enable_x64(True):`, around any jax.jit or jax.grad"
            )
        _require_as_exported(op, inputs)
        results = list(exported.call(*inputs))
        if checks and current_scope().checking and jax.config.jax_enable_x64:
            current_scope().adopt(jax.lax.bitcast_convert_type(results[-1], jnp.int64), checks)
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

    def __init__(self, header: dict[str, Any], blobs: list[memoryview]) -> None:
        inputs, cells, fixed = list[Tensor](), {}, {}
        for position, entry in enumerate(header["inputs"]):
            name, dtype, shape = entry["name"], entry["dtype"], tuple(entry["shape"])
            if "blob" in entry:
                value = container.from_blob(blobs[entry["blob"]], dtype, shape)
            if "fixed_for" in entry:
                fixed[position] = value.copy()
            if entry["is_state"]:
                cells[name] = shared(value, name)
            inputs.append(
                cells[name] if entry["is_state"] else Tensor(TensorType(dtype, shape), name)
            )
        results = Stored(header, bytes(blobs[0]), fixed).make_node(*inputs).outputs
        updates = {header["inputs"][old]["name"]: results[new] for old, new in header["updates"]}
        outputs = [*results[: len(results) - len(updates)], *updates.values()]
        super().__init__(cells)
        self._header = header
        self._routine = Routine(Graph(inputs, outputs), cells, list(updates))

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        kwargs = dict(kwargs)
        for name in self._header["names"][len(args) :]:
            if name not in kwargs:
                break
            args += (kwargs.pop(name),)
        return args, kwargs

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        header, given = self._header, dict[int, Any]()
        for label, value in zip(("args", "kwargs"), self._by_position(args, kwargs)):
            trees.gather(header[label], value, label, given)
        arguments = [
            coerce(given[i], v.type, f"argument {i}" + (f" ({v.name!r})" if v.name else ""))
            for i, v in enumerate(self._routine.graph.inputs[: len(given)])
        ]
        return Bound(self._routine, arguments, lambda ys: trees.build(header["results"], ys))

    def _arguments_as_given(self, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        found = (trees.build(self._header[label], leaves) for label in ("args", "kwargs"))
        return *found, self._header["names"]


def load(path: str | os.PathLike[str]) -> Function:
    """Return the function that `Function.export` wrote to `path`.

    The file holds no pickle, but it does hold a program that XLA runs: load only files you trust.
    """
    return LoadedFunction(*container.read(Path(path)))
