"""The Ops that run the programs of a file, and their lowerings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax.export import Exported

from jaxlinker.errors import ExportError
from jaxlinker.linker.export.axes import limits_of, not_served, open_lengths, with_names, within
from jaxlinker.linker.export.calls import mappable, with_narrow_integers
from jaxlinker.linker.export.padded import loaded_spec
from jaxlinker.linker.export.programs import loaded_check
from jaxlinker.linker.pad.exported import PADDED_FORMS
from jaxlinker.lowering.checks import FailedCheck, from_words
from jaxlinker.lowering.registry import Link, Linked, Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import NeedsValue, current_scope, keeps_checks
from jaxlinker.lowering.values import Value, canonical
from jaxlinker.ops.base import Op, Tensor


@dataclass(frozen=True, eq=False, repr=False)
class _FromFile(Op):
    """An Op that runs one variant of a file. `fixed` holds the values that were compiled in."""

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
    padded: tuple[bytes, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class StoredStages(_FromFile):
    programs: tuple[bytes, ...]
    padded: tuple[bytes, ...] = ()


def stored_op(header: dict[str, Any], fixed: dict[int, np.ndarray], blobs: list[memoryview]) -> Op:
    """Return the Op of a variant. Before format 3, its programs are the first blobs."""
    entries = header.get("programs") or [{"exact": i} for i in range(header.get("n_programs", 1))]
    exact = tuple(bytes(blobs[entry["exact"]]) for entry in entries)
    padded = tuple(bytes(blobs[entry["padded"]]) if "padded" in entry else b"" for entry in entries)
    if "stages" in header:
        return StoredStages(header, fixed, exact, padded)
    return Stored(header, fixed, exact[0], padded)


def _require_as_exported(op: _FromFile, inputs: Sequence[jax.Array]) -> dict[str, int]:
    """Refuse other inputs than the variant is for. Return the length of each open axis."""
    for position, value in op.fixed.items():
        x, entry = inputs[position], op.header["inputs"][position]
        if x.shape == value.shape and not np.array_equal(x, value, equal_nan=True):
            raise ValueError(
                f"{entry['name'] or f'input {position}'} is {x}, but was exported as {value}: "
                f"node {entry['fixed_for']} needs its value at compile time"
            )
    lengths, limits = open_lengths(op.header, [x.shape for x in inputs]), limits_of(op.header)
    if not within(limits, lengths):
        raise not_served(lengths, [limits], [])
    return lengths


def _deserialized(program: bytes, header: dict[str, Any]) -> Exported:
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


class _Program:
    """The program of an Op with this `number`, as a function of traced arrays."""

    def __init__(self, op: Stored | StoredStages, number: int, checks: list[Any]) -> None:
        code = op.program if isinstance(op, Stored) else op.programs[number]
        entry = op.header["programs"][number] if "programs" in op.header else {}
        self.exact = _deserialized(code, op.header)
        self.checks = list(map(loaded_check, checks))
        self.n_results = len(self.exact.out_avals) - bool(checks)
        self._spec = loaded_spec(entry["spec"]) if "spec" in entry else None
        self._dtypes = {x.dtype for x in (*self.exact.in_avals, *self.exact.out_avals)}
        if self._spec is not None and "padded" in entry:
            PADDED_FORMS[self.exact] = self._spec, _deserialized(op.padded[number], op.header)
        else:
            reason = entry.get("unpadded", "an earlier release wrote it")
            PADDED_FORMS[self.exact] = f"the file has no padded program: {reason}"

    @cached_property
    def _narrowed(self) -> Exported:
        return with_narrow_integers(self.exact)

    def __call__(self, *inputs: jax.Array) -> Value:
        wide = [dtype for dtype in self._dtypes if canonical(dtype) != dtype]
        if floats := [dtype.name for dtype in wide if dtype.kind not in "iu"]:
            raise TypeError(
                f"this program takes or returns {floats[0]}: call it inside "
                "`with jax.enable_x64(True):`, around any jax.jit or jax.grad"
            )
        run = (self._narrowed if wide else self.exact).call
        results = list((run if current_scope().direct else mappable(run))(*inputs))
        if self.checks and keeps_checks():
            checks = [self._in_numbers(check, inputs) for check in self.checks]
            current_scope().adopt(from_words(results[-1]), checks)
        return pack(results[: self.n_results])

    def _in_numbers(self, check: FailedCheck, inputs: Sequence[jax.Array]) -> FailedCheck:
        if self._spec is None:
            return check
        fill_in = partial(self._spec.in_numbers, sizes=self._spec.read([x.shape for x in inputs]))
        return replace(check, message=fill_in(check.message), where=fill_in(check.where))


@jax_funcify.register(Stored)
def lower_stored(op: Stored) -> Lowering:
    program = _Program(op, 0, op.header["checks"])

    def call(*inputs: jax.Array) -> Value:
        _require_as_exported(op, inputs)
        return program(*inputs)

    return Lowering(call if op.header["no_gradient"] is None else _no_gradient(call, op), op.fixed)


def _no_gradient(call: Callable[..., Value], op: Stored) -> Callable[..., Value]:
    @jax.custom_jvp
    def guard(x: jax.Array) -> jax.Array:
        return x

    @guard.defjvp
    def refuse(primals: object, tangents: object) -> NoReturn:
        raise ExportError(f"no gradient could be exported: {op.header['no_gradient']}")

    return lambda *inputs: call(*(x if i in op.fixed else guard(x) for i, x in enumerate(inputs)))


@dataclass(frozen=True, eq=False, repr=False)
class StoredStage(Op):
    """One stage of `StoredStages`, which the linker compiles, pads and caches as a graph."""

    program: _Program

    @property
    def n_outputs(self) -> int:
        return self.program.n_results

    def __repr__(self) -> str:
        return type(self).__name__


@jax_funcify.register(StoredStage)
def lower_stored_stage(op: StoredStage) -> Lowering:
    return Lowering(op.program)


@jax_funcify.register(StoredStages)
def lower_stored_stages(op: StoredStages, link: Link) -> Lowering:
    graphs: dict[int, Linked] = {}
    pending = [op.header["stages"]]
    for stage in pending:
        pending += [case["stage"] for case in stage.get("cases", ()) if "stage" in case]
        program = _Program(op, stage["program"], stage["checks"])
        given = [Tensor() for _ in program.exact.in_avals]
        graphs[stage["program"]] = link(given, StoredStage(program).make_node(*given).outputs)

    def call(*inputs: jax.Array) -> Value:
        if not current_scope().concrete:
            raise NeedsValue(reason="the exported function has several stages")
        sizes = _require_as_exported(op, inputs)
        stage, arrays = op.header["stages"], list(inputs)
        while True:
            markers = [np.zeros((sizes[name], 0), bool) for name in stage["sizes"]]
            results = graphs[stage["program"]](*(arrays[i] for i in stage["reads"]), *markers)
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
        bound = {name: sizes[name] for name in stage["sizes"]}
        if all(map(partial(_matches, bound), case["when"], numbers)):
            if "error" in case:
                check = loaded_check(case["error"])
                raise check.error(with_names(check.message, map(str, bound.values())))
            return case["stage"], bound
    found = ", ".join(f"{what} is {n}" for (*_, what), n in zip(stage["decides"], numbers))
    raise ValueError(f"the file has no program for these data, where {found}: export it with them")


def _matches(symbols: dict[str, int], pattern: int | str, number: int) -> bool:
    """A name matches any number above 1, and binds its symbol to one less than that."""
    if isinstance(pattern, int):
        return number == pattern
    return number > 1 and symbols.setdefault(pattern, number - 1) == number - 1
