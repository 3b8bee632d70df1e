"""The dtypes and static shapes of a native graph, inferred as its nodes are built."""

from jaxlinker.linker.infer import control, indexing, nodes, shapes  # noqa: F401  (they register)
