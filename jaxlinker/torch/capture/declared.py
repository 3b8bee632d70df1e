"""The axes that `compile` is told will vary."""

from collections.abc import Mapping, Sequence

import jax

from jaxlinker.linker.export.axes import open_axes
from jaxlinker.linker.export.trees import Leaf
from jaxlinker.torch.capture.export import SizeIndex
from jaxlinker.torch.run.arguments import FlatCall
from jaxlinker.torch.upstream import pytree

# Each is an array's label and an axis, so it holds for calls with other keywords too.
Declared = frozenset[tuple[str, int]]


def declared_axes(
    call: FlatCall, batch: bool | Sequence[int | str], named: Mapping[int | str, Mapping[int, str]]
) -> Declared:
    """Return what the keywords `symbolic_batch` and `symbolic_axes` say of the example's axes."""
    if not (batch or named):
        return Declared()
    positions = [i for i, dtype in enumerate(call.dtypes) if dtype is not None]
    marked = {i: Leaf(n, str(call.dtypes[i])) for n, i in enumerate(positions)}
    args, kwargs = call.spec.unflatten([marked.get(i) for i in range(len(call.leaves))])
    given = {key: pytree.tree_leaves(x) for key, x in kwargs.items()}
    trees = tuple(map(pytree.tree_leaves, args)), dict[str, object](given), ()
    arrays = [jax.ShapeDtypeStruct(call.leaves[i].shape, call.dtypes[i]) for i in positions]
    labels = list(map(call.label, positions))
    axes = open_axes(arrays, labels, (), trees, batch, named)
    return Declared((labels[n], axis) for n, axis in axes)


def declared_in(call: FlatCall, declared: Declared) -> list[SizeIndex]:
    """Return the sizes of a call that are declared, and long enough for an export to open."""
    arrays = [i for i, dtype in enumerate(call.dtypes) if dtype is not None and declared]
    return [
        (position, axis)
        for position in arrays
        for axis, n in enumerate(call.leaves[position].shape)
        if n > 1 and (call.label(position), axis) in declared
    ]
