"""Loops that serve a range of lengths of a model's data."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial

import cachetools
import jax
import numpy as np
from jax import Array

from jaxlinker.linker.pad.buckets import Bucket
from jaxlinker.linker.pad.template import Template, Unpaddable, padded, template_for
from jaxlinker.pytensor.sampling import kept, series, turns
from jaxlinker.pytensor.sampling.turns import Loop, NoJaxGradient, Turn

# A fit takes some 100,000 turns. Over those, padding of this many elements costs a fraction of a
# compilation's time, and with more than the most elements an exact program soon repays its own.
_SLACK, _MOST = 1 << 13, 1 << 18
_logger = logging.getLogger("jaxlinker")


class Range:
    """One turn, traced with open lengths. `key` tells it from others in any process.

    `function` takes a point and the data, and is None if a loop cannot hold the graph.
    """

    def __init__(self, key: str | None, function: Callable[..., Turn] | None) -> None:
        self._key, self._function = key, function
        self._templates: list[Template] = []

    def loop(
        self, start: np.ndarray, data: Sequence[np.ndarray], axes: Sequence[Sequence[int]]
    ) -> tuple[Loop, list[np.ndarray]] | None:
        """Return a loop with the true shapes of its parts, and its arguments, or else None."""
        if self._function is None:
            return None
        try:
            template, sizes = self._template(self._function, [start, *data], [(), *axes])
            spec = template.spec
            bucket = spec.bucket(sizes, slack=_SLACK)  # They depend on no earlier fit.
            if spec.work(bucket) > _MOST:
                return None
            values = [np.array(sizes), *padded(data, spec.padded(spec.inputs[1:], bucket))]
            key, function = kept.key_of(self._key, spec, bucket), partial(_turn, template, bucket)
            loop = series.once(
                (template, bucket),
                lambda: turns.recall_loop(key) or turns.start_loop(key, function, start, values),
            )
        except Unpaddable as error:
            if isinstance(error.__cause__, NoJaxGradient):
                raise error.__cause__ from None
            _logger.debug("each length of the data needs its own program", exc_info=True)
            self._function = None
            return None
        shapes = Turn(*jax.tree.unflatten(template.structure, range(len(spec.outputs)))).parts
        return Loop(loop.code, spec.shapes([spec.outputs[i] for i in shapes], sizes)), values

    def _template(
        self,
        function: Callable[..., Turn],
        arrays: Sequence[np.ndarray],
        axes: Sequence[Sequence[int]],
    ) -> tuple[Template, list[int]]:
        shapes = [x.shape for x in arrays]
        for template in self._templates:
            if (sizes := template.spec.sizes_of(shapes)) is not None:
                return template, sizes
        with turns.tracing():
            template = template_for(function, arrays, axes)
        if (sizes := template.spec.sizes_of(shapes)) is None:
            raise Unpaddable("a length in between is 0 or 1")
        self._templates.append(template)
        return template, sizes


def _turn(template: Template, bucket: Bucket, point: Array, sizes: Array, *data: Array) -> Turn:
    return template(bucket, sizes, point, *data)


recent: cachetools.LRUCache[str, Range] = cachetools.LRUCache(16)


def range_for(key: str | None, make: Callable[[], Callable[..., Turn] | None]) -> Range:
    """Return the range that an earlier fit has left under `key`, or a new one of ``make()``."""
    if key is None:
        return Range(None, make())
    if key not in recent:
        recent[key] = Range(key, make())
    return recent[key]
