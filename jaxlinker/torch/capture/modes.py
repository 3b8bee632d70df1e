"""The torch function modes that intercept a forward pass: their base, and the small ones."""

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TypeGuard, TypeVar

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import marks
from jaxlinker.torch.upstream import pytree

Func = Callable[..., object]
Args = tuple[object, ...]
Kwargs = dict[str, object]
Tree = TypeVar("Tree")

_OWN = ("jaxlinker.", "torch.")
_READS_LAYOUT = ("stride", "is_contiguous", "storage_offset", "dim_order", "data_ptr", "is_set_to")
_ADDRESSES_MEMORY = ("as_strided", "resize")
# The layout decides whether these give a view or a copy.
_VIEW_OR_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")
_WITH_INDICES: dict[Func, Callable[..., tuple[torch.Tensor, torch.Tensor]]] = {
    F.max_pool1d: F.max_pool1d_with_indices,
    torch.max_pool1d: torch.max_pool1d_with_indices,
}


class Mode(TorchFunctionMode):
    """Hands each call of a PyTorch function to `call`."""

    def call(self, function: Func, args: Args, kwargs: Kwargs) -> object:
        raise NotImplementedError

    def __torch_function__(
        self, func: Func, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if torch.compiler.is_dynamo_compiling():  # Dynamo traces the bodies of ``torch.cond``.
            return func(*args, **(kwargs or {}))
        return self.call(func, args, kwargs or {})


def base_name(function: object) -> str:
    """Return the name of a function, or of an operator without its overload."""
    return getattr(function, "__name__", "").partition(".")[0]


def is_differentiable(x: object) -> TypeGuard[torch.Tensor]:
    """Whether a value is a tensor that can have a gradient: a floating or a complex one."""
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def tensors_of(tree: object) -> list[torch.Tensor]:
    """Return the tensors among the leaves of a pytree."""
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Tree) -> Tree:
    """Apply `change` to each tensor of a pytree. A ``torch.Size`` stays one."""
    return pytree.tree_map_only(torch.Tensor, change, tree, is_leaf=lambda x: type(x) is torch.Size)


class SymbolicPoolingMode(Mode):
    """Pools with indices, since the CPU's kernel without them specializes a symbolic length."""

    def call(self, function: Func, args: Args, kwargs: Kwargs) -> object:
        if function in _WITH_INDICES and args and isinstance(args[0], torch.Tensor):
            if torch.SymInt in map(type, args[0].shape):
                return _WITH_INDICES[function](*args, **kwargs)[0]
        return function(*args, **kwargs)


class LengthsMode(Mode):
    """Numbers and marks each length that depends on data. `known` fixes some, by number.

    Export assumes that such a length is at least 2. A length of 1 broadcasts and is squeezed, so a
    call in which one is 0 or 1 needs a program of its own.
    """

    def __init__(self, known: Mapping[int, int]) -> None:
        super().__init__()
        self._known = known
        self._numbers: dict[sympy.Expr, int] = {}

    def call(self, function: Func, args: Args, kwargs: Kwargs) -> object:
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return self._seen(result)
        if isinstance(result, tuple | list) and result and isinstance(result[0], torch.Tensor):
            return map_tensors(self._seen, result)
        return result

    def _seen(self, x: torch.Tensor) -> torch.Tensor:
        for dim, length in enumerate(() if x.is_nested else x.shape):
            if isinstance(length, torch.SymInt) and has_free_unbacked_symbols(length):
                if (expression := length.node.expr) not in self._numbers:
                    self._numbers[expression] = len(self._numbers)
                    marks.measured(x, dim)
                if (known := self._known.get(self._numbers[expression])) is not None:
                    x = x.narrow(dim, 0, known)
        return x


class LayoutsMode(Mode):
    """Notices code that reads strides, or writes to what they make a view or a copy."""

    def __init__(self) -> None:
        super().__init__()
        self._is_read = False
        self._writes: list[tuple[torch.Tensor, int]] = []

    def call(self, function: Func, args: Args, kwargs: Kwargs) -> object:
        result = function(*args, **kwargs)
        name = base_name(function)
        self._is_read |= name in _READS_LAYOUT or name.startswith(_ADDRESSES_MEMORY)
        if name in _VIEW_OR_COPY or (name == "to" and "memory_format" in kwargs):
            pair = [x for x in (*args[:1], result) if isinstance(x, torch.Tensor)]
            self._writes += [(x, upstream.writes_to(x)) for x in pair if not x.is_inference()]
        return result

    def depends_on_layout(self) -> bool:
        """Whether the code has done either so far."""
        return self._is_read or any(upstream.writes_to(x) != n for x, n in self._writes)


class ValidationMode(Mode):
    """Turns the checks of ``torch.distributions``, which branch only to raise, into markers."""

    def call(self, function: Func, args: Args, kwargs: Kwargs) -> object:
        if function is torch.Tensor.__bool__ and (message := validation_message()) is not None:
            marks.valid(args[0], message)
            return True
        return function(*args, **kwargs)


def validation_message() -> str | None:
    """Return the error message for the check of a `Distribution` that is running, if one is."""
    frame: FrameType | None = sys._getframe()
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(_OWN):
        if module == torch.distributions.Distribution.__module__:
            name = frame.f_locals.get("param")
            what = f"parameter {name}" if name else "value"
            owner = type(frame.f_locals["self"]).__name__
            return f"Expected the {what} of distribution {owner} to satisfy its constraint"
        frame = frame.f_back
    return None


def ordinary(x: torch.Tensor) -> torch.Tensor:
    """Return a tensor that autograd can track, with the memory of `x`."""
    with upstream.untraced(), torch.inference_mode(False):
        blank = torch.empty(0, dtype=x.dtype, device=x.device)
        return blank.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


class InferenceTensorsMode(Mode):
    """Replaces the tensors made under ``inference_mode``, which export cannot trace."""

    def __init__(self) -> None:
        super().__init__()
        self._replacements: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def call(self, function: Func, args: Args, kwargs: Kwargs) -> object:
        if any(map(_is_untraceable, tensors_of((args, kwargs)))):
            args, kwargs = map_tensors(self._replacement, (args, kwargs))
        return function(*args, **kwargs)

    def _replacement(self, x: torch.Tensor) -> torch.Tensor:
        if _is_untraceable(x) and id(x) not in self._replacements:
            self._replacements[id(x)] = x, ordinary(x)
        return self._replacements.get(id(x), (x, x))[1]


def _is_untraceable(x: torch.Tensor) -> bool:
    return not upstream.is_fake(x) and x.is_inference()
