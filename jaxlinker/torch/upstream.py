"""Every patch of PyTorch, and every use of its private names, each with the reason.

If a name is gone, importing this raises. If an attribute is gone, the function that reads it does.
"""

from __future__ import annotations

import inspect
import logging
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import product
from types import FunctionType
from typing import Any

import torch
import torch.utils.checkpoint

# The public table has only the decompositions into core operators.
from torch._decomp import decomposition_table

# The documented way to write a backend with gradients, though its path is private.
from torch._dynamo.backends.common import aot_autograd

# What export raises for a length that cannot be dynamic.
from torch._dynamo.exc import UserError

# A decomposition is traced on the program's own fake tensors, and constants are read outside them.
from torch._guards import detect_fake_mode

# The loops that exported programs hold have no public names.
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op

# The classes of operators have none either.
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensorMode,
    is_fake,
    unset_fake_temporarily,
)
from torch.autograd import Function

# The docstring of ``ShapesCollection`` names this as the way to make an integer dynamic.
from torch.export.dynamic_shapes import _IntWrapper as IntWrapper
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

# Export describes arguments and results by these trees.
from torch.utils import _pytree as pytree

# The documented way to see each operator that runs, though its path is private.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "FakeTensorMode", "IntWrapper", "OpOverload", "OperatorBase", "TorchDispatchMode", "UserError",
    "aot_autograd", "associative_scan_op", "is_fake", "map_impl", "pytree", "scan_op",
    "unset_fake_temporarily",
]  # fmt: skip

# That release rewrote `Function.apply` and `checkpoint`, and splits `clamp`'s gradient at a tie.
SINCE_2_14 = torch.__version__ >= "2.14"

# What export raises for Python code that reads the values of a tensor.
DATA_DEPENDENT = GuardOnDataDependentSymNode, DataDependentOutputException

# The code with which a transformer compares its mask with the causal one, for a hint to its layers.
CAUSAL_HINT = torch.nn.modules.transformer._detect_is_causal_mask.__code__

# The results of `nn.AdaptiveLogSoftmaxWithLoss`.
AdaptiveOutput = torch.nn.modules.adaptive._ASMoutput
# The documented way to check a tensor without reading it in Python, though its name is private.
assert_in_graph = torch._assert_async

# What ``torch.nn.functional`` calls for that loss, and its operator.
MULTILABEL_MARGIN_LOSSES = (
    torch._C._nn.multilabel_margin_loss,  # type: ignore[attr-defined]
    torch.ops.aten.multilabel_margin_loss,
    torch.ops.aten.multilabel_margin_loss.default,
)

_LIBRARIES = {"torch", "sympy", "jaxlinker", *sys.stdlib_module_names}
Tensors = dict[str, torch.Tensor | None]
_Func = Callable[..., object]
_Rebind = Callable[[torch.Tensor, torch.Tensor], None]


@contextmanager
def _patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute for the time of the block. It must exist, but may be inherited."""
    getattr(owner, name)
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)


@contextmanager
def failing_quietly() -> Iterator[None]:
    """Keep PyTorch from logging the traceback of each error that this thread's export raises."""
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.exc_info is None

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def schema(operator: object) -> Any:
    """Return an operator's parameters and results, or None for a Python or higher-order one."""
    return operator._schema if isinstance(operator, OpOverload) else None


def mutates(operator: object) -> bool:
    return isinstance(operator, OpOverload) and operator._schema.is_mutable


def has_tag(operator: object, tag: torch.Tag) -> bool:
    return tag in getattr(operator, "tags", ())


def written_arguments(
    operator: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[object]:
    """Return the leaves of the arguments that an operator declares that it writes to."""
    parameters = schema(operator).arguments
    given = {p.name: x for p, x in zip(parameters, args)} | dict(kwargs)
    written = [p.name for p in parameters if p.alias_info is not None and p.alias_info.is_write]
    return pytree.tree_leaves([given.get(name) for name in written])


def decomposition_of(operator: Any) -> _Func | None:
    return decomposition_table.get(operator) or getattr(operator, "decompose", None)


def default_decompositions() -> dict[OperatorBase, _Func]:
    """Return PyTorch's decompositions into core ATen, with that of weight norm corrected."""
    weight_norm = torch.ops.aten._weight_norm_interface.default

    def corrected(v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
        """PyTorch's rule sums over the other axes. A vector has none, which it reads as all."""
        if v.ndim > 1:
            return decomposition_table[weight_norm](v, g, dim)
        weight, norms = decomposition_table[weight_norm](v[:, None], g.reshape(-1, 1), 0)
        return weight.reshape(v.shape), norms.reshape(g.shape)

    return torch.export.default_decompositions().materialize() | {weight_norm: corrected}


def fake_mode_of(examples: object) -> FakeTensorMode:
    """Return the mode that some fake tensors belong to, or else a new one."""
    return detect_fake_mode(examples) or FakeTensorMode()


def drop_derived_ranges(program: torch.export.ExportedProgram) -> None:
    """``torch.export.load`` stores ranges for lengths such as 2*n, at which decomposing fails."""
    shapes = fake_mode_of([node.meta.get("val") for node in program.graph.nodes]).shape_env
    ranges = shapes.var_to_range if shapes else {}
    for derived in [expression for expression in ranges if not expression.is_Symbol]:
        del ranges[derived]


def operator_of(custom_op: torch.library.CustomOpDef) -> OpOverload:
    """Return the target of a graph's node for a ``torch.library.custom_op``."""
    return custom_op._opoverload


def has_own_backward(operator: object) -> bool:
    """Whether a library has registered a backward pass for an operator. Nothing public tells."""
    if not isinstance(operator, OpOverload) or operator.namespace in ("aten", "prims"):
        return False
    if (custom_op := torch._library.custom_ops._maybe_get_opdef(operator)) is not None:
        return custom_op._backward_fn is not None
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return any(map(has_kernel, ("Autograd", "AutogradCPU", "AutogradCUDA")))


def on_symbols(name: str) -> _Func:
    """Return the target of a graph's node for a function of `math` on a symbolic number."""
    return getattr(torch, f"_sym_{name}")


def guards(program: torch.export.ExportedProgram) -> list[str]:
    """Return what the traced code assumed beyond ranges of lengths, as Python expressions."""
    return list(program._guards_code)


def has_backward_hooks(part: torch.nn.Module | torch.Tensor) -> bool:
    """Nothing public lists hooks."""
    has_pre_hooks = isinstance(part, torch.nn.Module) and part._backward_pre_hooks
    return bool(part._backward_hooks or has_pre_hooks)


def global_hooks() -> tuple[dict[int, _Func], dict[int, _Func]]:
    """Return the hooks that run before and after the forward pass of every module."""
    scope = torch.nn.modules.module
    return scope._global_forward_pre_hooks, scope._global_forward_hooks


def parts_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], Tensors]:
    """Return the dicts of a module's children, parameters and buffers, where None can appear."""
    return module._modules, module._parameters, module._buffers


def share_parts(module: torch.nn.Module, owner: torch.nn.Module) -> None:
    """Give a module the very dicts of another's `parts_of`, into which export puts its tensors."""
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[name] = getattr(owner, name)


def without_buffer_hooks() -> AbstractContextManager[None]:
    """Hide assignments to buffers from export.

    It sees only those of the outermost module, and miscounts them after a buffer that is None.
    """
    return _patched(torch.nn.modules.module, "_global_buffer_registration_hooks", OrderedDict())


def writes_to(tensor: torch.Tensor) -> int:
    """Return the version counter, which grows with each write to a tensor or a view of it."""
    return int(tensor._version)


def holders(storage: torch.UntypedStorage) -> int:
    """Return the number of tensors on a storage. Each NumPy view of one holds another."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def reallocate(storage: torch.UntypedStorage) -> bool:
    """Give a storage a copy of its memory, and return whether that could be done.

    An assignment to ``.data`` would leave other views behind. Older versions cannot do it.
    """
    if not hasattr(storage, "_swap_data_ptr_"):
        return False
    storage._swap_data_ptr_(storage.clone())
    return True


def path_of(operator: object) -> str | None:
    """Return where an operator is found in ``torch.ops``, or None for anything else."""
    if isinstance(operator, HigherOrderOperator):
        return f"higher_order.{operator.name()}"
    is_operator = isinstance(operator, OpOverload | OpOverloadPacket)
    return str(operator) if is_operator else None


def reads_memory(operator: object) -> bool:
    """Whether an operator's result depends on strides or storage. No tag says so."""
    name = schema(operator).name.partition("::")[2]
    return name.startswith(("as_strided", "sym_", "resize")) or name in ("set", "set_")


def is_transformed() -> bool:
    """Whether this runs inside ``torch.func.grad``, ``torch.vmap`` or the like."""
    return bool(torch._C._are_functorch_transforms_active())


def undispatched(function: Any) -> _Func:
    """Return a function of ``torch.nn.functional`` that runs its body under the active modes.

    The original hands its whole call to each mode in turn, so none sees what it does inside.
    """
    scope = function.__globals__ | {"has_torch_function_variadic": lambda *_: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def replacing_forward(cls: type[torch.nn.Module], forward: _Func) -> AbstractContextManager[None]:
    """Give one of PyTorch's layers another forward pass in this thread. No mode sees that call."""
    thread = threading.get_ident()
    original: _Func = cls.forward

    def chosen(*args: object, **kwargs: object) -> object:
        return (forward if threading.get_ident() == thread else original)(*args, **kwargs)

    return _patched(cls, "forward", chosen)


def reduction_number(size_average: Any = None, reduce: Any = None, reduction: Any = "mean") -> int:
    """Return the number that operators take for the last arguments of a loss function."""
    names = torch.nn._reduction
    is_legacy = size_average is not None or reduce is not None
    return names.legacy_get_enum(size_average, reduce) if is_legacy else names.get_enum(reduction)


def is_internal(function: type) -> bool:
    """Whether PyTorch applies an autograd Function for an operator or for a module's hooks."""
    return function.__module__.startswith(("torch._", "torch.nn.modules._functions"))


@contextmanager
def untraced() -> Iterator[None]:
    """Compute with real tensors during an export."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextmanager
def around_call(module: torch.nn.Module, run: _Func) -> Iterator[None]:
    """Let ``run(call, (args, kwargs))`` make a module's outermost call, hooks and all.

    Hooks cannot do that, for under export none runs after an error.
    """

    def call(*args: object, **kwargs: object) -> object:
        with _patched(module, "_compiled_call_impl", None):
            return run(module._call_impl, (args, kwargs))

    with _patched(module, "_compiled_call_impl", call):
        yield


def keywords_named(
    module: torch.nn.Module, count: int, keywords: Collection[str]
) -> AbstractContextManager[None]:
    """Give `forward` a parameter for each keyword of a call with `count` other arguments.

    An export with dynamic sizes fails if ``**kwargs`` takes a keyword.
    """
    forward, parameter = module.forward, inspect.Parameter
    if inspect.signature(forward).parameters.keys() >= set(keywords):
        return nullcontext()

    def named(*args: object, **kwargs: object) -> object:
        return forward(*args, **kwargs)

    positional = [parameter(f"args_{i}", parameter.POSITIONAL_OR_KEYWORD) for i in range(count)]
    by_keyword = [parameter(name, parameter.KEYWORD_ONLY) for name in keywords]
    vars(named)["__signature__"] = inspect.Signature([*positional, *by_keyword])
    return _patched(module, "forward", named)


def applying(
    apply: _Func, rebind: _Rebind = lambda alias, result: None
) -> AbstractContextManager[None]:
    """Call ``apply(cls, *args)`` for each autograd Function that this thread applies in the block.

    If it returns NotImplemented, the Function runs as usual. Where the caller must get an alias of
    a result, ``rebind(alias, result)`` is called. There is no public hook, and patching
    `Function.apply` would miss code that has bound it to another name.
    """
    if SINCE_2_14:
        return _intercepting_cpp_apply(apply, rebind)
    base, thread = torch.autograd.function._SingleLevelFunction, threading.get_ident()

    def patched(cls: Any, *args: object, **kwargs: object) -> object:
        found = apply(cls, *args, **kwargs) if threading.get_ident() == thread else NotImplemented
        return super(base, cls).apply(*args, **kwargs) if found is NotImplemented else found

    return _patched(base, "apply", classmethod(patched))  # Every `Function.apply` ends there.


def _intercepting_cpp_apply(apply: _Func, rebind: _Rebind) -> AbstractContextManager[None]:
    """Intercept a `Function.apply` that is all C++, through the class attributes that it reads.

    It makes a context with ``_backward_cls``, turns gradients off, calls ``forward`` and any
    ``setup_context``, and overwrites the results' ``grad_fn``. So it gets aliases that have none.
    """
    thread = threading.get_ident()
    upcoming: dict[str, _Func] = {}

    def begin(cls: type[Function], make_context: _Func) -> object:
        context = make_context()
        upcoming["forward"] = partial(forward, cls, context, torch.is_grad_enabled())
        return context

    def forward(
        cls: type[Function], context: object, with_grad: bool, /, *args: object, **kwargs: object
    ) -> object:
        takes_context = bool(args) and args[0] is context
        _set_grad_unrecorded(with_grad)
        found = apply(cls, *args[takes_context:], **kwargs)
        _set_grad_unrecorded(False)
        if found is NotImplemented:
            return cls.forward(*args, **kwargs)
        found = tuple(map(alias, found)) if isinstance(found, tuple) else alias(found)
        if not takes_context:
            upcoming["setup_context"] = lambda *_: None
        return found

    def alias(result: object) -> object:
        if not isinstance(result, torch.Tensor):
            return result
        with torch._C._AutoDispatchBelowADInplaceOrView():
            view = torch.ops.aten.alias(result)
        rebind(view, result)
        return view

    def attribute(cls: type[Function], name: str) -> object:
        value = type.__getattribute__(cls, name)
        if threading.get_ident() != thread:
            return value
        return partial(begin, cls, value) if name == "_backward_cls" else upcoming.pop(name, value)

    return _patched(torch.autograd.function.FunctionMeta, "__getattribute__", attribute)


def _set_grad_unrecorded(enabled: bool) -> None:
    """Switch gradients as C++ does, where export does not see it."""
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(enabled)


@contextmanager
def symbols_as_ints() -> Iterator[None]:
    """Make a `SymInt` behave like an int, and a `SymFloat` like a float, in a model's own code.

    ``isinstance`` sees int through ``__class__``, formatting specializes the size, and a comparison
    gives a bool. Otherwise code that tests these would take another branch than in eager mode, and
    leave no guard. Only this thread is affected.
    """
    thread = threading.get_ident()

    def is_from_model() -> bool:
        frame = sys._getframe(2)
        if frame.f_globals.get("__name__") == "abc":
            frame = sys._getframe(3)
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        return threading.get_ident() == thread and package not in _LIBRARIES

    def attribute(self: object, name: str) -> object:
        is_asked = name == "__class__" and is_from_model()
        return kinds[type(self)] if is_asked else object.__getattribute__(self, name)

    def method(name: str) -> _Func:
        original = {cls: getattr(cls, name) for cls in kinds}

        def text(self: torch.SymInt | torch.SymFloat, *args: object) -> object:
            if is_from_model() and self.node.has_hint():
                return getattr(kinds[type(self)](self), name)(*args)
            return original[type(self)](self, *args)

        def comparison(self: object, other: object) -> object:
            result = original[type(self)](self, other)
            is_known = type(result) is torch.SymBool and result.node.has_hint()
            return bool(result) if is_known and is_from_model() else result

        return text if name in texts else comparison

    kinds: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float}
    texts = ("__str__", "__repr__", "__format__")
    names = (*texts, "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
    methods = {"__getattribute__": attribute} | {name: method(name) for name in names}
    with ExitStack() as patches:
        for cls, name in product(kinds, methods):
            patches.enter_context(_patched(cls, name, methods[name]))
        yield


@contextmanager
def checkpointing(block: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Make this thread's ``checkpoint(use_reentrant=False)`` just run its code in ``block()``.

    `checkpoint` may be bound to any name, but looks this generator up each time.
    """
    name = "_checkpoint_without_reentrant_generator" + ("_impl" if SINCE_2_14 else "")
    original, thread = getattr(torch.utils.checkpoint, name), threading.get_ident()

    def steps(*args: object, **kwargs: object) -> Iterator[None]:
        if threading.get_ident() == thread:
            with block():
                yield
        else:
            yield from original(*args, **kwargs)

    with _patched(torch.utils.checkpoint, name, steps):
        yield
