"""The operators of capture/marks.py, which record what ``torch.export`` would drop."""

from dataclasses import dataclass
from typing import cast

import jax
from jax.custom_derivatives import SymbolicZero
from torch.fx import Node
from torch.fx.node import Target

from jaxlinker import ops
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import to_device
from jaxlinker.ops import Op, Tensor
from jaxlinker.ops.gradients import KeepGradient, RefuseGradient, gradients, with_backward
from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.backward import no_gradient_message
from jaxlinker.torch.translate import effects, types
from jaxlinker.torch.translate.fallback import InPyTorch
from jaxlinker.torch.translate.registry import Types, translate, translates
from jaxlinker.torch.translate.walk import Walker


@dataclass(frozen=True)
class RequireAllCotangents(Op):
    """Returns its inputs. A derivative that reaches only some of them raises, with `message`."""

    pickled_as = "Together"

    count: int
    message: str

    @property
    def n_outputs(self) -> int:
        return self.count


@jax_funcify.register(RequireAllCotangents)
def lower_require_all_cotangents(op: RequireAllCotangents) -> Lowering:
    def backward(_: None, cotangents: tuple[object, ...]) -> tuple[object, ...]:
        missing = [isinstance(g, SymbolicZero) for g in cotangents]
        if any(missing) and not all(missing):
            raise NotImplementedError(op.message)
        return (None,) * op.count if all(missing) else tuple(cotangents)

    identity = jax.custom_vjp(lambda *xs: xs)
    identity.defvjp(lambda *xs: (tuple(x.value for x in xs), None), backward, symbolic_zeros=True)
    return Lowering(lambda *xs: list(identity(*map(to_device, xs))))


@translates(marks.with_backward)
def custom_function(
    results: list[Tensor],
    primals: list[Tensor],
    saved: list[Tensor],
    rule: int,
    *,
    node: Node,
    walker: Walker,
) -> list[Tensor]:
    """Give the results of a ``torch.autograd.Function`` that Function's backward pass."""
    backward = walker.rules[rule]
    name = backward.function.__name__
    used = {cast(int, item.args[1]) for item in node.users if item.users}
    try:
        graph, lost = backward.traced(used)
    except Exception as error:  # The forward pass still works, so only a derivative raises.
        reason = str(error).partition("\n")[0]
        refused = RefuseGradient(
            no_gradient_message([f"{name}.backward, which cannot be traced ({reason})"])
        )
        return with_backward(lambda *_: primals, results, [refused(x) for x in primals])

    def pullback(cotangents: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        found = effects.in_subgraph(0, walker.run, graph, *cotangents, *outputs, *saved)
        return [RefuseGradient(no_gradient_message(lost))(g) for g in found] if lost else found

    outputs = with_backward(pullback, results, primals)
    if backward.context.materialize_grads or len(used) < 2:
        return outputs
    require_all = RequireAllCotangents(
        len(used),
        f"{name}.backward asks for None in the place of a gradient that is missing, and was traced "
        "with one for each output that the module reads or returns. Some of those do not reach "
        "this loss. Leave them out of the module's results, remove set_materialize_grads(False), "
        'or use torch.compile(module, backend="jaxlinker").',
    )
    checked = dict(zip(used, require_all.make_node(*(outputs[i] for i in used)).outputs))
    return [checked.get(i, y) for i, y in enumerate(outputs)]


@translates(marks.gradients)
def grad(inputs: list[Tensor], outputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor]:
    # JAX's cotangents are the conjugates of PyTorch's.
    def conjugate(x: Tensor, like: Tensor) -> Tensor:
        return ops.conj(x) if types.kind(types.dtype(like)) == "c" else x

    found = gradients(outputs, inputs, list(map(conjugate, cotangents, outputs)))
    return list(map(conjugate, found, inputs))


_UNDECIDED = (
    "The module asked whether a tensor requires a gradient, heard no, and detached it, so it "
    "was traced without the gradient that JAX now asks for. Call requires_grad_() on the "
    'tensor beforehand, or use torch.compile(module, backend="jaxlinker").'
)
_SPOILED = (
    "The module changes a tensor through .data after autograd has saved it, so eager's "
    "gradient mixes its old and its new values, which JAX cannot do. Change a clone, or change "
    "the tensor before it is used."
)
translates(marks.rewritten)(KeepGradient())
translates(marks.undecided)(RefuseGradient(_UNDECIDED))
translates(marks.spoiled)(RefuseGradient(_SPOILED))


@translates(marks.drawn)
def drawn(
    like: list[Tensor], inputs: list[Tensor], rule: int, *, walker: Walker, out: Types
) -> list[Tensor]:
    """A draw from a generator that the forward pass seeds. PyTorch runs it, for equal values."""
    if not walker.fallback:
        return NotImplemented
    call = walker.rules[rule]
    name = f"{getattr(call.template[0], '__name__', 'a draw')} after a seed inside forward"
    return InPyTorch(name, call, out).make_node(*inputs).outputs


@translates(marks.keyed)
def keyed(key: Tensor, operator: Target, *args: object, out: object, **kwargs: object) -> object:
    with effects.drawing_from(types.cast(key, "uint32")):
        return translate(operator, args, kwargs, out=out)


@translates(marks.valid)
def valid(x: Tensor, message: str) -> None:
    effects.assert_that(x, message, effects.InvalidValue)


@translates(marks.measured)
def measured(x: Tensor, dim: int) -> None:
    effects.record_length(ops.shape_of(x)[dim])


@translates(marks.made)
def made(x: Tensor) -> None:
    """Keep the checks of an unused result by reading its shape. XLA drops the computation."""
    effects.assert_that(ops.shape_of(x) >= 0, "a length is negative")
