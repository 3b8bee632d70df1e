"""The key-value caches of Hugging Face models as pytrees, which export can take and return."""

from __future__ import annotations

import copy
import sys
from functools import partial
from typing import Any

from torch.utils import _pytree as pytree

_CLASSES = ("DynamicCache", "EncoderDecoderCache", "DynamicLayer", "DynamicSlidingWindowLayer")
_CHILDREN = (
    "layers",
    "self_attention_cache",
    "cross_attention_cache",
    "keys",
    "values",
    "_sliding_window_tensor",
)


def _flatten(cache: Any) -> tuple[list[Any], Any]:
    rest = dict(vars(cache))
    names = [name for name in _CHILDREN if name in rest]
    return [rest.pop(name) for name in names], (names, copy.deepcopy(rest))


def _flatten_with_keys(cache: Any) -> tuple[list[Any], Any]:
    children, context = _flatten(cache)
    return list(zip(map(pytree.GetAttrKey, context[0]), children)), context


def _unflatten(cls: Any, children: Any, context: Any) -> Any:
    cache = cls.__new__(cls)  # The constructors take only torch tensors.
    vars(cache).update(zip(context[0], children), **copy.deepcopy(context[1]))
    return cache


def register_caches() -> None:
    """Make the caches pytrees, if `transformers` has loaded them and they are none yet."""
    source = sys.modules.get("transformers.cache_utils")
    for cls in filter(None, (getattr(source, name, None) for name in _CLASSES)):
        if cls not in pytree.SUPPORTED_NODES:
            pytree.register_pytree_node(
                cls, _flatten, partial(_unflatten, cls), flatten_with_keys_fn=_flatten_with_keys
            )
