"""PyTorch's trees of results, made known to JAX."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax

from jaxlinker.pickles import Portable
from jaxlinker.torch.capture import caches
from jaxlinker.torch.upstream import pytree


@dataclass(frozen=True)
class _Context:
    """What PyTorch needs to rebuild a container, in the hashable form that JAX needs."""

    text: str
    value: Any = field(hash=False)


def _register(cls: Any) -> None:
    definition = pytree.SUPPORTED_NODES[cls]

    def flatten(container: Any) -> tuple[list[Any], _Context]:
        children, context = definition.flatten_fn(container)
        return children, _Context(repr(context), context)

    def unflatten(context: _Context, children: Any) -> Any:
        return definition.unflatten_fn(list(children), context.value)

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


class Structure(Portable):
    """The containers around a program's outputs.

    Those that only PyTorch knows, such as a dataclass, become pytrees of JAX too, so that they can
    leave ``jax.jit``.
    """

    def __init__(self, spec: Any) -> None:
        self.spec = spec
        self._has_caches = False
        pending = [spec]
        while pending:
            node = pending.pop()
            pending.extend(node.children())
            if node.type is caches.Held:
                self._has_caches = True
                caches.register(node.context.cls)
            elif isinstance(node.type, type) and not jax.tree_util.is_tree_node(node.type):
                _register(node.type)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec,)

    def build(self, leaves: list[Any]) -> Any:
        """Return the leaves in their containers."""
        tree = self.spec.unflatten(leaves)
        return caches.release(tree) if self._has_caches else tree
