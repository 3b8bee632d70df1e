"""Which devices a stage is compiled for, given where its arguments are."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxlinker.lowering.values import Value
from jaxlinker.numerics.cpu.device import on_cpu, platform


def _devices(layouts: object) -> set[jax.Device]:
    """Return the devices that arguments are committed to, given their ``ShapeDtypeStruct``s."""
    return {d for x in jax.tree.leaves(layouts) if x.sharding for d in x.sharding.device_set}


def on_platform_of(layouts: object) -> AbstractContextManager[None]:
    """Return the context in which to trace a program for arguments like these.

    JAX runs a program where its arguments are committed, but lowerings choose their CPU or GPU
    form by the default device.
    """
    others = {device.platform for device in _devices(layouts)} - {platform()}
    return jax.default_device(others.pop()) if others else nullcontext()


def runs_on_cpu(layouts: object) -> bool:
    """Whether a program for arguments like these runs on a single CPU device."""
    if devices := _devices(layouts):
        return len(devices) == 1 and devices.pop().platform == "cpu"
    return on_cpu() and jax.sharding.get_abstract_mesh().empty


def placed(
    layout: jax.Array | jax.ShapeDtypeStruct, sharding: Sharding | None = None
) -> jax.ShapeDtypeStruct:
    """Return the shape and type of an array, with another sharding or with none."""
    return jax.ShapeDtypeStruct(
        layout.shape, layout.dtype, weak_type=layout.weak_type, sharding=sharding
    )


class ResultPlacement(NamedTuple):
    """The CPU device on which JAX would put a call's results, and whether they are committed."""

    sharding: Sharding
    committed: bool

    @classmethod
    def of(cls, layouts: object) -> ResultPlacement:
        device = next(iter(_devices(layouts)), None)
        with jax.core.eval_context():
            return cls(jax.device_put(0, device).sharding, device is not None)


class AutoMesh:
    """The mesh of a call's arguments, with the choice of every other sharding left to XLA.

    On explicit axes, which ``jax.make_mesh`` makes by default, JAX refuses a gather or a product
    whose result could be sharded in several ways. So arrays change to the same mesh with automatic
    axes on their way in, and change back on their way out. No data moves for that.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.given = mesh
        self.auto = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        self.replicated = NamedSharding(self.auto, PartitionSpec())

    @classmethod
    def of(cls, layouts: object) -> AutoMesh | None:
        """Return the mesh of some arguments, or else that of ``jax.set_mesh``, if there is one."""
        for x in jax.tree.leaves(layouts):
            if isinstance(x.sharding, NamedSharding) and isinstance(x.sharding.mesh, Mesh):
                return cls(x.sharding.mesh)
        with jax.core.eval_context():
            mesh = jax.sharding.get_mesh()
        return cls(mesh) if isinstance(mesh, Mesh) and not mesh.empty else None

    def layout(self, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """Return an argument's layout on the automatic mesh. An uncommitted one is replicated."""
        if isinstance(x.sharding, NamedSharding) and x.sharding.mesh == self.given:
            return placed(x, x.sharding.update(mesh=self.auto))
        return placed(x, x.sharding or self.replicated)

    def inward(self, values: list[Value]) -> list[Value]:
        return _moved(values, self.given, self.auto)

    def outward(self, values: list[Value]) -> list[Value]:
        return _moved(values, self.auto, self.given)


def _moved(values: list[Value], source: Mesh, target: Mesh) -> list[Value]:
    def move(x: Value) -> Value:
        if getattr(getattr(x, "sharding", None), "mesh", None) != source:
            return x
        shards = [shard.data for shard in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(
            x.shape, x.sharding.update(mesh=target), shards
        )

    return values if source == target else jax.tree.map(move, values)
