"""The arguments of a call as flat arrays and Python values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxlinker.graph import TensorType
from jaxlinker.lowering.values import canonical, cast
from jaxlinker.ops.arguments import coerce
from jaxlinker.ops.base import dtype_name
from jaxlinker.pickles import Portable, pickled_as, portably
from jaxlinker.torch.capture import caches
from jaxlinker.torch.translate.types import NUMBERS, name_of
from jaxlinker.torch.upstream import pytree


class FlatCall(NamedTuple):
    """The leaves of ``(args, kwargs)``, their structure, and the dtype of each that is an array."""

    leaves: list[Any]
    spec: Any
    dtypes: list[str | None]

    def key(self) -> tuple[Any, ...]:
        """Return all that an export bakes in about the leaves."""
        return tuple(
            (type(x), repr(x)) if name is None else (name, tuple(x.shape))
            for x, name in zip(self.leaves, self.dtypes)
        )

    def repeats(self) -> tuple[tuple[int, int], ...]:
        """Return the position of each array that has come before, and where it came first."""
        first: dict[int, int] = {}
        arrays = (i for i, name in enumerate(self.dtypes) if name is not None)
        return tuple((i, at) for i in arrays if (at := first.setdefault(id(self.leaves[i]), i)) < i)

    def strides(self) -> tuple[tuple[int, tuple[int, ...]], ...]:
        """Return the position and the strides of each tensor that is not contiguous."""
        tensors = ((i, x) for i, x in enumerate(self.leaves) if isinstance(x, torch.Tensor))
        return tuple((i, x.stride()) for i, x in tensors if not x.is_contiguous())

    def label(self, position: int) -> str:
        """Return how a user would point at a leaf."""
        tree = self.spec.unflatten(range(len(self.leaves)))
        path = pytree.tree_leaves_with_path(tree)[position][0]
        return f"{('args', 'kwargs')[path[0].idx]}{pytree.keystr(path[1:])}"


@pickled_as("Layout")
class MemoryLayout(NamedTuple):
    """How an argument must lie in memory, for a program that reads it through ``as_strided``.

    `strides` is None for a contiguous one, and `offset` is None if any will do.
    """

    strides: tuple[int, ...] | None
    offset: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return portably(MemoryLayout, tuple(self))

    @classmethod
    def of(cls, x: Any) -> MemoryLayout:
        if not isinstance(x, torch.Tensor):
            return cls(None, 0)
        return cls(None if x.is_contiguous() else x.stride(), x.storage_offset())

    def require(self, x: Any, label: str) -> None:
        found = MemoryLayout.of(x)
        if found.strides != self.strides or self.offset not in (None, found.offset):
            raise NotImplementedError(
                f"as_strided reads the memory of {label}, which lies otherwise than in the "
                "export: pass contiguous copies"
            )


class Reader(Portable):
    """Reads calls in the light of the example, which shows where arrays are meant."""

    def __init__(self, spec: Any = None, dtypes: Sequence[str | None] = ()) -> None:
        self.spec = spec
        self.dtypes = list(dtypes)

    def read(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], any_order: bool = False
    ) -> FlatCall:
        """Flatten a call. With `any_order`, dicts are read in the order of the example's keys."""
        leaves, spec = pytree.tree_flatten((args, kwargs), caches.is_cache)
        if any(map(caches.is_cache, leaves)):
            # An ExportedProgram has its caches in the form that their library registered.
            args, kwargs = (args, kwargs) if any_order else caches.hold((args, kwargs))
            leaves, spec = pytree.tree_flatten((args, kwargs))
        if self.spec is not None and spec != self.spec:
            fitted = self._fitted((args, kwargs))
            if fitted is not None and (any_order or len(fitted) != len(leaves)):
                leaves, spec = fitted, self.spec
        same = spec == self.spec
        expected = self.dtypes if same else [None] * len(leaves)
        call = FlatCall(leaves, self.spec if same else spec, [])
        for position, meant in enumerate(expected):
            if not _is_ready(leaves[position], meant):
                leaves[position] = _on_host(leaves[position], meant, call.label(position))
            leaves[position], name = _with_dtype(leaves[position], meant)
            call.dtypes.append(name)
        return call

    def _fitted(self, tree: Any) -> list[Any] | None:
        """Return the leaves in the example's structure, if lists of numbers are all that differ."""
        try:
            leaves = self.spec.flatten_up_to(tree)
        except ValueError:
            return None
        for leaf, meant in zip(leaves, self.dtypes):
            numbers = meant and all(isinstance(x, NUMBERS) for x in pytree.tree_leaves(leaf))
            if not (pytree.tree_is_leaf(leaf) or numbers):
                return None
        return leaves


def _is_ready(value: Any, meant: str | None) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.isnative and value.dtype.kind in "biufc"
    is_baked = meant is None and not hasattr(value, "__array__")
    return is_baked or isinstance(value, torch.Tensor | jax.Array)


def _on_host(value: Any, meant: str | None, label: str) -> Any:
    """Return a leaf as a plain NumPy array, or as it is if it stands for no array."""
    if isinstance(value, np.generic) and meant is None:
        return value.item()
    if hasattr(value, "__array__"):
        array = np.asanyarray(value)
        try:
            meant = dtype_name(array.dtype.newbyteorder("="))
        except TypeError as error:
            raise TypeError(f"{label}: {error}") from None
        return coerce(array, TensorType(meant, (None,) * array.ndim), label).astype(
            meant, copy=False
        )
    if meant is not None and isinstance(value, (*NUMBERS, list, tuple)):
        return coerce(value, TensorType(meant, (None,) * np.ndim(value)), label)
    return value


def _with_dtype(value: Any, meant: str | None) -> tuple[Any, str | None]:
    if isinstance(value, torch.Tensor):
        return value, name_of(value.dtype)
    if isinstance(value, jax.Array):
        # By default JAX has only 32 bits, for what was meant as 64.
        if meant is None and value.dtype == "int32" and not jax.config.jax_enable_x64:
            meant = "int64"
        narrowed = meant is not None and value.dtype == canonical(meant)
        widened = narrowed or (meant, value.dtype.name) == ("int64", "int32")
        name = meant if meant and widened else value.dtype.name
        return cast(value, name), name
    return value, value.dtype.name if isinstance(value, np.ndarray) else None
