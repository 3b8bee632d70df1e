"""Registering PyTorch's pytrees of results with JAX."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import jax

from jaxlinker.pickles import Portable
from jaxlinker.torch.capture import caches
from jaxlinker.torch.upstream import pytree


@dataclass(frozen=True)
class _Context:
    """What PyTorch needs to rebuild a container, in the hashable form that JAX needs."""

    text: str
    value: object = field(hash=False)


def _register(cls: type) -> None:
    definition = pytree.SUPPORTED_NODES[cls]

    def flatten(container: object) -> tuple[list[object], _Context]:
        children, context = definition.flatten_fn(container)
        return children, _Context(repr(context), context)

    def unflatten(context: _Context, children: Iterable[object]) -> object:
        return definition.unflatten_fn(list(children), context.value)

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


class Structure(Portable):
    """The containers around a program's outputs.

    Those that only PyTorch knows, such as a dataclass, become pytrees of JAX too, so that they can
    leave ``jax.jit``.
    """

    def __init__(self, spec: pytree.TreeSpec) -> None:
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

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.spec,)

    def build(self, leaves: list[object]) -> object:
        """Return the leaves in their containers."""
        tree = self.spec.unflatten(leaves)
        return caches.unwrap(tree) if self._has_caches else tree
