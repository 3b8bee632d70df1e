"""Padding a call of a program from ``jax.export``, which has no jaxpr to apply the rules to.

A file holds the result of applying them, as a second program whose capacities are symbolic.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax.numpy as jnp
from jax import Array
from jax.export import Exported
from jax.extend.core import JaxprEqn

from jaxlinker.linker.pad.buckets import ShapeSpec
from jaxlinker.linker.pad.context import Dims, RuleContext, Unpaddable, shape_of, varies

# For an exact program, its padded form or the reason why it has none. That form takes a vector of
# the true sizes, an array of the shape ``(capacity, 0)`` for each length, and the padded arguments.
PADDED_FORMS: WeakKeyDictionary[Exported, tuple[ShapeSpec, Exported] | str] = WeakKeyDictionary()


@dataclass(frozen=True)
class ExportedCall:
    """A call of a program with a padded `form`. Its sizes and lengths are the caller's."""

    spec: ShapeSpec
    form: Exported
    sizes: Dims
    lengths: Dims

    @classmethod
    def of(cls, equation: JaxprEqn) -> ExportedCall | None:
        """Return None unless an equation is such a call, on arrays whose shapes vary."""
        shapes: list[Any] = list(map(shape_of, equation.invars))
        if equation.primitive.name != "call_exported" or not any(map(varies, sum(shapes, ()))):
            return None
        found = PADDED_FORMS.get(equation.params["exported"])
        if isinstance(found, str):
            raise Unpaddable(found)
        if found is None:
            return None
        spec, form = found
        sizes = spec.read(shapes)
        return cls(spec, form, sizes, spec.measure(sizes))

    def work(self) -> Iterator[tuple[Dims, float]]:
        """Yield the shapes that the program loops over, each with the cost of one element."""
        return (([self.lengths[i] for i in axes], cost) for cost, axes in self.spec.terms)

    def padded(self, ctx: RuleContext, operands: Sequence[Array]) -> list[Array]:
        """Call the padded form."""
        capacities = ctx.padder.padded_shape(self.lengths)
        if 0 in capacities:
            raise ctx.refusal("has no padded form where an array is empty")
        sizes = jnp.stack([jnp.asarray(ctx.padder.true(n), "int64") for n in self.sizes])
        return self.form.call(sizes, *(jnp.zeros((n, 0), bool) for n in capacities), *operands)
