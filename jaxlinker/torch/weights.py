"""A state beside its module: which entries are to be trained, and the way back into the module."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import torch
from torch.nn import Module

from jaxlinker.linker.run.entries import require_alive
from jaxlinker.lowering.values import Value, is_traced
from jaxlinker.ops.arguments import coerce
from jaxlinker.torch.run.state import by_entry, first_names, key_name
from jaxlinker.torch.run.tensors import from_numpy, to_numpy
from jaxlinker.torch.translate.types import type_of


class Parts(NamedTuple):
    """The parts of a state. ``trainable | frozen | buffers`` is the whole."""

    trainable: dict[str, Value]
    frozen: dict[str, Value]
    buffers: dict[str, Value]


def split_state(module: Module, state: Mapping[str, Value]) -> Parts:
    """Split a [state](pytorch.md#state) into what is to be trained and what is not.

    A tied weight appears once. The random key goes with the buffers, since calls change it too.

    Args:
        module: The module, whose `requires_grad` flags decide.
        state: Its state, such as `f.state`.

    Returns:
        A named tuple of three dicts. `trainable` has the parameters that require gradients,
        `frozen` the other parameters, and `buffers` the rest.

    Examples:
        >>> import torch
        >>> import jaxlinker.torch
        >>> module = torch.nn.Linear(3, 2)
        >>> module.bias.requires_grad = False
        >>> f = jaxlinker.torch.compile(module, (torch.ones(4, 3),))
        >>> trainable, frozen, buffers = jaxlinker.torch.split_state(module, f.state)
        >>> list(trainable), list(frozen), list(buffers)
        (['weight'], ['bias'], [])
    """
    tensors, names, entries = _matched(module, state)
    parameters = dict(module.named_parameters(remove_duplicate=False))
    trainable = {names[name] for name in parameters if tensors[name].requires_grad}
    parts = Parts({}, {}, {})
    for name, value in entries.items():
        untrained = parts.frozen if name in parameters else parts.buffers
        (parts.trainable if name in trainable else untrained)[name] = value
    return parts


def write_state(module: Module, state: Mapping[str, Value]) -> None:
    """Copy a [state](pytorch.md#state) into a module's parameters and buffers, in place.

    If any entry is refused, the module stays as it was.

    Args:
        module: The module to change.
        state: A state such as `f.state`, or a part of one. Its random key is ignored.

    Raises:
        KeyError: The module has no parameter or buffer of some name.

    Examples:
        >>> import torch
        >>> import jaxlinker.torch
        >>> module = torch.nn.Linear(3, 2)
        >>> jaxlinker.torch.write_state(module, {"bias": jnp.array([1.0, 2.0])})
        >>> module.bias.tolist()
        [1.0, 2.0]
    """
    tensors, _, entries = _matched(module, state)
    writes = [_write(name, tensors[name], x) for name, x in entries.items() if name in tensors]
    for target, value in writes:
        with torch.inference_mode(target.is_inference()):
            target.copy_(value)


def _matched(
    module: Module, state: Mapping[str, Value]
) -> tuple[dict[str, torch.Tensor], dict[str, str], dict[str, Value]]:
    """Return a module's tensors under all their names, the first for each name, and the entries."""
    if not (isinstance(module, Module) and isinstance(state, Mapping)):
        found = f"a {type(module).__name__} and a {type(state).__name__}"
        raise TypeError(f"expected an nn.Module and a state, such as f.state, got {found}")
    tensors: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    tensors.update(module.named_buffers(remove_duplicate=False))
    if unknown := [name for name in state if name not in tensors and name != key_name(tensors)]:
        raise KeyError(f"the module has no {unknown}; it has {list(tensors)}")
    names = first_names(tensors)
    return tensors, names, by_entry(names, state)


def _write(name: str, tensor: torch.Tensor, value: Value) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a target and its new value, between which a copy cannot fail."""
    label = f"the state's {name!r}"
    if tensor.is_meta:
        raise ValueError(f"the module's {name!r} has no memory: call module.to_empty(device=...)")
    if is_traced(value):
        raise TypeError(f"{label} is traced: write the state after jax.jit has returned it")
    require_alive({name: value})
    with jax.enable_x64(True):
        array = to_numpy(value) if isinstance(value, torch.Tensor) else value
        whole = from_numpy(coerce(array, type_of(tensor), label))
    # An expanded tensor holds one entry for a whole axis, and `copy_` refuses it.
    held = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    if not (all(tensor.stride()) or torch.equal(whole, whole[held].expand_as(whole))):
        raise ValueError(f"{label} varies along an axis on which the module's tensor is expanded")
    return tensor.detach()[held], whole[held]
