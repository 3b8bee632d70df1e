"""Running an Op's Python code from inside a compiled function, through ``jax.pure_callback``.

The Op's own symbolic gradient becomes a ``custom_vjp``.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from jaxlinker.graph import Node
from jaxlinker.lowering.checks import FailedCheck
from jaxlinker.lowering.registry import EVERY_INPUT, Lowering, pack
from jaxlinker.lowering.scope import NeedsValue, Scope, current_scope, entering
from jaxlinker.lowering.values import (
    Array,
    Operand,
    Value,
    canonical,
    cast,
    is_known,
    is_traced,
    to_device,
    to_host,
)
from jaxlinker.numerics import varying

# Takes the list of a node's inputs, and returns the list of its outputs.
Compute = Callable[[list[Value]], list[Value]]
# The input arrays, the outputs, and the positions of the differentiated arrays as a dict's keys.
_Residuals = tuple[list[jax.Array], list[Value], dict[int, None]]
Pullback = Callable[[list[Value], list[Value], list[Value], list[bool]], Sequence[Value]]


@dataclass(frozen=True)
class PythonCode:
    """An Op as Python code. Every function takes a list of the node's inputs.

    run
        Returns the list of outputs for NumPy inputs.
    layouts
        Returns the shapes and dtypes of the outputs, or None if it cannot tell. It is None itself
        if it never can.
    pullback
        Also takes lists of the outputs, of their cotangents (None for zero), and of whether each
        input is differentiated. Returns a cotangent or None for each input.
    doubtful
        Whether `layouts` may be wrong, so that the shapes from a trial run take precedence.
    objects
        The positions of the inputs that are Python objects, which it must get as they are.
    """

    run: Compute
    layouts: Callable[[list[Value]], list[Any] | None] | None = None
    pullback: Pullback | None = None
    doubtful: bool = False
    objects: Sequence[int] = ()


def perform(node: Node, inputs: Sequence[Value]) -> list[Value]:
    """Return the outputs of ``node.op.perform``."""
    storage = [[None] for _ in node.outputs]
    node.op.perform(node, list(inputs), storage)
    return [cell[0] for cell in storage]


def dummy(x: jax.Array | ShapeDtypeStruct) -> np.ndarray:
    """Return an array like `x` whose values lie in the domain of most functions."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return np.full(x.shape, x.ndim == 0, x.dtype)
    # Positive and below one, and for a square matrix positive definite.
    square = x.ndim >= 2 and x.shape[-1] == x.shape[-2]
    diagonal = 0.25 * np.eye(x.shape[-1]) if square else 0
    return (np.full(x.shape, 0.5) + diagonal).astype(x.dtype)


def _trial_shapes(code: PythonCode, inputs: list[Value]) -> list[ShapeDtypeStruct]:
    """Find the outputs' shapes and dtypes by one run on dummy inputs. Each call verifies them."""
    try:
        with np.errstate(all="ignore"):
            outputs = code.run(
                jax.tree.map(lambda x: (dummy if is_traced(x) else to_host)(x), inputs)
            )
        return jax.tree.map(
            lambda x: ShapeDtypeStruct(np.shape(x), canonical(np.result_type(x))), outputs
        )
    except Exception as error:
        reason = f"its output shapes are not declared, and a trial run raised {error!r}"
        raise NeedsValue(reason=reason) from error


# Callbacks run on XLA's threads, where 64 bits may be off, so wide values cross as uint32 words.
_WIDE = frozenset(map(np.dtype, ["int64", "uint64", "float64", "complex128"]))


def _words_layout(layout: ShapeDtypeStruct) -> ShapeDtypeStruct:
    if layout.dtype not in _WIDE:
        return layout
    return ShapeDtypeStruct((*layout.shape, layout.dtype.itemsize // 4), np.uint32)


def _device_to_words(x: jax.Array) -> jax.Array:
    if x.dtype not in _WIDE:
        return x
    parts = [x.real, x.imag] if x.dtype.kind == "c" else [x]
    return jnp.concatenate([jax.lax.bitcast_convert_type(p, np.uint32) for p in parts], -1)


def _device_from_words(words: jax.Array, layout: ShapeDtypeStruct) -> jax.Array:
    if layout.dtype not in _WIDE:
        return words
    if layout.dtype.kind != "c":
        return jax.lax.bitcast_convert_type(words, layout.dtype)
    halves = words[..., :2], words[..., 2:]
    return jax.lax.complex(*(jax.lax.bitcast_convert_type(h, np.float64) for h in halves))


def _write_words(buffer: object, layout: ShapeDtypeStruct, x: Operand) -> None:
    # PyTensor's own modes let one number through whatever its rank.
    if np.shape(x) != layout.shape and not np.size(x) == layout.size == 1:
        raise ValueError(
            f"the Op's Python code returned shape {np.shape(x)} where {layout.shape} was expected: "
            "its shapes must be those that it declares, and under a JAX transformation they must "
            "follow from its inputs' shapes"
        )
    np.asarray(buffer).ravel().view(layout.dtype)[:] = np.asarray(x, layout.dtype).ravel()


def _host_from_words(words: Array, layout: ShapeDtypeStruct) -> np.ndarray:
    return np.asarray(words).copy().reshape(-1).view(layout.dtype).reshape(layout.shape)


class _Failures:
    """The exceptions of a callback, each under a number (a ticket) that the status carries.

    A failing loop raises at every step and only the first is claimed, so keep the first LIMIT
    exceptions and the latest.
    """

    LIMIT = 64

    def __init__(self) -> None:
        self.tickets = itertools.count(1)
        self.kept: dict[int, Exception] = {}

    def keep(self, error: Exception) -> int:
        ticket = next(self.tickets)
        self.kept[ticket] = error
        if len(self.kept) > self.LIMIT:
            self.kept.pop(ticket - 1, None)
        self.latest = error
        return ticket

    def claim(self, ticket: str) -> Exception:
        error = self.kept.pop(int(ticket), self.latest)
        if len(self.kept) >= self.LIMIT - 1:
            self.kept.clear()
        return error


def _split(
    inputs: list[Value],
) -> tuple[list[jax.Array], Callable[[Iterable[object]], list[Value]]]:
    """Return the JAX arrays among the inputs, and a function that puts others in their place."""
    flat, structure = jax.tree.flatten(inputs)
    known = [x if is_known(x) else None for x in flat]

    def merge(arrays: Iterable[object]) -> list[Value]:
        rest = iter(arrays)
        return jax.tree.unflatten(structure, [next(rest) if x is None else x for x in known])

    return [x for x in flat if not is_known(x)], merge


def _call_back(
    code: PythonCode,
    layouts: list[ShapeDtypeStruct],
    failures: _Failures | None,
    inputs: list[Value],
) -> list[Value]:
    """Return the outputs of Python code, followed by a ticket that is zero if all went well.

    An exception is stored in `failures`, if that is given, since XLA would lose its class.
    """
    arrays, merge = _split(jax.tree.map(lambda x: to_host(x) if is_known(x) else x, inputs))
    input_layouts = [ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    expected = jax.tree.map(_words_layout, layouts), ShapeDtypeStruct((), np.int32)

    def in_place(context: object, results: tuple[object, object], *received: Array) -> None:
        words, ticket = results[0], np.asarray(results[1])
        try:
            outputs = code.run(merge(map(_host_from_words, received, input_layouts)))
            jax.tree.map(_write_words, words, layouts, outputs)
            ticket.fill(0)
        except Exception as error:
            if failures is None:
                raise
            for buffer in jax.tree.leaves(words):
                np.asarray(buffer).fill(0)
            ticket.fill(failures.keep(error))

    def on_host(*received: Array) -> tuple[object, object]:
        results = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), expected)
        in_place(None, results, *received)
        return results

    outputs, ticket = jax.lax.platform_dependent(
        *map(_device_to_words, arrays),
        # ``pure_callback`` makes a JAX array of each argument, which takes thirty times as long.
        cpu=buffer_callback(in_place, expected, vmap_method="sequential"),
        default=partial(jax.pure_callback, on_host, expected, vmap_method="sequential"),
    )
    return varying.results_of(arrays, [*jax.tree.map(_device_from_words, outputs, layouts), ticket])


def with_pullback(
    compute: Compute, pullback: Pullback, inputs: list[Value], again: bool = False
) -> list[Value]:
    """Return ``compute(inputs)``, with a gradient in the form of `PythonCode.pullback`.

    With `again`, higher derivatives use `pullback` too, as they must if JAX cannot see `compute`.
    """
    arrays, merge = _split(inputs)
    is_stepwise = current_scope().stepwise
    places = [
        [i for i in jax.tree.leaves(x) if type(i) is _Place]
        for x in merge(map(_Place, range(len(arrays))))
    ]

    def forward(*primals: CustomVJPPrimal) -> tuple[list[Value], _Residuals]:
        values = [primal.value for primal in primals]
        outputs: Any = function(*values) if again else compute(merge(values))
        perturbed = {i: None for i, primal in enumerate(primals) if primal.perturbed}
        return outputs, (values, outputs, perturbed)

    def backward(saved: _Residuals, cotangents: list[Value]) -> tuple[jax.Array | None, ...]:
        values, outputs, perturbed = saved
        given = [None if isinstance(c, SymbolicZero) else c for c in cotangents]
        wanted = [any(i in perturbed for i in own) for own in places]
        with entering(Scope(stepwise=is_stepwise)):
            found = pullback(merge(values), outputs, given, wanted)
        result: list[jax.Array | None] = [None] * len(values)
        for own, cotangent in zip(places, found):
            for i, leaf in zip(own, jax.tree.leaves(cotangent)):
                result[i] = cast(to_device(leaf), values[i].dtype) if i in perturbed else None
        return tuple(result)

    function = jax.custom_vjp(lambda *values: compute(merge(values)))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*varying.alike(arrays))


def with_checked_pullback(compute: Compute, pullback: Pullback, inputs: list[Value]) -> list[Value]:
    """Like `with_pullback`, but the status of the checks in `compute` leaves as an extra output."""
    outer = current_scope()
    if outer.table is None:
        with entering(Scope()):
            return with_pullback(compute, pullback, inputs)
    table: list[FailedCheck] = []

    def with_status(values: list[Value]) -> list[Value]:
        scope = replace(outer, table=[], statuses=[], concrete=False, transformed=True)
        with entering(scope):
            outputs = compute(values)
        table[:] = scope.table or ()  # JAX may trace this twice.
        return [*outputs, to_device(scope.status())]

    *outputs, status = with_pullback(with_status, _ignoring_last_output(pullback), inputs)
    if table:
        outer.adopt(status, table)
    return outputs


def _ignoring_last_output(pullback: Pullback) -> Pullback:
    return lambda xs, ys, cotangents, wanted: pullback(xs, ys[:-1], cotangents[:-1], wanted)


def _no_pullback(*_: object) -> NoReturn:
    raise NotImplementedError("an Op that runs as Python code defines no gradient")


class _Place(int):
    """The position of an array among those that `_split` found."""


def fallback(code: PythonCode) -> Lowering:
    """Return a lowering that runs Python code, between stages if its shapes cannot be told."""
    pullback = _ignoring_last_output(code.pullback or _no_pullback)

    def on_values(inputs: list[Value]) -> list[Value]:
        return to_device(code.run(to_host(inputs)))

    def run(*values: Value) -> Value:
        inputs, scope = list(values), current_scope()
        if scope.concrete:
            for i, x in enumerate(values):
                if not (i in code.objects and is_known(x)):
                    inputs[i] = to_host(x)
            return pack(code.run(inputs))
        if scope.stepwise:
            return pack(with_pullback(on_values, code.pullback or _no_pullback, inputs, again=True))
        layouts = code.layouts(inputs) if code.layouts else None
        if layouts is None and scope.direct:
            raise NeedsValue()
        if layouts is not None and code.doubtful:
            with suppress(NeedsValue):
                found = _trial_shapes(code, inputs)
                layouts = [
                    ShapeDtypeStruct(a.shape, b.dtype) if a.ndim == b.ndim else b
                    for a, b in zip(found, layouts)
                ]
        failures = None if scope.table is None or scope.repeated else _Failures()
        compute = partial(_call_back, code, layouts or _trial_shapes(code, inputs), failures)
        *outputs, ticket = with_pullback(compute, pullback, inputs, again=True)
        if failures is not None:
            check = FailedCheck(failures.claim, "{value}", shows_value=True)
            scope.record(ticket == 0, check, ticket)
        return pack(outputs)

    eager = code.layouts is None or bool(code.objects)
    return Lowering(run, peek=EVERY_INPUT, eager=eager, fallback=True)
