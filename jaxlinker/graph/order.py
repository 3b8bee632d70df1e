"""Ordering of any graph whose variables have an ``owner`` and whose nodes have ``inputs``."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxlinker.graph.protocols import Node, Port


def toposort(outputs: Iterable[Port], inputs: Iterable[Port] = ()) -> list[Any]:
    """Return the nodes between `inputs` and `outputs`, each after those that it reads.

    They are of the front end's own class, which the type of its variables does not tell.
    """
    stops = set(inputs)
    order = []
    seen = set()
    stack: list[tuple[Node | None, Iterator[Port]]] = [(None, iter(outputs))]
    while stack:
        node, pending = stack[-1]
        for variable in pending:
            owner = variable.owner
            if owner is not None and owner not in seen and variable not in stops:
                seen.add(owner)
                stack.append((owner, iter(owner.inputs)))
                break
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order


def leaves(outputs: Iterable[Port], inputs: Iterable[Port] = ()) -> list[Port]:
    """Return the variables, other than `inputs`, that `outputs` read and no node makes."""
    outputs, stops = list(outputs), set(inputs)
    read = [v for node in toposort(outputs, stops) for v in node.inputs] + outputs
    return list(dict.fromkeys(v for v in read if v.owner is None and v not in stops))
