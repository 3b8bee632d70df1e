"""Binding times, stages, checks, and the Function that users call."""

from jaxlinker.linker.function import Function, function

__all__ = ["Function", "function"]
