"""Finds the lowering of a PyTensor Op, in our registry or in PyTensor's own JAX registries."""

import functools
import importlib
import sys
from collections.abc import Callable

from pytensor.graph import Apply, Op

from jaxlinker.lowering.registry import Factory, call_factory, is_builtin, jax_funcify
from jaxlinker.lowering.values import Value
from jaxlinker.pytensor.dispatch.random.base import lower_with_sample_fn

# Modules that lower PyMC's Ops. They import PyMC, so they wait until the user has.
PYMC_MODULES = [
    "jaxlinker.pytensor.dispatch.pymc_ops",
    "jaxlinker.pytensor.dispatch.random.pymc_distributions",
]
# Lowerings from these modules are ignored. PyMC's drop the checks of Assert and its subclasses.
_STOCK = ("pytensor.", "pymc.sampling.jax")
_COMPUTING_METHODS = ("perform", "impl", "make_thunk", "rng_fn", "rng_fn_scipy")


@functools.cache
def _register_pymc() -> None:
    """Register the lowerings of PyMC's Ops, but keep any that the user has registered."""
    users = {cls: f for cls, f in jax_funcify.registry.items() if not is_builtin(f)}
    for name in PYMC_MODULES:
        importlib.import_module(name)
    for cls, factory in users.items():
        jax_funcify.register(cls, factory)


def _added_to_stock(module: str, registry: str, cls: type) -> Factory | None:
    """Return what a user or another package put on a registry of PyTensor's for exactly `cls`."""
    # Importing that module would turn 64 bits on for the whole process.
    stock = sys.modules.get(f"pytensor.link.jax.dispatch.{module}")
    theirs = getattr(stock, registry).registry.get(cls) if stock else None
    return None if (getattr(theirs, "__module__", None) or "").startswith(_STOCK) else theirs


def registered_by_others() -> list[type]:
    """Return the classes of Ops whose lowering is a user's or another package's."""
    stock = sys.modules.get("pytensor.link.jax.dispatch.basic")
    theirs = filter(_third_party, stock.jax_funcify.registry if stock else ())
    return [*theirs, *(cls for cls, f in jax_funcify.registry.items() if not is_builtin(f))]


def _third_party(cls: type) -> Factory | None:
    """Return the lowering that PyTensor's own registries give for exactly `cls`, if any."""
    if sampler := _added_to_stock("random", "jax_sample_fn", cls):
        return functools.partial(lower_with_sample_fn, sampler)
    theirs = _added_to_stock("basic", "jax_funcify", cls)
    if theirs is None:
        return None

    def factory(op: Op, node: Apply, output_storage: object) -> Callable[..., Value]:
        return call_factory(theirs, op, node=node, output_storage=output_storage, storage_map={})

    factory.__module__ = getattr(theirs, "__module__", None) or ""
    return factory


def find(op_class: type) -> Factory | None:
    """Return the function that lowers Ops of a class, from the nearest base that has one.

    A third-party subclass that overrides `perform` or a like method does not inherit our lowering,
    which would compute the base class's result and not its own.
    """
    if "pymc" in sys.modules:
        _register_pymc()
    redefined = False
    for cls in op_class.__mro__[:-1]:
        ours = jax_funcify.registry.get(cls)
        if ours is not None and not is_builtin(ours):
            return ours
        if theirs := _third_party(cls):
            return theirs
        if ours is not None:
            return None if redefined else ours
        if not cls.__module__.startswith(("pytensor.", "pymc.")):
            redefined |= any(method in vars(cls) for method in _COMPUTING_METHODS)
    return None


def supports(op_class: type) -> bool:
    """Return whether a class of PyTensor Ops [has a lowering](supported-ops.md).

    An Op without one runs as Python code.

    Args:
        op_class: The class, and not an instance of it.

    Examples:
        >>> from pytensor.tensor.basic import Eye
        >>> import jaxlinker.pytensor
        >>> jaxlinker.pytensor.supports(Eye)
        True
    """
    return find(op_class) is not None
