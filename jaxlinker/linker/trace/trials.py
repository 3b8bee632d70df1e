"""Running a step that has failed once more, on dummy values, to learn what its error means."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxlinker.linker.plan.dialect import Reference
from jaxlinker.linker.plan.program import Step
from jaxlinker.linker.plan.revise import ASKS_FOR_A_VALUE
from jaxlinker.linker.plan.stages import is_small
from jaxlinker.lowering import control
from jaxlinker.lowering.values import Value, is_traced, to_device, to_host

# The errors that a function raises only because its inputs are traced.
REFUSES_A_TRACER = (*ASKS_FOR_A_VALUE, jax.errors.TracerArrayConversionError)
# JAX also uses these plain classes to refuse a tracer, as a shape or as the bound of a slice.
_AMBIGUOUS = (TypeError, ValueError, IndexError)


def error_of_reference(reference: Reference, inputs: Sequence[Value]) -> Exception | None:
    """Return what NumPy raises for these shapes, where JAX has only TypeError."""

    def stand_in(x: Value) -> Value:
        return np.zeros(x.shape, x.dtype) if is_traced(x) else to_host(x)

    try:
        reference(jax.tree.map(stand_in, list(inputs)))
    except Exception as error:
        return error
    return None


def is_fault(step: Step, inputs: Sequence[Value], error: Exception, args: object) -> bool:
    """Whether a lowering would raise `error`, whose arguments were `args`, on known sizes too."""
    if isinstance(error, REFUSES_A_TRACER):
        return False

    def stand_in(x: Value) -> Value:
        return jax.ShapeDtypeStruct(x.shape, x.dtype) if is_traced(x) else x

    sizes = {
        i: np.ones(x.shape, x.dtype) if is_traced(x) else to_host(x)
        for i, x in enumerate(inputs)
        if is_small(x) or type(x) in (bool, int)
    }
    others = jax.tree.map(stand_in, {i: x for i, x in enumerate(inputs) if i not in sizes})

    def again(traced: dict[int, Value]) -> None:
        step.lowering.fn(*map((to_device(traced) | sizes).get, range(len(inputs))))

    try:
        control.eval_shape(again, others)
    except Exception as repeated:
        same = not isinstance(error, _AMBIGUOUS) or repr(repeated.args) == repr(args)
        return same and type(repeated) is type(error)
    return False
