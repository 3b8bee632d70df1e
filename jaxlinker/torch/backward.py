"""The backward passes of a user's own, which export leaves out of a program."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

# Nothing public tells of these calls or lists the hooks. Every `Function.apply` ends in this
# class's, even one that was bound to another name beforehand.
from torch.autograd.function import _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

# The entry of a graph module's `meta` that names what was left out.
DROPPED = "jaxlinker_dropped_backward"


def hooks_of(module: torch.nn.Module) -> list[str]:
    """Name the backward hooks on a module's parts and parameters."""
    return [
        f"a backward hook on {name or 'the module'}"
        for name, part in [*module.named_modules(), *module.named_parameters()]
        if part._backward_hooks or getattr(part, "_backward_pre_hooks", None)
    ]


@contextmanager
def watching() -> Iterator[list[str]]:
    """Name the autograd Functions that this thread applies, and the tensor hooks that it sets."""
    found: list[str] = []
    thread, register = threading.get_ident(), torch.Tensor.register_hook

    def note(name: str) -> None:
        if threading.get_ident() == thread and torch.is_grad_enabled():
            found.append(name)

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is not CheckpointFunction:  # Its backward pass is the derivative of its forward one.
            note(f"{cls.__name__}.backward")
        return super(_SingleLevelFunction, cls).apply(*args, **kwargs)  # type: ignore[misc]

    def register_hook(tensor: torch.Tensor, hook: Any) -> Any:
        note("a hook from Tensor.register_hook")
        return register(tensor, hook)

    with (
        patch.object(_SingleLevelFunction, "apply", classmethod(apply)),
        patch.object(torch.Tensor, "register_hook", register_hook),
    ):
        yield found


def refusal(dropped: list[str]) -> str:
    """Return the message for a derivative of a program that lacks these backward passes."""
    return (
        f"JAX cannot differentiate this module as autograd would, for torch.export leaves out "
        f"{', '.join(dict.fromkeys(dropped))}. Train it with torch.compile(module, "
        'backend="jaxlinker"), or write the rule with detach, as in x + (x.round() - x).detach(). '
        "To differentiate the forward pass as it is, compile torch.export.export(module, args)."
    )
