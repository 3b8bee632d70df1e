"""Binding times, stages, checks, and the Function that users call."""

from jaxlinker.linker.debug import debug_nans
from jaxlinker.linker.export.load import load
from jaxlinker.linker.function import Function, function

__all__ = ["Function", "debug_nans", "function", "load"]
