"""Callers that share one evaluation, and the mapped jaxpr behind it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("llvmlite")

from jaxlinker.linker.cfunc import BROKEN, CLOSED, SIGNATURE, Lanes, SharedFunction
from jaxlinker.linker.cfunc.rows import map_rows


def squares(inputs):
    """The status is the row's number."""
    return np.column_stack([inputs**2, inputs.sum(1), np.arange(len(inputs))])


def call(function, x):
    x, vector, scalar = np.array(x, "float64"), np.zeros(2), np.zeros(1)
    addresses = x.ctypes.data, 2, vector.ctypes.data, scalar.ctypes.data
    return SIGNATURE(function.address)(function.context, *addresses), *vector, *scalar


def test_each_caller_gets_its_own_row_and_they_share_turns():
    turns, calls = [], [300, 300, 300, 5]  # The last leaves early, and holds up no other.
    lanes = Lanes(lambda x: turns.append(1) or squares(x), np.zeros(2), 4)
    with closing(SharedFunction(lanes)) as function, ThreadPoolExecutor(4) as pool:
        threads = [0] * 4
        ready = threading.Barrier(4, lambda: function.assign(threads))

        def chain(lane):
            threads[lane] = threading.get_ident()
            ready.wait()
            return [call(function, [lane, i]) for i in range(calls[lane])]

        for lane, results in enumerate(pool.map(chain, range(4))):
            assert results == [(lane, lane**2, i**2, lane + i) for i in range(calls[lane])]
    assert 300 <= len(turns) < 0.8 * sum(calls)
    assert call(function, [1, 2])[0] == CLOSED


def test_groups_come_and_go():
    lanes = Lanes(squares, np.zeros(2), 3, groups=2)
    for _ in range(3):
        with closing(SharedFunction(lanes)) as first:
            with closing(SharedFunction(lanes)) as second:
                assert call(second, [1, 2]) == (3, 1, 4, 3)
            assert call(first, [3, 4]) == (0, 9, 16, 7)


def test_an_error_reaches_the_caller():
    with closing(SharedFunction(Lanes(lambda x: 1 / 0, np.zeros(2), 2))) as f:
        assert call(f, [1, 2])[0] == BROKEN and isinstance(f.error, ZeroDivisionError)


@pytest.mark.parametrize("rare_rows", [0, 1, 6])
def test_a_branch_runs_only_if_a_row_takes_it(rare_rows):
    ran = []

    def rare(x):
        jax.debug.callback(lambda: ran.append(1))
        return -x

    def function(x, shift):
        inner = jax.jit(lambda x: jax.lax.cond(x[0] < 0, rare, jax.nn.softplus, x))
        return inner(x) + shift, jnp.ones(())

    inputs, shifts = np.arange(1, 13, dtype="float32").reshape(2, 3, 2), np.float32([10, 20])
    inputs.reshape(6, 2)[:rare_rows] *= -1
    traced = jax.make_jaxpr(function)(inputs[0, 0], shifts[0])
    values, ones = jax.jit(lambda x, s: map_rows(traced.jaxpr, traced.consts, x, [s]))(
        inputs, shifts
    )
    wanted = np.where(inputs < 0, -inputs, np.logaddexp(inputs, 0)) + shifts[:, None, None]
    np.testing.assert_allclose(values, wanted, rtol=1e-6)
    jax.effects_barrier()
    assert ones.shape == (2, 3) and bool(ran) == bool(rare_rows)
