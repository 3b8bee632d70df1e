"""The arguments of a call as flat arrays and Python values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxlinker.graph import TensorType
from jaxlinker.lowering.values import canonical, cast
from jaxlinker.ops.arguments import coerce
from jaxlinker.ops.base import dtype_name
from jaxlinker.pickles import Portable, pickled_as, portably
from jaxlinker.torch.capture import caches, mappings
from jaxlinker.torch.capture.modes import Args, Kwargs
from jaxlinker.torch.translate.types import NUMBERS, name_of
from jaxlinker.torch.upstream import pytree

Key = tuple[Hashable, ...]
_NO_EXAMPLE = pytree.tree_structure(())  # No ``(args, kwargs)`` has this structure.


class FlatCall(NamedTuple):
    """The leaves of ``(args, kwargs)``, their structure, and the dtype of each that is an array."""

    leaves: list[Any]
    spec: pytree.TreeSpec
    dtypes: list[str | None]

    def key(self) -> tuple[tuple[object, object], ...]:
        """Return all that an export bakes in about the leaves."""
        return tuple(
            (type(x), repr(x)) if name is None else (name, tuple(x.shape))
            for x, name in zip(self.leaves, self.dtypes)
        )

    def repeats(self) -> tuple[tuple[int, int], ...]:
        """Return the position of each array that is passed again, with its first position."""
        first: dict[int, int] = {}
        arrays = (i for i, name in enumerate(self.dtypes) if name is not None)
        pairs = ((i, first.setdefault(id(self.leaves[i]), i)) for i in arrays)
        return tuple((i, at) for i, at in pairs if at < i)

    def strides(self) -> tuple[tuple[int, tuple[int, ...]], ...]:
        """Return the position and the strides of each tensor that is not contiguous."""
        tensors = ((i, x) for i, x in enumerate(self.leaves) if isinstance(x, torch.Tensor))
        return tuple((i, x.stride()) for i, x in tensors if not x.is_contiguous())

    def label(self, position: int) -> str:
        """Return the name of a leaf for messages, such as ``kwargs['mask']``."""
        tree = self.spec.unflatten(range(len(self.leaves)))
        path = pytree.tree_leaves_with_path(tree)[position][0]
        return ("args" if path[0] == pytree.SequenceKey(0) else "kwargs") + pytree.keystr(path[1:])


@pickled_as("Layout")
class MemoryLayout(NamedTuple):
    """The strides and offset that an argument must have if ``as_strided`` reads it.

    `strides` is None for a contiguous one, and `offset` is None if any will do.
    """

    strides: tuple[int, ...] | None
    offset: int | torch.SymInt | None

    def __reduce__(self) -> tuple[object, ...]:
        return portably(MemoryLayout, tuple(self))

    @classmethod
    def of(cls, x: object) -> MemoryLayout:
        if not isinstance(x, torch.Tensor):
            return cls(None, 0)
        return cls(None if x.is_contiguous() else x.stride(), x.storage_offset())

    def require(self, x: object, label: str) -> None:
        found = MemoryLayout.of(x)
        if found.strides != self.strides or self.offset not in (None, found.offset):
            raise NotImplementedError(
                f"as_strided reads the memory of {label}, which lies otherwise than in the "
                "export: pass contiguous copies"
            )


class Reader(Portable):
    """Flattens calls. The example's structure and dtypes tell which leaves are to be arrays."""

    def __init__(
        self, spec: pytree.TreeSpec = _NO_EXAMPLE, dtypes: Sequence[str | None] = ()
    ) -> None:
        self.spec = spec
        self.dtypes = list(dtypes)

    def read(self, args: Args, kwargs: Kwargs, any_order: bool = False) -> FlatCall:
        """Flatten a call. With `any_order`, dicts are read in the order of the example's keys."""
        leaves, spec = pytree.tree_flatten((args, kwargs), caches.is_cache)
        if any(map(mappings.is_mapping, leaves)):
            args, kwargs = mappings.wrap((args, kwargs), as_dicts=any_order)
            leaves, spec = pytree.tree_flatten((args, kwargs), caches.is_cache)
        if any(map(caches.is_cache, leaves)):
            # An ExportedProgram has its caches in the form that their library registered.
            args, kwargs = (args, kwargs) if any_order else caches.wrap((args, kwargs))
            leaves, spec = pytree.tree_flatten((args, kwargs))
        if spec != self.spec:
            fitted = self._fitted((args, kwargs))
            if fitted is not None and (any_order or len(fitted) != len(leaves)):
                leaves, spec = fitted, self.spec
        expected: Sequence[str | None] = [None] * len(leaves)
        if spec == self.spec:
            spec, expected = self.spec, self.dtypes  # The same object, for a fast comparison.
        call = FlatCall(leaves, spec, [])
        for position, wanted in enumerate(expected):
            if not _is_ready(leaves[position], wanted):
                leaves[position] = _on_host(leaves[position], wanted, call.label(position))
            leaves[position], name = _with_dtype(leaves[position], wanted)
            call.dtypes.append(name)
        return call

    def _fitted(self, tree: object) -> list[object] | None:
        """Return the leaves in the example's structure, if lists of numbers are all that differ."""
        try:
            leaves = self.spec.flatten_up_to(tree)
        except ValueError:
            return None
        for leaf, wanted in zip(leaves, self.dtypes):
            numbers = wanted and all(isinstance(x, NUMBERS) for x in pytree.tree_leaves(leaf))
            if not (pytree.tree_is_leaf(leaf) or numbers):
                return None
        return leaves


def _is_ready(value: object, wanted: str | None) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.isnative and value.dtype.kind in "biufc"
    is_baked = wanted is None and not hasattr(value, "__array__")
    return is_baked or isinstance(value, torch.Tensor | jax.Array)


def _on_host(value: object, wanted: str | None, label: str) -> object:
    """Return a leaf as a plain NumPy array, or unchanged if it is not to be an array."""
    if isinstance(value, np.generic) and wanted is None:
        return value.item()
    if hasattr(value, "__array__"):
        array = np.asanyarray(value)
        try:
            wanted = dtype_name(array.dtype.newbyteorder("="))
        except TypeError as error:
            raise TypeError(f"{label}: {error}") from None
        checked = coerce(array, TensorType(wanted, (None,) * array.ndim), label)
        return checked.astype(wanted, copy=False)
    if wanted is not None and isinstance(value, (*NUMBERS, list, tuple)):
        return coerce(value, TensorType(wanted, (None,) * np.ndim(value)), label)
    return value


def _with_dtype(value: object, wanted: str | None) -> tuple[object, str | None]:
    if isinstance(value, torch.Tensor):
        return value, name_of(value.dtype)
    if isinstance(value, jax.Array):
        # By default JAX narrows 64-bit dtypes to 32 bits.
        if wanted is None and value.dtype == "int32" and not jax.enable_x64.value:
            wanted = "int64"
        narrowed = wanted is not None and value.dtype == canonical(wanted)
        widened = narrowed or (wanted, value.dtype.name) == ("int64", "int32")
        name = wanted if wanted and widened else value.dtype.name
        return cast(value, name), name
    return value, value.dtype.name if isinstance(value, np.ndarray) else None
