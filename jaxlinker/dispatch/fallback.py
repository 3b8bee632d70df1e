"""Running an Op's Python code from inside a compiled function."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxlinker.dispatch.registry import EVERY_INPUT, Lowering, pack
from jaxlinker.dispatch.scope import Check, NeedsValue, Scope, current_scope, entering
from jaxlinker.dispatch.values import canonical, cast, is_known, is_traced, to_device, to_host

Layout = jax.ShapeDtypeStruct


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
    """

    run: Callable[[list[Any]], list[Any]]
    layouts: Callable[[list[Any]], list[Any] | None] | None = None
    pullback: Callable[..., Sequence[Any]] | None = None


def perform(node: Any, inputs: Sequence[Any]) -> list[Any]:
    """Return the outputs of ``node.op.perform``."""
    storage = [[None] for _ in node.outputs]
    node.op.perform(node, list(inputs), storage)
    return [cell[0] for cell in storage]


def _probe(code: PythonCode, inputs: list[Any]) -> list[Any]:
    """Learn the layouts of the outputs from one run on stand-ins. Each call verifies them."""

    def stand_in(x: Any) -> Any:
        if not is_traced(x):
            return to_host(x)
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return np.full(x.shape, x.ndim == 0, x.dtype)
        # Positive and below one, and for a square matrix positive definite: in most domains.
        square = x.ndim >= 2 and x.shape[-1] == x.shape[-2]
        return (np.full(x.shape, 0.5) + (0.25 * np.eye(x.shape[-1]) if square else 0)).astype(
            x.dtype
        )

    try:
        with np.errstate(all="ignore"):
            outputs = code.run(jax.tree.map(stand_in, inputs))
        return jax.tree.map(lambda x: Layout(np.shape(x), canonical(np.result_type(x))), outputs)
    except Exception as error:
        reason = f"its output shapes are not declared, and a trial run raised {error!r}"
        raise NeedsValue(reason=reason) from error


# Callbacks run on XLA's threads, where 64 bits may be off, so wide values cross as uint32 words.
def _is_wide(dtype: Any) -> bool:
    return np.dtype(dtype).name in ("int64", "uint64", "float64", "complex128")


def _words_layout(layout: Layout) -> Layout:
    if not _is_wide(layout.dtype):
        return layout
    return Layout((*layout.shape, layout.dtype.itemsize // 4), np.uint32)


def _device_to_words(x: jax.Array) -> jax.Array:
    if not _is_wide(x.dtype):
        return x
    parts = [x.real, x.imag] if x.dtype.kind == "c" else [x]
    return jnp.concatenate([jax.lax.bitcast_convert_type(p, np.uint32) for p in parts], -1)


def _device_from_words(words: jax.Array, layout: Layout) -> jax.Array:
    if not _is_wide(layout.dtype):
        return words
    if layout.dtype.kind != "c":
        return jax.lax.bitcast_convert_type(words, layout.dtype)
    halves = words[..., :2], words[..., 2:]
    return jax.lax.complex(*(jax.lax.bitcast_convert_type(h, np.float64) for h in halves))


def _host_to_words(layout: Layout, x: Any) -> np.ndarray:
    if np.shape(x) != layout.shape:
        raise ValueError(
            f"the Op's Python code returned shape {np.shape(x)} where {layout.shape} was expected: "
            "its shapes must be those that it declares, and under a JAX transformation they must "
            "follow from its inputs' shapes"
        )
    array = np.array(x, layout.dtype, order="C")
    words = _words_layout(layout)
    return array.reshape(-1).view(words.dtype).reshape(words.shape)


def _host_from_words(words: Any, layout: Layout) -> np.ndarray:
    return np.array(words, order="C").reshape(-1).view(layout.dtype).reshape(layout.shape)


class _Failures:
    """Exceptions of a callback, under tickets.

    A failing loop raises at every step and only the first is claimed, so both ends are kept.
    """

    LIMIT = 64

    def __init__(self) -> None:
        self.tickets = itertools.count(1)
        self.kept: dict[int, Exception] = {}

    def keep(self, error: Exception) -> int:
        ticket = next(self.tickets)
        self.kept[ticket] = error
        self.kept.pop(ticket - 1 if len(self.kept) > self.LIMIT else 0, None)
        self.latest = error
        return ticket

    def claim(self, ticket: str) -> Exception:
        error = self.kept.pop(int(ticket), self.latest)
        if len(self.kept) >= self.LIMIT - 1:
            self.kept.clear()
        return error


def _split(inputs: list[Any]) -> tuple[list[Any], Callable[[Any], list[Any]]]:
    """Return the JAX arrays among the inputs, and a function that puts others in their place."""
    flat, structure = jax.tree.flatten(inputs)
    known = [x if is_known(x) else None for x in flat]

    def merge(arrays: Any) -> list[Any]:
        rest = iter(arrays)
        return jax.tree.unflatten(structure, [next(rest) if x is None else x for x in known])

    return [x for x in flat if not is_known(x)], merge


def _call_back(
    code: PythonCode, layouts: list[Any], failures: _Failures | None, inputs: list[Any]
) -> list[Any]:
    """Return the outputs of Python code, followed by a ticket that is zero if all went well.

    An exception is kept in `failures` if there are any, since XLA would lose its class.
    """
    arrays, merge = _split(inputs)
    input_layouts = [Layout(x.shape, x.dtype) for x in arrays]
    words = jax.tree.map(_words_layout, layouts)

    def on_host(*received: Any) -> tuple[Any, Any]:
        try:
            outputs = code.run(to_host(merge(map(_host_from_words, received, input_layouts))))
            return jax.tree.map(_host_to_words, layouts, outputs), np.int32(0)
        except Exception as error:
            if failures is None:
                raise
            zeros = jax.tree.map(lambda w: np.zeros(w.shape, w.dtype), words)
            return zeros, np.int32(failures.keep(error))

    expected, sent = (words, Layout((), np.int32)), map(_device_to_words, arrays)
    outputs, ticket = jax.pure_callback(on_host, expected, *sent, vmap_method="sequential")
    return [*jax.tree.map(_device_from_words, outputs, layouts), ticket]


def with_pullback(
    compute: Callable[[list[Any]], list[Any]], pullback: Callable[..., Any], inputs: list[Any]
) -> list[Any]:
    """Return ``compute(inputs)``, with a gradient in the form of `PythonCode.pullback`."""
    arrays, merge = _split(inputs)
    places = [
        [i for i in jax.tree.leaves(x) if type(i) is _Place]
        for x in merge(map(_Place, range(len(arrays))))
    ]

    def forward(*primals: Any) -> Any:
        values = [primal.value for primal in primals]
        outputs = compute(merge(values))
        moving = {i: None for i, primal in enumerate(primals) if primal.perturbed}
        return outputs, (values, outputs, moving)

    def backward(saved: Any, cotangents: Any) -> tuple[Any, ...]:
        values, outputs, moving = saved
        given = [None if isinstance(c, SymbolicZero) else c for c in cotangents]
        wanted = [any(i in moving for i in own) for own in places]
        with entering(Scope()):
            found = pullback(merge(values), outputs, given, wanted)
        result: list[Any] = [None] * len(values)
        for own, cotangent in zip(places, found):
            for i, leaf in zip(own, jax.tree.leaves(cotangent)):
                result[i] = cast(to_device(leaf), values[i].dtype) if i in moving else None
        return tuple(result)

    function = jax.custom_vjp(lambda *values: compute(merge(values)))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*arrays)


class _Place(int):
    """The position of an array among those that `_split` found."""


def fallback(code: PythonCode) -> Lowering:
    """Return a lowering that runs Python code, between stages if its shapes cannot be told."""

    def pullback(inputs: Any, outputs: Any, cotangents: Any, wanted: Any) -> Any:
        if code.pullback is None:
            raise NotImplementedError("an Op that runs as Python code defines no gradient")
        return code.pullback(inputs, outputs[:-1], cotangents[:-1], wanted)

    def run(*values: Any) -> Any:
        inputs, scope = list(values), current_scope()
        if scope.eager:
            return pack(code.run(to_host(inputs)))
        direct = scope.table is not None
        layouts = code.layouts(inputs) if code.layouts else None
        if layouts is None and direct:
            raise NeedsValue()
        failures = _Failures()
        compute = partial(
            _call_back, code, layouts or _probe(code, inputs), failures if direct else None
        )
        *outputs, ticket = with_pullback(compute, pullback, inputs)
        scope.record(ticket == 0, Check(failures.claim, "{value}", shows_value=True), ticket)
        return pack(outputs)

    return Lowering(run, peek=EVERY_INPUT, eager=code.layouts is None, fallback=True)
