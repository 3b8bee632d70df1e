"""Uses of autograd in a forward pass that export drops: `Function`, `checkpoint` and `grad`."""

import copy
import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node, get_gradient_edge
from torch.fx.traceback import annotate
from torch.utils.checkpoint import CheckpointFunction

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.data_attribute import RebindingMode
from jaxlinker.torch.capture.decompose import trace
from jaxlinker.torch.capture.modes import Func, Mode, is_differentiable, map_tensors, tensors_of
from jaxlinker.torch.upstream import pytree


def hooks_of(module: torch.nn.Module) -> list[str]:
    """Describe each backward hook on a module, its submodules and its parameters."""
    return [
        f"a backward hook on {name or 'the module'}"
        for name, part in [*module.named_modules(), *module.named_parameters()]
        if upstream.has_backward_hooks(part)
    ]


def no_gradient_message(dropped: list[str]) -> str:
    """Return the error message for differentiating a program that lacks these backward passes."""
    return (
        f"JAX cannot differentiate this module as autograd would, for the export lacks "
        f"{', '.join(dict.fromkeys(dropped))}. Train it with torch.compile(module, "
        'backend="jaxlinker"), or write the rule with detach, as in x + (x.round() - x).detach(). '
        "To differentiate the forward pass as it is, compile torch.export.export(module, args)."
    )


class _Context(torch.autograd.function.FunctionCtx):
    """The ``ctx`` of an autograd Function. JAX may ask for the gradient of any argument."""

    def __init__(self, args: Sequence[object]) -> None:
        self.needs_input_grad = tuple(map(is_differentiable, args))
        self.materialize_grads = True
        self.to_save = self.dirty_tensors = self.non_differentiable = ()

    @property
    def saved_tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors


class Backward(NamedTuple):
    """The backward pass of one call of a Function, with the tensors of its marker.

    `positions` locates the `outputs` that have gradients, called the results.
    """

    function: type[Function]
    context: _Context
    outputs: Sequence[object]
    positions: list[int]
    primals: list[Tensor]
    saved: list[Tensor]

    def traced(self, used: Collection[int]) -> tuple[torch.fx.GraphModule, list[str]]:
        """Return a graph from the results' cotangents, the results and `saved` to the gradients.

        Also describe each Function that it applies itself, whose own backward pass is lost.
        `used` has the indices of the results that anything reads.
        """
        results = tensors_of([self.outputs[i] for i in self.positions])
        nested = []

        def backward(*values: torch.Tensor) -> list[Tensor]:
            # Copies, which the backward pass may write to.
            values = tuple(x.clone() for x in values)
            given = dict(zip(map(id, [*results, *self.saved]), values[len(results) :]))
            context = copy.copy(self.context)
            context.__dict__.update(map_tensors(lambda x: given[id(x)], vars(context)))
            cotangents = [*map_tensors(lambda x: torch.zeros_like(given[id(x)]), self.outputs)]
            zeros = context.materialize_grads
            cotangents = [x if zeros and isinstance(x, torch.Tensor) else None for x in cotangents]
            for number, position in enumerate(self.positions):
                cotangents[position] = values[number] if zeros or number in used else None
            has_vjp = self.function.vjp is not Function.vjp
            found = (self.function.vjp if has_vjp else self.function.backward)(context, *cotangents)
            found = found if isinstance(found, tuple) else (found,)
            wanted = self.context.needs_input_grad
            if len(found) < len(wanted):
                raise RuntimeError(f"it returns {len(found)} gradients for {len(wanted)} arguments")
            return [
                x.new_zeros(x.shape) if g is None else g.sum_to_size(x.shape).to(x.dtype)
                for g, x in zip(compress(found, wanted), self.primals)
            ]

        def apply(function: type[Function], *args: object, **kwargs: object) -> object:
            nested.append(f"the second derivative of {function.__name__}")
            return NotImplemented

        with upstream.applying(apply):
            return trace(backward, [*results, *results, *self.saved]), nested


class AutogradMode(Mode):
    """Adds markers for what autograd does inside a forward pass."""

    def __init__(self, notes: marks.Notes) -> None:
        super().__init__()
        self._notes = notes
        self._blocks = 0
        self._in_block = False

    @contextmanager
    def active(self, rebinding: RebindingMode) -> Iterator[None]:
        functions = upstream.applying(self._apply, rebinding.rebind)
        with self, functions, upstream.checkpointing(self._checkpointed):
            yield

    def call(self, function: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        self._notes.differentiates |= function is torch.autograd.grad or upstream.is_transformed()
        if function is torch.autograd.grad and not upstream.is_transformed():
            return _grad(*args, **kwargs)
        if function in (torch.Tensor.backward, torch.autograd.backward):
            raise NotImplementedError(
                "a compiled forward pass cannot fill .grad: use torch.autograd.grad in the place "
                'of backward, or torch.compile(module, backend="jaxlinker")'
            )
        if function is torch.Tensor.register_hook and torch.is_grad_enabled():
            self._notes.dropped.append("a hook from Tensor.register_hook")
        return function(*args, **kwargs)

    @contextmanager
    def _checkpointed(self) -> Iterator[None]:
        nested, self._in_block = self._in_block, True
        self._blocks += 1
        try:
            with nullcontext() if nested else annotate({marks.CHECKPOINT: self._blocks}):
                yield
        finally:
            self._in_block = nested

    def _apply(self, function: type[Function], *args: Any, **kwargs: object) -> object:
        if not torch.is_grad_enabled() or upstream.is_internal(function):
            return NotImplemented
        if function is CheckpointFunction:
            with self._checkpointed():
                return args[0](*args[2:])
        has_setup = function.setup_context is not Function.setup_context
        if kwargs:
            leading = [] if has_setup else [None]
            bound = inspect.signature(function.forward).bind(*leading, *args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[len(leading) :], bound.kwargs
        context = _Context(args)
        primals = [
            x.clone() for x in args if is_differentiable(x)
        ]  # The Function may write to them.
        with torch.no_grad():
            returned = function.forward(*([] if has_setup else [context]), *args, **kwargs)
            if has_setup:
                function.setup_context(context, args, returned)
        if isinstance(returned, tuple):
            return tuple(self._marked(function, context, list(returned), primals))
        return self._marked(function, context, [returned], primals)[0]

    def _marked(
        self, function: type[Function], context: _Context, outputs: list[Any], primals: list[Tensor]
    ) -> list[object]:
        constant = set(map(id, context.non_differentiable))
        dirty = set(map(id, context.dirty_tensors))
        positions = [
            i for i, y in enumerate(outputs) if is_differentiable(y) and id(y) not in constant
        ]
        if not (positions and primals):
            return outputs
        results = [outputs[i] for i in positions]
        held = {id(x): x for x in tensors_of([vars(context), outputs])}
        saved = [x for key, x in held.items() if key not in map(id, results)]
        rule = self._notes.add(Backward(function, context, (*outputs,), positions, primals, saved))
        for i, marked in zip(positions, marks.with_backward(results, primals, saved, rule)):
            outputs[i] = outputs[i].copy_(marked) if id(outputs[i]) in dirty else marked
        return map_tensors(lambda y: y.detach() if id(y) in constant else y, outputs)


def _ancestors(outputs: Sequence[Tensor]) -> set[Node]:
    """Return the nodes of autograd's graph on which some tensors depend."""
    pending = [get_gradient_edge(y).node for y in outputs if y.requires_grad]
    found = set()
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(before for before, _ in node.next_functions if before is not None)
    return found


def _grad(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: object = None,
    create_graph: bool = False,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **_: object,
) -> tuple[torch.Tensor | None, ...]:
    """``torch.autograd.grad``, as a marker."""
    given = [None] * len(outputs) if grad_outputs is None else pytree.tree_leaves([grad_outputs])
    if any(g is None and y.numel() != 1 for g, y in zip(given, outputs, strict=True)):
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    cotangents = [torch.ones_like(y) if g is None else g for g, y in zip(given, outputs)]
    if is_grads_batched:
        rows = zip(*(g.unbind() for g in cotangents))
        parts = [marks.gradients(inputs, outputs, row) for row in rows]
        found = [torch.stack(column) for column in zip(*parts)]
    else:
        found = marks.gradients(inputs, outputs, cotangents)
    ancestors = _ancestors(outputs)
    unused = [x.requires_grad and get_gradient_edge(x).node not in ancestors for x in inputs]
    if any(unused) and not allow_unused:
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."
        )
    found = [g if create_graph else g.detach() for g in found]
    return tuple(None if skip and not materialize_grads else g for g, skip in zip(found, unused))
