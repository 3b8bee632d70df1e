"""The registry that maps a PyTorch operator to its translation into native Ops."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.fx.node import Target

from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.torch import upstream

aten, prims = torch.ops.aten, torch.ops.prims

# Where an operator's schema has a number, export may put a symbolic one, which arrives as a Tensor.
Integer = int | Tensor
Real = float | Tensor
Numeric = complex | Tensor
Sizes = Sequence[Integer]
# The keyword `out` for an operator with several results.
Types = tuple[TensorType, ...]

Translation = Callable[..., Any]
F = TypeVar("F", bound=Translation)

TRANSLATIONS: dict[Target, Translation] = {}
# The translations that come with jaxlinker, before a user adds or replaces any.
BUILT_IN: dict[Target, Translation] = {}

# A translation need not take these: they are about storage, and results are cast to their dtype.
_IGNORABLE = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}


def translates(*operators: Target) -> Callable[[F], F]:
    """Return a decorator that registers a function as the translation of PyTorch operators.

    A [translation](tutorial-torch-op.md) builds an operator's result as a native graph. It gets the
    arguments of the operator's schema, with `jl.Tensor`s for tensors, and the type of its result if
    it takes the keyword `out`. It may return `NotImplemented`, which leaves the call to PyTorch's
    decomposition. Registering again replaces a translation.

    Args:
        *operators: Each is an overload (`aten.add.Tensor`), all overloads of a name that do not
            mutate (`aten.add`), a `torch.library.custom_op`, or the name of an overload that a
            library has yet to define (`"mylib.scale.default"`).

    Examples:
        >>> import torch
        >>> import jaxlinker.torch
        >>> @torch.library.custom_op("mylib::double", mutates_args=())
        ... def double(x: torch.Tensor) -> torch.Tensor:
        ...     return 2 * x
        >>> @double.register_fake
        ... def fake_double(x):
        ...     return torch.empty_like(x)
        >>> @jaxlinker.torch.translates(double)
        ... def translate_double(x):
        ...     return 2 * x
        >>> x = torch.ones(2)
        >>> print(jaxlinker.torch.compile(lambda x: double(x), (x,), fallback=False)(x))
        [2. 2.]
    """
    overloads = [overload for operator in operators for overload in _overloads(operator)]

    def register(translation: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(overloads, translation))
        return translation

    return register


def _overloads(operator: Target) -> list[Target]:
    if isinstance(operator, torch.library.CustomOpDef):
        return [upstream.operator_of(operator)]
    if isinstance(operator, str):
        return [operator]
    if hasattr(operator, "overloads"):
        overloads = [getattr(operator, name) for name in operator.overloads()]
        return [overload for overload in overloads if not upstream.schema(overload).is_mutable]
    if not callable(operator):
        raise TypeError(f"expected an operator such as torch.ops.aten.add, got {operator!r}")
    return [operator]


@functools.lru_cache(maxsize=4096)
def _keywords(translation: Translation, n_positional: int) -> tuple[frozenset[str], bool]:
    """Return the parameters left after `n_positional` arguments, and whether one is ``**kw``."""
    parameters = inspect.signature(translation).parameters.values()
    names = (
        p.name for i, p in enumerate(parameters) if i >= n_positional or p.kind is p.KEYWORD_ONLY
    )
    return frozenset(names), any(p.kind is p.VAR_KEYWORD for p in parameters)


def _find(operator: Target, table: Mapping[Target, Translation]) -> Translation | None:
    return table.get(operator) or table.get(str(operator))


def is_user_defined(operator: Target) -> bool:
    """Whether the translation of an operator is one that did not come with jaxlinker."""
    return _find(operator, TRANSLATIONS) is not _find(operator, BUILT_IN)


def translate(
    operator: Target, args: Sequence[object], kwargs: Mapping[str, object], **context: object
) -> Any:
    """Call the translation of `operator`, with the defaults of its schema filled in.

    It gets each keyword of `context`, such as `out` or `node`, that it names as a parameter.
    Return NotImplemented if there is no translation, or if the call sets a keyword that it lacks.
    """
    translation = _find(operator, TRANSLATIONS)
    if translation is None:
        return NotImplemented
    positional, keywords = list(args), dict(kwargs)
    schema = upstream.schema(operator)
    parameters = [] if schema is None else schema.arguments[len(args) :]
    count = len(args) + sum(not parameter.kwarg_only for parameter in parameters)
    names, takes_any = _keywords(translation, count)
    for parameter in parameters:
        name, default = parameter.name, parameter.default_value
        value = keywords.pop(name, None if name in _IGNORABLE else default)
        if not parameter.kwarg_only:
            positional.append(value)
        elif takes_any or name in names:
            keywords[name] = value
        elif name not in _IGNORABLE and (type(value) is not type(default) or value != default):
            return NotImplemented
    keywords.update({name: value for name, value in context.items() if name in names})
    return translation(*positional, **keywords)
