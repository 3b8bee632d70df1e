"""Which devices a stage is compiled for, given where its arguments lie."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxlinker.numerics.cpu.device import on_cpu


def runs_on_cpu(layouts: Any) -> bool:
    """Whether arguments like these are computed on by one CPU device."""
    devices = {d for x in jax.tree.leaves(layouts) if x.sharding for d in x.sharding.device_set}
    if devices:
        return len(devices) == 1 and devices.pop().platform == "cpu"
    return on_cpu() and jax.sharding.get_abstract_mesh().empty


def placed(layout: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    """Return a stand-in for an array with another sharding."""
    return jax.ShapeDtypeStruct(
        layout.shape, layout.dtype, weak_type=layout.weak_type, sharding=sharding
    )


class Home(NamedTuple):
    """The CPU device on which JAX would leave a call's results, and whether they must stay."""

    sharding: jax.sharding.Sharding
    committed: bool

    @classmethod
    def of(cls, layouts: Any) -> Home:
        given = [d for x in jax.tree.leaves(layouts) if x.sharding for d in x.sharding.device_set]
        with jax.core.eval_context():
            return cls(jax.device_put(0, *given[:1]).sharding, bool(given))


class Spread:
    """The mesh of a call's arguments, with the choice of every other sharding left to XLA.

    On explicit axes, which ``jax.make_mesh`` makes by default, JAX refuses a gather or a product
    whose result could be sharded in several ways. So arrays change to the same mesh with automatic
    axes on their way in, and change back on their way out. No data moves for that.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.given = mesh
        self.mesh = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())

    @classmethod
    def of(cls, layouts: Any) -> Spread | None:
        """Return the spread of some arguments, or of ``jax.set_mesh``, if there is a mesh."""
        for x in jax.tree.leaves(layouts):
            if isinstance(x.sharding, NamedSharding) and isinstance(
                x.sharding.mesh, jax.sharding.Mesh
            ):
                return cls(x.sharding.mesh)
        with jax.core.eval_context():
            mesh = jax.sharding.get_mesh()
        return cls(mesh) if isinstance(mesh, Mesh) and not mesh.empty else None

    def layout(self, x: Any) -> jax.ShapeDtypeStruct:
        """Return an argument's stand-in. One that lies nowhere goes whole to every device."""
        if isinstance(x.sharding, NamedSharding) and x.sharding.mesh == self.given:
            return placed(x, x.sharding.update(mesh=self.mesh))
        return placed(x, x.sharding or self.replicated)

    def inward(self, values: Any) -> Any:
        return _moved(values, self.given, self.mesh)

    def outward(self, values: Any) -> Any:
        return _moved(values, self.mesh, self.given)


def _moved(values: Any, source: Mesh, target: Mesh) -> Any:
    def move(x: Any) -> Any:
        if getattr(getattr(x, "sharding", None), "mesh", None) != source:
            return x
        shards = [shard.data for shard in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(
            x.shape, x.sharding.update(mesh=target), shards
        )

    return values if source == target else jax.tree.map(move, values)
