"""Any JAX function as an Op."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlinker.ops.arguments import is_key
from jaxlinker.ops.base import Op, Tensor, as_tensor
from jaxlinker.ops.inferred import Inferred, type_of
from jaxlinker.pickles import Portable, pickled_as

__all__ = ["lift"]

_PUBLIC_MODULE = re.compile(r"jax(\.[a-z]\w*)*")


@dataclass(frozen=True, eq=False)
class Call(Portable):
    """A function with its arguments. The `leaves` that are None stand for the arrays of a call."""

    pickled_as = "call of a lifted function"

    function: Callable[..., object]
    structure: PyTreeDef
    leaves: tuple[object, ...]

    def __call__(self, *arrays: object) -> object:
        args, kwargs = self.arguments(map(_hashable, arrays))
        result = self.function(*args, **kwargs)
        if any(isinstance(y, Tensor) for y in jax.tree.leaves(result)):
            raise TypeError(
                "a lifted function uses JAX's functions, and no tensor but its arguments"
            )
        return result

    def arguments(self, arrays: Iterable[object]) -> tuple[tuple[object, ...], dict[str, object]]:
        """Return the positional and the named arguments, with `arrays` in their places."""
        rest = iter(arrays)
        given = [next(rest) if leaf is None else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, given)

    def __reduce__(self) -> tuple[object, ...]:
        name = getattr(self.function, "__name__", "")
        # Most of JAX's functions are wrappers, which pickle cannot find by itself.
        for module in sorted(filter(_PUBLIC_MODULE.fullmatch, list(sys.modules)), key=len):
            if vars(sys.modules[module]).get(name) is self.function:
                return _of_jax, (module, name, self.structure, self.leaves)
        # As a decorator, `lift` gives the function's name to its wrapper.
        holder = getattr(sys.modules.get(getattr(self.function, "__module__", "")), name, None)
        if getattr(holder, "__wrapped__", None) is self.function:
            return _of_wrapper, (holder, self.structure, self.leaves)
        return Call, (self.function, self.structure, self.leaves)


def _hashable(x: object) -> object:
    """Return a known scalar as JAX takes a static argument. NumPy's booleans are no indices."""
    if not isinstance(x, np.ndarray) or x.ndim:
        return x
    return bool(x) if x.dtype == bool else x[()]


@pickled_as("call of a JAX function")
def _of_jax(module: str, name: str, structure: PyTreeDef, leaves: tuple[object, ...]) -> Call:
    return Call(getattr(importlib.import_module(module), name), structure, leaves)


@pickled_as("call of a decorated function")
def _of_wrapper(wrapper: Any, structure: PyTreeDef, leaves: tuple[object, ...]) -> Call:
    return Call(wrapper.__wrapped__, structure, leaves)


@dataclass(frozen=True, eq=False)
class Lifted(Op):
    """A user's JAX function. The outputs are the leaves of its result, which has `structure`."""

    name: str
    call: Call = field(repr=False)
    structure: PyTreeDef = field(repr=False)

    @property
    def n_outputs(self) -> int:
        return self.structure.num_leaves

    def __repr__(self) -> str:
        return self.name


@functools.singledispatch
def result_structure(call: object, inputs: Sequence[Inferred]) -> PyTreeDef | None:
    """Return the structure of what `call` returns, if it can be told. The linker registers how."""
    raise NotImplementedError


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "__array__") and not (isinstance(leaf, np.generic | type) or is_key(leaf))


def lift(function: Callable[..., object]) -> Callable[..., Any]:
    """Turn a JAX function into one that takes and returns symbolic tensors.

    Each call builds one node. Its outputs are inferred by tracing `function`, and `jl.grad` uses
    JAX's derivative of it, including a `jax.custom_jvp`. The function keeps JAX's own rules: an
    index out of range, for instance, raises only if it calls `jl.require`.

    Args:
        function: A pure function of JAX arrays. Tensors and arrays among its arguments, also
            inside lists, tuples and dicts, become the node's inputs. Other arguments, such as an
            axis, are passed as they are. It may return any pytree of arrays.

    Examples:
        >>> x = jl.tensor("x", "float32", (None, 3))
        >>> values, positions = jl.lift(jax.lax.top_k)(x, k=2)
        >>> values.dtype, values.static_shape
        (dtype('float32'), (None, 2))
        >>> print(jl.function([x], positions)([[5, 1, 7]]))
        [[2 0]]
    """
    if not callable(function):
        raise TypeError(f"lift takes a function, as in jl.lift(jnp.exp)(x), got {function!r}")
    named = function.func if isinstance(function, functools.partial) else function
    name = getattr(named, "__name__", type(named).__name__)

    @functools.wraps(function, updated=())
    def lifted(*args: object, **kwargs: object) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        inputs = [as_tensor(leaf) for leaf in leaves if _is_array(leaf)]
        call = Call(function, structure, tuple(None if _is_array(x) else x for x in leaves))
        types = [found for x in inputs if (found := type_of(x, True))]
        result = result_structure(call, types) if len(types) == len(inputs) else None
        op = Lifted(name, call, jax.tree.structure(0) if result is None else result)
        return jax.tree.unflatten(op.structure, op.make_node(*inputs).outputs)

    return lifted
