"""A function traced once with symbolic sizes, from which programs for ranges of sizes are made."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array

from jaxlinker.linker import upstream
from jaxlinker.linker.pad.buckets import PREFIX, Bucket, Sizes
from jaxlinker.linker.pad.context import Dims, Padder, Unpaddable
from jaxlinker.linker.pad.evaluate import SymbolicJaxpr
from jaxlinker.linker.pad.guards import Guards
from jaxlinker.linker.plan.program import Step
from jaxlinker.linker.plan.revise import Revise
from jaxlinker.linker.trace.formulas import Formulas
from jaxlinker.linker.trace.observe import observing
from jaxlinker.lowering.scope import Signal

__all__ = ["Template", "Unpaddable", "padded", "template_for"]
Layouts = Callable[[Dims], Sequence[jax.ShapeDtypeStruct]]


class _FirstError(Formulas):
    """Keeps the first error of a step, which a branch's lowering would turn into a run-time check.

    That would be wrong if only the symbolic sizes cause it.
    """

    error: Exception | None = None

    @contextmanager
    def inside(self, step: Step) -> Iterator[None]:
        try:
            yield
        except (Signal, Revise):
            raise
        except Exception as error:
            self.error = self.error or error
            raise


class Template:
    """The trace of ``function(symbols, *arrays)``, for arrays like ``layouts(symbols)``.

    There is one symbol for each of `example`. Wherever Python compares sizes, the example decides,
    and `spec` records that the trace holds only where the answer is the same. Raises `Unpaddable`
    if the function cannot be traced so.
    """

    def __init__(self, function: Callable[..., object], layouts: Layouts, example: Sizes) -> None:
        substitutions = [f"{PREFIX}{i}" for i in range(len(example))]
        while True:
            guards, error = Guards(example, substitutions), None
            try:
                self._trace(function, layouts, guards)
            except Exception as caught:  # If the true sizes cause it, the exact trace raises it.
                error = caught
            if guards.refined is None:
                break
            substitutions = guards.refined
        if error is not None:
            raise Unpaddable(_reason(error)) from error

    def _trace(self, function: Callable[..., object], layouts: Layouts, guards: Guards) -> None:
        first = _FirstError()
        with guards.symbols() as symbols, observing(first), jax.disable_jit(False):
            given = layouts(symbols)
            trace = jax.make_jaxpr(lambda *xs: function(symbols, *xs), return_shape=True)
            closed, results = trace(*given)
            self._jaxpr = jaxpr = SymbolicJaxpr(closed)
        if first.error is not None:
            raise first.error
        self.structure = jax.tree.structure(results)
        self.spec = replace(
            jaxpr.spec(), not_negative=tuple(guards.not_negative), not_zero=tuple(guards.not_zero)
        )

    def __call__(self, bucket: Bucket, sizes: Array, *arrays: Array) -> Any:
        """Trace the function on arrays that are padded with zeros, and return padded results.

        `sizes` is a traced vector that `spec` admits and whose lengths fit `bucket`. The padding
        of the results may hold anything. Raises `Unpaddable` if a primitive has no rule.
        """
        jaxpr = self._jaxpr
        padder = Padder(dict(zip(jaxpr.lengths, bucket)), list(sizes))
        leaves = _underivable(jax.tree.leaves(arrays))
        padder.zeroed.update((id(x), x) for x in leaves)
        results = jaxpr.evaluate(padder, "", jaxpr.closed, *leaves)
        weak = [y.weak_type for y in jaxpr.closed.out_avals]  # A later stage promotes by it.
        return jax.tree.unflatten(self.structure, map(upstream.with_weakness, results, weak))


@jax.custom_jvp
def _underivable(arrays: list[Array]) -> list[Array]:
    return arrays


@_underivable.defjvp
def _refuse_derivative(primals: object, tangents: object) -> NoReturn:
    raise TypeError("padding would leak into this derivative: pad jax.grad(f), and not f")


def _reason(error: Exception) -> str:
    if not isinstance(error, Revise):
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        first, *rest = text.split("\n")
        nodes = [line.strip() for line in rest if line.lstrip().startswith("in node")]
        return " ".join([f"tracing with symbolic sizes fails ({first})", *nodes[:1]])
    if error.step is None:
        return "the shape of a masked value is needed"
    cause = "a size follows from the others by no formula" if error.cause is None else "it fails"
    return f"with symbolic sizes {cause}, in node {error.step.node.op}"


def template_for(
    function: Callable[..., object],
    arrays: Sequence[Array | np.ndarray],
    axes: Sequence[Collection[int]],
) -> Template:
    """Trace ``function(*arrays)`` for any lengths of the axes ``axes[i]`` of ``arrays[i]``.

    Axes of equal length in `arrays` stay equal. The function may call ``StatefulGraph.trace``, and
    return the status of its scope. For gradients, let the function take them: the padded one
    refuses to be differentiated. With ``template = template_for(...)``, for new arrays::

        spec = template.spec
        sizes = spec.sizes_of([x.shape for x in arrays])  # None if it needs another template.
        bucket = spec.bucket(sizes, programs)  # A key of `programs`, if one will do.
        program = programs.setdefault(bucket, jax.jit(partial(template, bucket)))
        results = program(np.array(sizes), *padded(arrays, spec.padded(spec.inputs, bucket)))

    The results' true shapes are ``spec.shapes(spec.outputs, sizes)``, and
    ``spec.in_numbers`` puts the true sizes into the message of a failed check. Both this function
    and the tracing of the program raise `Unpaddable` where the arrays need an exact program.
    """
    sources = {x.shape[i]: (k, i) for k, (x, own) in enumerate(zip(arrays, axes)) for i in own}
    example = list(sources)

    def layouts(symbols: Dims) -> list[jax.ShapeDtypeStruct]:
        symbol = dict(zip(example, symbols))
        return [
            jax.ShapeDtypeStruct(
                [symbol[n] if i in own else n for i, n in enumerate(x.shape)], x.dtype
            )
            for x, own in zip(arrays, axes, strict=True)
        ]

    template = Template(lambda _, *xs: function(*xs), layouts, example)
    template.spec = replace(template.spec, sources=tuple(sources.values()))
    return template


def padded(arrays: Sequence[np.ndarray], shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Return arrays with zeros after each axis, up to these shapes."""
    results = [np.zeros(shape, x.dtype) for x, shape in zip(arrays, shapes, strict=True)]
    for x, result in zip(arrays, results):
        result[tuple(map(slice, x.shape))] = x
    return results
