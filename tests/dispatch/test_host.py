"""NumPy's forms against the lowerings that they stand in for."""

import itertools

import jax
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker import ops
from jaxlinker.dispatch import host
from jaxlinker.lowering.values import to_device
from jaxlinker.ops.creation import Arange, Full
from jaxlinker.ops.elementwise import Cast
from jaxlinker.ops.shape import ExpandDims, Squeeze, Transpose

VALUES = [True, -3, np.int64(2**62), np.array([[True], [False]]), np.array([[2**63 - 1, 0, -5]])]
OTHERS = [1.5, np.int8(100), np.uint64(3), 2**63]
UNARY = [Cast("bool"), Cast("int64"), ExpandDims((0,)), Squeeze((0,)), Transpose((1, 0))]
CASES = [
    *((op, [VALUES] * op.arity) for op in (getattr(ops, name) for name in host._EXACT)),
    *((op, [VALUES]) for op in UNARY),
    *((Full(dtype), [VALUES, [2, -1], [np.array([2, 3])]]) for dtype in (None, "bool", "int64")),
    *((Arange(dtype), [[0, np.int64(7)], [5, -4], [2, -3, 0]]) for dtype in (None, "int64")),
]


@pytest.mark.parametrize(("op", "choices"), CASES, ids=lambda x: str(x)[:30])
@pytest.mark.halved
def test_a_form_declines_or_gives_what_the_lowering_gives(op, choices):
    form, lowering, answered = host.host_form(op), jl.jax_funcify(op), 0
    with jax.enable_x64(True):
        for inputs in itertools.product(*choices):
            if (found := form(list(inputs))) is not None:
                arguments = [
                    np.asarray(x) if i in lowering.static else to_device(x)
                    for i, x in enumerate(inputs)
                ]
                expected = lowering(*arguments)
                np.testing.assert_array_equal(found[0], np.asarray(expected), strict=True)
                assert expected.dtype == bool or not expected.weak_type, inputs
                answered += 1
        assert all(form([x] * len(choices)) is None for x in OTHERS)
    assert answered


def test_positions_and_masks_are_folded_without_compiling(caplog):
    x = jl.tensor("x", "float64", (None, None))
    positions = ops.arange(x.shape[0]) + 1
    mask = ops.expand_dims(positions, 0) <= ops.expand_dims(positions, 1)
    f = jl.function([x], ops.where(mask, x, 0.0))
    with jax.log_compiles():
        found = f(np.ones((37, 37)))
    np.testing.assert_array_equal(found, np.tri(37))
    assert sum("Finished XLA compilation" in line for line in caplog.messages) == 1
