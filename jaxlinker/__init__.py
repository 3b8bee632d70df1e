"""Compile a symbolic graph into one jitted JAX callable."""

from typing import TYPE_CHECKING

from jaxlinker import dispatch, errors, fft, linalg, linker, ops  # noqa: F401
from jaxlinker.dispatch import *  # noqa: F403
from jaxlinker.errors import *  # noqa: F403
from jaxlinker.linker import *  # noqa: F403

__version__ = "0.2.0"

if TYPE_CHECKING:  # A type checker cannot read the other branch.
    from jaxlinker.ops import *  # type: ignore[no-redef]  # noqa: F403
else:
    _ONLY_IN_OPS = "Eye", "IndexPut", "index", "shape_of"
    _ops = {name: getattr(ops, name) for name in ops.__all__ if name not in _ONLY_IN_OPS}
    globals().update(_ops)
    __all__ = sorted(
        ["fft", "linalg", "ops", *_ops, *dispatch.__all__, *errors.__all__, *linker.__all__]
    )
