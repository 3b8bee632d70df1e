"""The lowering of Scan.

PyTensor gives each recurrent output a buffer that starts with its initial rows, and reads and
writes that by position. Here a step carries only the window of rows that its taps can reach, and
the buffers are put together afterwards. A buffer that is too short for all rows keeps the last
ones, and one that is too long ends in zeros.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from pytensor.graph import Apply
from pytensor.scalar import basic as ps
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise

from jaxlinker.lowering import control, loops, masked
from jaxlinker.lowering.control import truth
from jaxlinker.lowering.registry import EVERY_INPUT, Link, Linked, Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import (
    NeedsValue,
    as_size,
    current_scope,
    current_step,
    is_concrete,
    read_size,
    require,
)
from jaxlinker.lowering.values import Array, Value, canonical, cast, is_known, is_traced, namespace

# A window of up to this many rows is a list, whose rows XLA can keep in registers.
_MAX_LISTED_ROWS = 8

Rows = list[Array] | Array
# The windows of the mit-mot buffers, those of the other recurrent outputs, and untraced states.
Carry = tuple[list[Rows], list[Rows], list[Value]]


def _window(rows: Array) -> Rows:
    return [rows[i] for i in range(len(rows))] if len(rows) <= _MAX_LISTED_ROWS else rows


def _appended(window: Rows, row: Array) -> Rows:
    return [*window, row] if isinstance(window, list) else jnp.concatenate([window, row[None]])


def _written(window: Rows, position: int, row: Array) -> Rows:
    if isinstance(window, list):
        return [*window[:position], row, *window[position + 1 :]]
    return lax.dynamic_update_index_in_dim(window, row, position, 0)


def _as_row(value: Array, buffer: Array) -> Array:
    """Return a step's result as it would be after ``buffer[i] = value``."""
    shape = buffer.shape[1:]
    if any(n not in (1, m) for n, m in zip(value.shape, shape)):
        raise ValueError(
            f"a step returned shape {value.shape} for a state that started with shape {shape}"
        )
    return namespace(value).broadcast_to(cast(value, buffer.dtype), shape)


def is_arithmetic(nodes: Iterable[Apply]) -> bool:
    """Whether nodes only add and multiply."""
    cheap = ps.Add | ps.Sub | ps.Mul | ps.Neg | ps.Sqr
    return all(isinstance(n.op, Elemwise) and isinstance(n.op.scalar_op, cheap) for n in nodes)


class _ScanCall:
    """A Scan with the values of its inputs."""

    def __init__(self, op: Scan, node: Apply, body: Linked, inputs: list[Value]) -> None:
        self.op, self.node, self.body, self.inputs = op, node, body, inputs
        info = op.info
        self.sequences = op.outer_seqs(inputs)
        # Gradients make mit-mot buffers, which a step both reads and writes at several taps.
        self.mit_mots = op.outer_mitmot(inputs)
        self.reaches = [
            max(*read, *written) - min(read)
            for read, written in zip(info.mit_mot_in_slices, info.mit_mot_out_slices)
        ]
        self.states = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
        self.taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
        self.initial_rows = [buffer[: -min(taps)] for buffer, taps in zip(self.states, self.taps)]
        for initial, taps in zip(self.initial_rows, self.taps):
            if len(initial) < -min(taps):
                raise ValueError(f"taps {taps} need {-min(taps)} initial rows, got {len(initial)}")
        self.init: Carry = (
            [_window(buffer[:reach]) for buffer, reach in zip(self.mit_mots, self.reaches)],
            [_window(initial) for initial in self.initial_rows],
            op.outer_untraced_sit_sot(inputs),
        )
        self.initial_rows += [None] * info.n_nit_sot
        self.sizes = [*(x.shape[0] for x in self.states), *map(as_size, op.outer_nitsot(inputs))]

    def step(self, carry: Carry, xs: Sequence[Array]) -> tuple[Carry, list[Value]]:
        """Run one step. Return the carry, and each buffer's finished row, then a stop flag."""
        op, info = self.op, self.op.info
        spans, windows, untraced = carry
        spans = list(map(_appended, spans, xs[info.n_seqs :]))
        arguments = [
            *xs[: info.n_seqs],
            *(s[t - min(taps)] for s, taps in zip(spans, info.mit_mot_in_slices) for t in taps),
            *(window[t] for window, taps in zip(windows, self.taps) for t in taps),
            *untraced,
            *op.outer_non_seqs(self.inputs),
        ]
        # If the steps are traced one by one, a carried counter stays known and can decide shapes.
        results = (
            self.body(*arguments) if is_concrete() else self.body.trace(arguments, keep_known=True)
        )
        for i, values in enumerate(op.inner_mitmot_outs_grouped(results)):
            for tap, value in zip(info.mit_mot_out_slices[i], values):
                row = _as_row(value, self.mit_mots[i])
                spans[i] = _written(spans[i], tap - min(info.mit_mot_in_slices[i]), row)
        new = [*op.inner_mitsot_outs(results), *op.inner_sitsot_outs(results)]
        rows = list(map(_as_row, new, self.states))
        carry = (
            [span[1:] for span in spans],
            [_appended(window[1:], row) for window, row in zip(windows, rows)],
            loops.same_shapes(untraced, op.inner_untraced_sit_sot_outs(results)),
        )
        stop = truth(results[-1]) if info.as_while else np.False_
        return carry, [*(span[0] for span in spans), *rows, *op.inner_nitsot_outs(results), stop]

    def without_steps(self) -> list[Value]:
        op = self.op
        mapped = op.outer_nitsot_outs(self.node.outputs)
        shapes = [tuple(n or 0 for n in y.type.shape[1:]) for y in mapped]
        if any(None in y.type.shape[1:] for y in mapped):
            shapes = self._mapped_shapes() or shapes
        empty = [jnp.zeros((0, *shape), canonical(y.dtype)) for y, shape in zip(mapped, shapes)]
        return [*self.mit_mots, *self.states, *empty, *self.init[-1]]

    def _mapped_shapes(self) -> list[tuple[int, ...]] | None:
        """Return the shapes that a step would give its mapped outputs, if one can be traced."""

        def first_step() -> list[Array]:
            xs = [jnp.zeros(x.shape[1:], x.dtype) for x in (*self.sequences, *self.mit_mots)]
            return self.step(self.init, xs)[1][len(self.mit_mots) + len(self.states) : -1]

        try:
            return [y.shape for y in control.eval_shape(first_step)]
        except Exception:  # The body never runs, so its errors are not the loop's.
            return None

    def fixed_length(self, n: int) -> list[Value]:
        """Run a number of steps that is known at compile time."""
        k = len(self.mit_mots)
        incoming = [buffer[reach:] for buffer, reach in zip(self.mit_mots, self.reaches)]
        sequences = [x[:n] for x in (*self.sequences, *incoming)]
        # Where a buffer is no longer than its window, the carry holds all that is asked for.
        kept = [
            0 if initial is not None and size == len(initial) else size
            for initial, size in zip(self.initial_rows, self.sizes)
        ]
        step = self.step
        in_callers_trace = not (current_scope().direct or is_concrete())
        if in_callers_trace and is_arithmetic(self.op.fgraph.apply_nodes):
            # Under ``jax.grad``, recomputing so cheap a step beats storing its intermediates.
            step = jax.checkpoint(step, prevent_cse=False)
        (spans, windows, untraced), ys = loops.scan_tails(
            step, self.init, sequences, n, [*[n] * k, *kept, 0]
        )
        mit_mots = [
            jnp.concatenate([done, jnp.asarray(span).reshape(len(span), *done.shape[1:]), rest[n:]])
            if len(span)
            else jnp.concatenate([done, rest[n:]])
            for done, span, rest in zip(ys, spans, incoming)
        ]
        buffers = list(map(loops.last_rows, self.initial_rows, ys[k:], self.sizes))
        for i, window in enumerate(windows):
            if not kept[i]:
                buffers[i] = jnp.stack(window) if isinstance(window, list) else window
        return [*mit_mots, *buffers, *untraced]

    def open_ended(self, n: int | jax.Array) -> list[Value]:
        """Run until the condition holds, or for a number of steps that is traced."""

        def run() -> tuple[Carry, list[Value], Any]:
            return loops.scan_until(
                self.step, self.init, self.sequences, n, self.initial_rows, self.sizes
            )

        offsets = [0 if initial is None else len(initial) for initial in self.initial_rows]
        least = int(is_known(n))  # A known `n` is not zero here, so one step at least runs.
        varying = [
            i
            for i, (offset, size) in enumerate(zip(offsets, self.sizes))
            if size > offset + least and (self.op.info.as_while or not offset)
        ]
        staged = varying and not (current_step().may_mask or is_concrete())
        steps = read_size(lambda *_: run()[-1], *self.inputs) if staged else None
        (_, _, untraced), buffers, count = run()
        taken = count if steps is None else steps
        for i in varying:
            # Zeros that would have followed all `n` steps stay.
            spare = max(self.sizes[i] - offsets[i] - int(n), 0) if is_known(n) else 0
            length = offsets[i] + taken + spare
            if is_traced(length):
                buffers[i] = masked.select(buffers[i], jnp.arange(self.sizes[i]) < length, 0)
            else:
                buffers[i] = buffers[i][: int(length)]
        return [*buffers, *untraced]


@jax_funcify.register(Scan)
def lower_scan(op: Scan, node: Apply, link: Link) -> Lowering:
    info = op.info
    if info.as_while and info.n_mit_mot:
        return NotImplemented  # Nothing in PyTensor builds one.
    body = link(op.fgraph.inputs, op.fgraph.outputs)

    def scan(*inputs: Value) -> Value:
        n = as_size(inputs[0])
        n = cast(n, "int64") if is_traced(n) else n
        require(n >= 0, IndexError, "Scan was asked to run for {value} steps", n)
        run = _ScanCall(op, node, body, list(inputs))
        for i, x in enumerate(run.sequences):
            message = f"sequence {i} has shape {x.shape}, too short for {{value}} steps"
            require(n <= x.shape[0], ValueError, message, n)
        if is_traced(n):
            if info.n_mit_mot or 0 in (*run.sizes, *(x.shape[0] for x in run.sequences)):
                raise NeedsValue([0], "it decides the number of steps")
        elif n == 0:
            return pack(run.without_steps())
        elif not info.as_while:
            return pack(run.fixed_length(n))
        return pack(run.open_ended(n))

    origins = op.get_oinp_iinp_iout_oout_mappings()["outer_inp_from_inner_inp"]
    return Lowering(
        scan,
        static=op.outer_nitsot(list(range(len(node.inputs)))),
        peek=EVERY_INPUT,
        wanted={0, *(origins[position] for position in body.wanted)},
        eager=body.eager,
    )
