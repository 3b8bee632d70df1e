"""Op, its classes, and the functions that build nodes of them.

What a module below lists in its ``__all__`` is public here and, with a few exceptions, in `jl`.
"""

from typing import TYPE_CHECKING

from jaxlinker.ops import (
    arrays,
    base,
    control,
    creation,
    elementwise,
    gradients,
    indexing,
    lifted,
    linalg,
    operators,
    reduction,
    shape,
)
from jaxlinker.ops.arrays import *  # noqa: F403
from jaxlinker.ops.base import *  # noqa: F403
from jaxlinker.ops.control import *  # noqa: F403
from jaxlinker.ops.creation import *  # noqa: F403
from jaxlinker.ops.elementwise import *  # noqa: F403
from jaxlinker.ops.gradients import *  # noqa: F403
from jaxlinker.ops.indexing import *  # noqa: F403
from jaxlinker.ops.lifted import *  # noqa: F403
from jaxlinker.ops.linalg import *  # noqa: F403
from jaxlinker.ops.reduction import *  # noqa: F403
from jaxlinker.ops.shape import *  # noqa: F403

if not TYPE_CHECKING:  # A type checker cannot read this, and follows the imports instead.
    _MODULES = (
        arrays, base, control, creation, elementwise, gradients, indexing, lifted, linalg,
        reduction, shape,
    )  # fmt: skip
    __all__ = sorted(name for module in _MODULES for name in module.__all__)
    operators.BUILDERS.update({name: globals()[name] for name in __all__})
