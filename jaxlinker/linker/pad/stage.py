"""One stage, traced with symbolic sizes and compiled for a range of them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.linker import upstream
from jaxlinker.linker.compile import labels
from jaxlinker.linker.compile.placement import AutoMesh, on_platform_of, placed
from jaxlinker.linker.compile.signature import Frozen, Signature, abstract
from jaxlinker.linker.compile.stage import CompiledStage, OutputInfo, trace_stage
from jaxlinker.linker.compile.transfer import InputBuffer, aligned_zeros, input_buffers
from jaxlinker.linker.pad.buckets import Bucket, ShapeSpec, Sizes
from jaxlinker.linker.pad.constraints import Numbers, SizeConstraints
from jaxlinker.linker.pad.context import Dims, Unpaddable, varies
from jaxlinker.linker.pad.template import Template
from jaxlinker.linker.plan.stages import Stage, is_small
from jaxlinker.linker.trace import observe
from jaxlinker.linker.trace.formulas import Formulas
from jaxlinker.lowering.checks import PASSED, FailedCheck, failure_of
from jaxlinker.lowering.values import Value

# Larger buffers for padded arguments are not kept between calls.
_KEPT_BYTES = 1 << 23
# How many symbolic traces of one stage the disk knows of.
_REMEMBERED = 16
Regions = dict[int, tuple[slice, ...]]


class StageCall(NamedTuple):
    """What a stage is compiled for: a signature, and the values of its keyed inputs by position."""

    key: Signature
    keyed: dict[int, Frozen]

    def _is_sizes(self, position: int) -> bool:
        value = self.keyed[position].value
        return is_small(value) and value.dtype.kind in "iu" and value.dtype != np.uint64

    def split(self) -> tuple[Hashable, Numbers]:
        """Return all that calls must share to share a program, and the numbers that may differ."""
        shared: list[Hashable] = []
        numbers: list[int] = []
        for position, entry in enumerate(self.key):
            if position in self.keyed:
                is_sizes = self._is_sizes(position)
                shared.append((entry, None if is_sizes else self.keyed[position]))
                numbers += self.keyed[position].value.ravel().tolist() if is_sizes else []
            elif isinstance(entry[0], tuple):
                shared.append((tuple([n if n < 2 else 2 for n in entry[0]]), entry[1:]))
                numbers += entry[0]
            else:
                shared.append(entry)
        return tuple(shared), tuple(numbers)

    def with_numbers(self, numbers: Dims) -> tuple[Signature, dict[int, Dims]]:
        """The inverse of `split`. Return a signature, and the elements of the keyed sizes."""
        rest = iter(numbers)
        key = list(self.key)
        elements: dict[int, Dims] = {}
        for position, entry in enumerate(self.key):
            if position in self.keyed:
                if self._is_sizes(position):
                    elements[position] = [next(rest) for _ in range(math.prod(entry[0]))]
            elif isinstance(entry[0], tuple):
                key[position] = tuple(next(rest) for _ in entry[0]), *entry[1:]
        return tuple(key), elements

    def names(self, given: Sequence[Sequence[str | None]]) -> list[str | None]:
        """Return a name for each number of `split`, from those that each input has, if any."""
        names: list[str | None] = []
        for position, (entry, own) in enumerate(zip(self.key, given, strict=True)):
            if position in self.keyed:
                count = math.prod(entry[0]) if self._is_sizes(position) else 0
                names += own if own and entry[0] == () and count else [None] * count
            elif isinstance(entry[0], tuple):
                axes = zip(entry[0], own or [None] * len(entry[0]))
                names += [name if n > 1 else None for n, name in axes]
        return names


class SymbolicStage:
    """A stage's `Template`. `seen` holds the numbers of earlier calls, and last those of `call`.

    With the stage's `label`, what an earlier process has learnt from such a trace is taken from the
    disk. The trace itself is then made only for a program that is not there.
    """

    def __init__(
        self, stage: Stage, checks: bool, call: StageCall, seen: list[Numbers], label: str | None
    ) -> None:
        if AutoMesh.of(list(map(abstract, call.key))) is not None:
            raise Unpaddable("the arguments are spread over a mesh")
        self.stage, self.checks, self.call = stage, checks, call
        self.constraints = SizeConstraints.of(seen)
        self._example = sizes = [seen[-1][i] for i in self.constraints.free]
        label = labels.narrowed(label, call.split()[0], self.constraints)
        known: list[tuple[list[int], ShapeSpec]] = labels.recall(label) or []
        if found := [trace for trace in known if trace[1].admits(sizes)]:
            self._example, self.spec = found[0]
        else:
            self.spec = self._traced[0].spec
            labels.remember(label, [*known, (sizes, self.spec)][-_REMEMBERED:])
        self.label = labels.narrowed(label, self.spec)

    def trace(self, bucket: Bucket, inputs: Sequence[Value]) -> tuple[list[jax.Array], OutputInfo]:
        """Trace the program for a bucket. The last input holds the sizes."""
        template, info = self._traced
        if template.spec != self.spec:
            raise Unpaddable("the symbolic trace differs from that of an earlier process")
        return template(bucket, inputs[-1], *inputs[:-1]), info

    @cached_property
    def _traced(self) -> tuple[Template, OutputInfo]:
        call, constraints, infos = self.call, self.constraints, []

        def layouts(symbols: Dims) -> list[jax.ShapeDtypeStruct]:
            key = call.with_numbers(constraints.numbers(symbols))[0]
            return jax.tree.map(placed, list(map(abstract, key)))

        def traced(symbols: Dims, *inputs: Value) -> list[jax.Array]:
            values = list(inputs)
            for position, frozen in call.keyed.items():
                values[position] = frozen.value
            for position, elements in call.with_numbers(constraints.numbers(symbols))[1].items():
                if any(map(varies, elements)):
                    values[position] = _of_sizes(elements, values[position])
            results, info = trace_stage(self.stage, (), self.checks, values)
            infos.append(info)
            return results

        with on_platform_of(list(map(abstract, call.key))), jax.core.eval_context():
            template = Template(traced, layouts, self._example)
        if infos[-1].structure != jax.tree.structure([0] * len(self.stage.outputs)):
            raise Unpaddable("a result is a list or a sparse matrix")
        return template, infos[-1]


def _of_sizes(elements: Dims, like: np.ndarray) -> jax.Array:
    """Return symbolic sizes as a traced array whose formulas are known."""
    value = jnp.stack([jnp.asarray(n, like.dtype) for n in elements]).reshape(like.shape)
    observer = cast(Formulas, observe.current.get())  # That of the `Template`.
    return observer.assume(value, np.array(elements, object).reshape(like.shape))


class TrueRegions(NamedTuple):
    """Where the true elements lie in a program's padded arguments and results, for some sizes."""

    sizes: np.ndarray
    arguments: Regions
    results: list[tuple[int, tuple[slice, ...]]]


class PaddedStage(CompiledStage):
    """The executable of a symbolic stage for one bucket. Its last argument holds the sizes.

    Arguments are padded and results are cut in NumPy, since JAX would compile that for each size.
    """

    def __init__(self, symbolic: SymbolicStage, bucket: Bucket, to_numpy: bool) -> None:
        self.spec = spec = symbolic.spec
        key, leaf = list(symbolic.call.key), 0
        self.leaves: dict[int, int] = {}
        self.padded: dict[int, jax.ShapeDtypeStruct] = {}
        for position, entry in enumerate(symbolic.call.key):
            if isinstance(entry[0], tuple) and str in map(type, spec.inputs[leaf]):
                [shape] = spec.padded([spec.inputs[leaf]], bucket)
                is_plain = not any(entry[2:])  # Neither weakly typed nor committed to a device.
                key[position] = (shape, entry[1]) if is_plain else (shape, *entry[1:])
                self.leaves[position], self.padded[position] = leaf, abstract(key[position])
            leaf += len(jax.tree.leaves(abstract(entry)))
        key.append(((len(symbolic.constraints.free),), np.dtype("int64")))

        trace, label = partial(symbolic.trace, bucket), labels.narrowed(symbolic.label, bucket)
        super().__init__(symbolic.stage, trace, tuple(key), to_numpy, label)
        self._spare: list[tuple[list[InputBuffer], Regions]] = []
        self.viewed = [position for position in self.viewed if position not in self.padded]
        self.keeps = sum(x.size * x.dtype.itemsize for x in self.padded.values()) <= _KEPT_BYTES

    def regions(self, sizes: Sizes) -> TrueRegions:
        spec = self.spec
        shapes = spec.shapes([spec.inputs[leaf] for leaf in self.leaves.values()], sizes)
        cut = [i for i, shape in enumerate(spec.outputs) if str in map(type, shape)]
        results = spec.shapes([spec.outputs[i] for i in cut], sizes)
        return TrueRegions(
            np.array(sizes, "int64"),
            {position: tuple(map(slice, shape)) for position, shape in zip(self.leaves, shapes)},
            [(i, tuple(map(slice, shape))) for i, shape in zip(cut, results)],
        )

    def _new_buffers(self) -> list[InputBuffer]:
        buffers = input_buffers(self.buffered | self.padded if self.on_cpu else {}, self.sharding)
        for position in self.padded.keys() - {buffer[0] for buffer in buffers}:
            host = aligned_zeros(self.padded[position].shape, self.padded[position].dtype)
            buffers.append((position, host, host))
        return buffers

    def run_padded(self, true: TrueRegions, values: Sequence[Value]) -> list[Value]:
        """Compute the stage's outputs, in their true shapes."""
        sizes, regions, results = true
        try:
            buffers, written = self._spare.pop()
        except IndexError:
            buffers, written = self._new_buffers(), regions
        arguments = [*values, sizes]
        if written is not regions:  # A call of other sizes has left data in the padding.
            for position, host, _ in buffers:
                host[written.get(position, ...)] = 0
        for position in self.viewed:
            arguments[position] = np.asarray(arguments[position])
        for position, host, device in buffers:
            host[regions.get(position, ...)] = arguments[position]
            arguments[position] = device
        outputs = self._finished(arguments)
        for i, region in results:
            if self.packing is not None:
                outputs[i] = np.ascontiguousarray(outputs[i][region])
            else:
                outputs[i] = upstream.placed_like(outputs[i], np.asarray(outputs[i])[region])
        if self.keeps:
            self._spare.append((buffers, regions))
        if self.has_status and (status := np.asarray(outputs.pop()).item()) != PASSED:
            raise failure_of(status, [self._in_numbers(check, sizes) for check in self.table])
        return outputs

    def _in_numbers(self, check: FailedCheck, sizes: np.ndarray) -> FailedCheck:
        fill_in = partial(self.spec.in_numbers, sizes=sizes.tolist())
        return replace(check, message=fill_in(check.message), where=fill_in(check.where))
