"""The padded form of a file's program, which lets a loaded function compile once for many sizes."""

from dataclasses import replace
from typing import Any

import jax
from jax.export import Exported
from jax.extend.core import ClosedJaxpr

from jaxlinker.linker.pad.buckets import PREFIX, ShapeSpec
from jaxlinker.linker.pad.context import Padder, shape_of
from jaxlinker.linker.pad.evaluate import SymbolicJaxpr


class PaddedForm:
    """Pads the very jaxpr of the exact program, so that both hold for the same sizes.

    Each of its symbols must be the length of some argument's axis.
    """

    def __init__(self, closed: ClosedJaxpr) -> None:
        self._jaxpr = SymbolicJaxpr(closed)
        spec = self._jaxpr.spec()
        places = {n: (i, axis) for i, own in enumerate(spec.inputs) for axis, n in enumerate(own)}
        sources: list[tuple[int, int]] = []
        while (symbol := f"{PREFIX}{len(sources)}") in places:
            sources.append(places[symbol])
        self.spec = replace(spec, sources=tuple(sources))

    def export(self, exact: Exported) -> Exported:
        """Return the program that `pad.exported` calls, for the platforms of the `exact` one."""
        jaxpr, count = self._jaxpr, len(self._jaxpr.lengths)
        symbols = jax.export.symbolic_shape(", ".join(f"capacity_{i}" for i in range(count)))
        capacities = dict(zip(jaxpr.lengths, symbols))

        @jax.jit
        def padded(sizes: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            return jaxpr.evaluate(
                Padder(capacities, list(sizes)), "", jaxpr.closed, *arrays[count:]
            )

        shapes = [[capacities.get(n, n) for n in shape_of(x)] for x in jaxpr.closed.jaxpr.invars]
        checks = exact.disabled_safety_checks
        return jax.export.export(padded, platforms=exact.platforms, disabled_checks=checks)(
            jax.ShapeDtypeStruct((len(self.spec.sources),), "int64"),
            *(jax.ShapeDtypeStruct((n, 0), bool) for n in symbols),
            *(jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, exact.in_avals)),
        )


def loaded_spec(entry: dict[str, Any]) -> ShapeSpec:
    """Return the `ShapeSpec` whose fields a header holds."""

    def frozen(value: object) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return ShapeSpec(**{name: frozen(value) for name, value in entry.items()})
