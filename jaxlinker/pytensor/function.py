"""`link`: a PyTensor graph as a `jl.Function`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import jax
import pytensor
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode
from pytensor.graph import Variable
from pytensor.graph.op import StorageMapType
from pytensor.tensor.type import DenseTensorType

from jaxlinker.graph import Port, TensorType
from jaxlinker.linker.function import Function, GraphFunction, state_names
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.lowering.values import Value, is_traced
from jaxlinker.ops.arguments import coerce
from jaxlinker.pickles import Portable
from jaxlinker.pytensor import rewrites
from jaxlinker.pytensor.dialect import PYTENSOR, PyTensorGraph
from jaxlinker.pytensor.linker import JaxlinkerLinker
from jaxlinker.pytensor.resident import Resident
from jaxlinker.pytensor.values import from_update, from_value, is_dense, is_xtensor, to_value


class SharedCell(Portable):
    """State that lives in a PyTensor shared variable."""

    def __init__(self, variable: SharedVariable) -> None:
        self.variable = variable
        dense = isinstance(variable.type, DenseTensorType)
        self.resident = Resident(variable.container.storage) if dense else None

    def get_value(self) -> Value:
        if self.resident is not None:
            return self.resident.read()
        return to_value(self.variable.type, self.variable.get_value(borrow=True))

    def set_value(self, value: Value) -> None:
        variable = self.variable
        if is_dense(variable.type):
            with jax.enable_x64(True):
                value = _coerce(value, variable, f"shared variable {variable}")
        sharded = isinstance(value, jax.Array) and len(value.devices()) > 1
        # An array that is sharded over several processes cannot be fetched as a NumPy array.
        whole = not sharded or value.is_fully_addressable or value.is_fully_replicated
        if whole:
            previous = variable.get_value(borrow=True)
            variable.set_value(from_update(variable.type, value, previous), borrow=True)
        else:  # Reading this raises, whereas keeping the old array would give stale values.
            variable.container.storage[0] = value
        if self.resident is not None:
            self.resident.sharding = value.sharding if sharded else None
            if sharded and whole:
                self.resident.remember(value)


def _coerce(value: Value, variable: Port, label: str) -> Value:
    declared = variable.type
    if is_xtensor(declared) and hasattr(value, "dims"):  # An xarray, whose axes are named.
        value = value.transpose(*declared.dims).values
    if is_dense(declared):
        return coerce(value, TensorType(declared.dtype, getattr(declared, "shape", ())), label)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return value
    try:
        return to_value(declared, declared.filter(value))
    except TypeError as error:
        raise TypeError(f"{label}: {error}") from error


class PyTensorFunction(GraphFunction):
    """Returns JAX arrays for tensors, and PyTensor's own forms for values of other Types."""

    def _coerce(self, value: Value, variable: Port, label: str) -> Value:
        return _coerce(value, variable, label)

    @cached_property
    def _restructure(self) -> Callable[[list[Value]], object]:
        types = [variable.type for variable in self._stateful.graph.outputs]
        if all(map(is_dense, types)):
            return self._structure.unflatten
        return lambda outputs: self._structure.unflatten(
            [y if is_dense(t) or is_traced(y) else from_value(t, y) for t, y in zip(types, outputs)]
        )


class _RewritingOnly(JaxlinkerLinker):
    """A linker that links nothing, so that ``pytensor.function`` only builds and rewrites."""

    def make_vm(self, storage_map: StorageMapType) -> object:
        return SimpleNamespace()


def link(
    inputs: Sequence[Variable],
    outputs: Any,
    *,
    updates: Any = None,
    checks: bool = True,
    fallback: bool = True,
    pad: bool = True,
) -> Function:
    """Compile a PyTensor graph into a `jl.Function`.

    Unlike a `pytensor.function`, the result works with JAX's transformations and can be exported.
    The graph's shared variables are its state, and their `get_value` and `set_value` still work.

    Args:
        inputs: The PyTensor variables that a call gives values to.
        outputs: One variable, or a list, tuple or dict of them. A call returns that structure.
        updates: Maps shared variables to their values after a call.
        checks: `False` leaves out run-time checks, such as those of indices.
        fallback: `False` refuses Ops that would run as Python code.
        pad: `False` compiles for [each new size](sizes.md), and never for a range of sizes.

    Examples:
        >>> import pytensor.tensor as pt
        >>> import jaxlinker.pytensor
        >>> x = pt.fvector("x")
        >>> f = jaxlinker.pytensor.link([x], (x**2).sum())
        >>> print(f([1, 2]), jax.grad(f.jax_fn)(jnp.array([1.0, 2.0])))
        5.0 [2. 4.]
    """
    flat, structure = jax.tree.flatten(outputs)
    # That rewrite would remove Ops such as zero_grad, which jax.grad should still obey.
    mode = Mode(_RewritingOnly(), rewrites.QUERY.excluding("local_view_op"))
    maker = pytensor.function(
        inputs, flat, updates=updates, mode=mode, on_unused_input="ignore"
    ).maker
    state = maker.inputs[len(inputs) :]
    names = state_names([entry.variable for entry in state])
    stateful = StatefulGraph(
        PyTensorGraph(maker.fgraph.inputs, maker.fgraph.outputs),
        cells={name: SharedCell(variable) for variable, name in names.items()},
        writes=[names[entry.variable] for entry in state if entry.update is not None],
        dialect=PYTENSOR,
        checks=checks,
        fallback=fallback,
        pad=pad,
    )
    return PyTensorFunction(stateful, structure)
