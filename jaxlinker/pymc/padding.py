"""Padding the data of `sample_many`, so that one program serves a range of their lengths."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from jaxlinker.linker.pad.template import Template, Unpaddable, template_for
from jaxlinker.pymc.graphs import Binding
from jaxlinker.pymc.reference import Data
from jaxlinker.pytensor.values import is_dense

# A fit takes some 100,000 gradients. Over those, padding of this many elements costs a fraction of
# a compilation's time.
SLACK = 1 << 13


def with_padding(exact: Binding, data: Data, axes: Collection[tuple[str, int]]) -> Binding:
    """Leave open the lengths of the named axes. A length of 0 or 1 broadcasts, and stays exact."""
    arguments, padded_lengths = {}, {}
    for variable in exact.arguments:
        lengths = data[variable].shape
        own = [i for i, n in enumerate(lengths) if (variable.name, i) in axes and n > 1]
        arguments[variable] = tuple(None if i in own else n for i, n in enumerate(lengths))
        padded_lengths.update({lengths[i]: (variable, i) for i in own})
    integers = {v: int(x) for v, x in data.items() if v not in arguments and is_dense(v.type)}
    tied = {v: padded_lengths[n] for v, n in integers.items() if n in padded_lengths}
    return Binding(arguments, tied)


def _padded_axes(binding: Binding) -> list[list[int]]:
    return [[i for i, n in enumerate(shape) if n is None] for shape in binding.arguments.values()]


def equal_lengths(binding: Binding, data: Data) -> list[int]:
    """Describe which padded lengths and tied integers are equal, as a trace assumes them to be."""
    arrays = zip(binding.arguments, _padded_axes(binding))
    lengths = [data[v].shape[i] for v, axes in arrays for i in axes]
    lengths += [int(data[v]) for v in binding.tied]
    return [lengths.index(n) for n in lengths]


def find_template(
    templates: list[Template],
    function: Callable[..., object],
    binding: Binding,
    inputs: Sequence[np.ndarray],
) -> tuple[Template, list[int]]:
    """Return a symbolic trace that holds for a position and the arguments, and their sizes.

    It is one of `templates`, or else is added to them.
    """
    shapes = [x.shape for x in inputs]
    for template in templates:
        if (sizes := template.spec.sizes_of(shapes)) is not None:
            return template, sizes
    template = template_for(function, inputs, [(), *_padded_axes(binding)])
    if (sizes := template.spec.sizes_of(shapes)) is None:
        raise Unpaddable("a length in between is 0 or 1")
    templates.append(template)
    return template, sizes
