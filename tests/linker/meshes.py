"""Spreading arrays over the two CPU devices that the tests start JAX with."""

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def spread(array, *spec, kind=AxisType.Auto):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",), axis_types=(kind,))
    with jax.enable_x64(True):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))


def share(array):
    """Return the shape of the part that one device holds."""
    assert len(array.devices()) == 2
    return array.addressable_shards[0].data.shape
