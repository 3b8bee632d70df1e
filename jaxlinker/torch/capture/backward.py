"""Autograd inside a forward pass, which export leaves out: Functions, checkpoints and `grad`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge
from torch.fx.traceback import annotate
from torch.utils.checkpoint import CheckpointFunction

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.data_attribute import RebindingMode
from jaxlinker.torch.capture.decompose import trace
from jaxlinker.torch.capture.modes import Mode, can_move, tensors_of, with_tensors
from jaxlinker.torch.upstream import pytree


def hooks_of(module: torch.nn.Module) -> list[str]:
    """Name the backward hooks on a module's parts and parameters."""
    return [
        f"a backward hook on {name or 'the module'}"
        for name, part in [*module.named_modules(), *module.named_parameters()]
        if upstream.has_backward_hooks(part)
    ]


def refusal(dropped: list[str]) -> str:
    """Return the message for a derivative of a program that lacks these backward passes."""
    return (
        f"JAX cannot differentiate this module as autograd would, for the export lacks "
        f"{', '.join(dict.fromkeys(dropped))}. Train it with torch.compile(module, "
        'backend="jaxlinker"), or write the rule with detach, as in x + (x.round() - x).detach(). '
        "To differentiate the forward pass as it is, compile torch.export.export(module, args)."
    )


class _Context(torch.autograd.function.FunctionCtx):
    """What a Function is given as ``ctx``. JAX may ask for the gradient of any argument."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(can_move, args))
        self.materialize_grads = True
        self.to_save = self.dirty_tensors = self.non_differentiable = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors


class Backward(NamedTuple):
    """The backward pass of one call of a Function, with the tensors of its mark.

    `moving` holds the positions of `results` among the `outputs`.
    """

    function: Any
    context: _Context
    outputs: Sequence[Any]
    moving: list[int]
    primals: list[torch.Tensor]
    saved: list[torch.Tensor]

    def traced(self, used: Collection[int]) -> tuple[torch.fx.GraphModule, list[str]]:
        """Return a graph from the results' cotangents, the results and `saved` to the gradients.

        The list names the Functions that it applies in turn, whose own backward passes it lacks.
        `used` holds the numbers of the results that anything reads.
        """
        results, nested = [self.outputs[i] for i in self.moving], []

        def backward(*values: torch.Tensor) -> list[torch.Tensor]:
            # Copies, which the backward pass may write to.
            values = tuple(x.clone() for x in values)
            given = dict(zip(map(id, [*results, *self.saved]), values[len(results) :]))
            context: Any = copy.copy(self.context)
            vars(context).update(with_tensors(lambda x: given[id(x)], vars(context)))
            cotangents = [*with_tensors(lambda x: torch.zeros_like(given[id(x)]), self.outputs)]
            zeros = context.materialize_grads
            cotangents = [x if zeros and isinstance(x, torch.Tensor) else None for x in cotangents]
            for number, position in enumerate(self.moving):
                cotangents[position] = values[number] if zeros or number in used else None
            has_vjp = self.function.vjp is not torch.autograd.Function.vjp
            found = (self.function.vjp if has_vjp else self.function.backward)(context, *cotangents)
            found = found if isinstance(found, tuple) else (found,)
            wanted = self.context.needs_input_grad
            if len(found) < len(wanted):
                raise RuntimeError(f"it returns {len(found)} gradients for {len(wanted)} arguments")
            return [
                x.new_zeros(x.shape) if g is None else g.sum_to_size(x.shape).to(x.dtype)
                for g, x in zip((g for g, moves in zip(found, wanted) if moves), self.primals)
            ]

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            nested.append(f"the second derivative of {function.__name__}")
            return NotImplemented

        with upstream.applying(apply):
            return trace(backward, [*results, *results, *self.saved]), nested


class AutogradMode(Mode):
    """Leaves marks for what autograd does inside a forward pass."""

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

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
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

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or upstream.is_internal(function):
            return NotImplemented
        if function is CheckpointFunction:
            with self._checkpointed():
                return args[0](*args[2:])
        has_setup = function.setup_context is not torch.autograd.Function.setup_context
        if kwargs:
            leading = [] if has_setup else [None]
            bound = inspect.signature(function.forward).bind(*leading, *args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[len(leading) :], bound.kwargs
        context = _Context(args)
        primals = [x.clone() for x in args if can_move(x)]  # The Function may write to them.
        with torch.no_grad():
            returned = function.forward(*([] if has_setup else [context]), *args, **kwargs)
            if has_setup:
                function.setup_context(context, args, returned)
        outputs = self._marked(function, context, returned, primals)
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]

    def _marked(self, function: Any, context: _Context, returned: Any, primals: Any) -> list[Any]:
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        fixed, dirty = (
            set(map(id, x)) for x in (context.non_differentiable, context.dirty_tensors)
        )
        moving = [i for i, y in enumerate(outputs) if can_move(y) and id(y) not in fixed]
        if not (moving and primals):
            return outputs
        results = [outputs[i] for i in moving]
        held = {id(x): x for x in tensors_of([vars(context), outputs])}
        saved = [x for key, x in held.items() if key not in map(id, results)]
        rule = self._notes.add(Backward(function, context, tuple(outputs), moving, primals, saved))
        for i, marked in zip(moving, marks.with_backward(results, primals, saved, rule)):
            outputs[i] = outputs[i].copy_(marked) if id(outputs[i]) in dirty else marked
        return with_tensors(lambda y: y.detach() if id(y) in fixed else y, outputs)


def _reached(outputs: Sequence[torch.Tensor]) -> set[Any]:
    """Return the nodes of autograd's graph from which some tensors come."""
    pending, found = [get_gradient_edge(y).node for y in outputs if y.requires_grad], set()
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending.extend(before for before, _ in node.next_functions)
    return found


def _grad(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    grad_outputs: Any = None,
    create_graph: bool = False,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **_: Any,
) -> tuple[torch.Tensor | None, ...]:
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
    reached = _reached(outputs)
    unused = [x.requires_grad and get_gradient_edge(x).node not in reached for x in inputs]
    if any(unused) and not allow_unused:
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."
        )
    return tuple(
        None if skipped and not materialize_grads else g if create_graph else g.detach()
        for g, skipped in zip(found, unused)
    )
