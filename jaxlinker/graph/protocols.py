"""What the linker reads of any front end's graph. PyTensor's own objects have this form too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol


class Port(Protocol):
    """A variable of any front end. Only its dialect can read its `type`."""

    @property
    def owner(self) -> Node | None: ...

    @property
    def name(self) -> str | None: ...

    @property
    def type(self) -> Any: ...


class Node(Protocol):
    """One use of an Op, in any front end."""

    @property
    def op(self) -> Any: ...

    @property
    def inputs(self) -> Sequence[Port]: ...

    @property
    def outputs(self) -> Sequence[Port]: ...
