"""Tracing a graph whose inputs are sharded over explicit axes, as ``jax.make_mesh`` makes them.

There JAX refuses a gather, a product or a reshape whose result could be sharded in several ways,
and a graph does not say which is meant. So it is traced with automatic axes, which XLA decides.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import cast

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, use_abstract_mesh

from jaxlinker.lowering.scope import current_scope
from jaxlinker.lowering.values import Value


def on_automatic_axes(
    compute: Callable[[Sequence[Value]], list[Value]],
    values: Sequence[Value],
    updates: Mapping[int, int],
) -> list[Value]:
    """Return ``compute(values)``. `updates` maps an output to the input whose new value it is.

    Such an output is sharded as that input is, and any other as `_spec_for` says.
    """
    arrays = [x for x in jax.tree.leaves(list(values)) if isinstance(x, jax.Array)]
    # Under ``jax.vmap`` the sharded axis may be hidden, so the mesh alone decides.
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    if (mesh := next((m for m in meshes if m.explicit_axes), None)) is None:
        return compute(values)
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    statuses = current_scope().statuses
    earlier = len(statuses)
    with use_abstract_mesh(automatic):
        outputs = compute(jax.tree.map(lambda x: _inward(x, automatic), list(values)))

    def outward(tree: Value, sources: list[jax.Array]) -> Value:
        return jax.tree.map(
            lambda y: jax.reshard(y, NamedSharding(mesh, _spec_for(y, sources))), tree
        )

    own = {i: jax.tree.leaves(values[at]) for i, at in updates.items()}
    with use_abstract_mesh(mesh):
        statuses[earlier:] = outward(statuses[earlier:], [])
        return [outward(y, own.get(i, arrays)) for i, y in enumerate(outputs)]


def _spec(x: jax.Array) -> tuple[object, ...]:
    """Return the explicit mesh axes for each axis of an array."""
    return tuple(jax.typeof(x).sharding.spec)


def _inward(x: Value, automatic: AbstractMesh) -> Value:
    if not (isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes):
        return x
    if isinstance(x, jax.core.Tracer):
        return jax.reshard(x, NamedSharding(automatic, PartitionSpec()))
    with jax.core.eval_context():  # It stays concrete, since it may decide a shape.
        given = cast(NamedSharding, x.sharding)
        mesh = given.mesh.update(axis_types=automatic.axis_types)
        return jax.device_put(x, given.update(mesh=mesh))


def _spec_for(y: jax.Array, sources: list[jax.Array]) -> PartitionSpec:
    """Follow the first source that is sharded along leading axes of the same lengths.

    That is usually the batch. Any choice gives the same values.
    """
    specs = [
        _spec(x)[: len(list(takewhile(lambda pair: pair[0] == pair[1], zip(x.shape, y.shape))))]
        for x in sources
    ]
    return PartitionSpec(*next(filter(any, specs), ()))
