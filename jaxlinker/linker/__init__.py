"""From a graph to a Function. Each folder is a phase: plan, trace, compile, run."""

from jaxlinker.linker import infer  # noqa: F401  (importing registers it)
from jaxlinker.linker.function import Function
from jaxlinker.linker.load import load
from jaxlinker.linker.native import function
from jaxlinker.linker.run import by_hand  # noqa: F401  (importing registers it)
from jaxlinker.linker.trace.nans import debug_nans

__all__ = ["Function", "debug_nans", "function", "load"]
