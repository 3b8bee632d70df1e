import subprocess
import sys

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from jaxlinker.pytensor import link

x = pt.dvector("x")


def test_the_mode_returns_arrays_of_its_own():
    argument = np.ones(2)
    same, double = pytensor.function([x], [x, 2 * x], mode="JAXLINKER")(argument)
    assert type(double) is np.ndarray and double.flags.writeable
    assert not np.shares_memory(same, argument)


def test_shared_variables_and_updates():
    buffer = np.zeros(2)
    total = pytensor.shared(buffer, "total", borrow=True)
    read = pytensor.function([], total + 0.5, mode="JAXLINKER")
    add = pytensor.function([x], [], updates={total: total + x[0] + x[2]}, mode="JAXLINKER")
    assert read().tolist() == [0.5, 0.5]
    buffer[0] = 1
    assert read().tolist() == [1.5, 0.5]
    add([1, 2, 3])
    with pytest.raises(IndexError):
        add([1, 2])
    assert type(total.get_value(borrow=True)) is np.ndarray
    assert pytensor.function([], total, mode="FAST_COMPILE")().tolist() == [5, 4]
    total.set_value(np.zeros(3))
    assert read().tolist() == [0.5] * 3


def test_link_has_explicit_state():
    total, n = pytensor.shared(1.0, "total"), pytensor.shared(2, "n")
    f = link([x], {"head": x[:n] * total}, updates={total: total + x.sum()})
    assert isinstance(f(x=[1, 2, 3])["head"], jax.Array)
    assert total.get_value() == 7
    with jax.enable_x64(True):
        outputs, state = jax.jit(lambda v: f.apply(f.state, v))(np.ones(3))
    assert outputs["head"].tolist() == [7, 7] and state["total"] == 10
    with pytest.raises(TypeError, match=r"argument 0 \('x'\) has rank 0"):
        f(1.0)
    with pytest.raises(TypeError, match="jax.enable_x64"):
        f.jax_fn(np.ones(3))


def test_no_global_setting_changes():
    code = """
import sys, jax.numpy as jnp, pytensor, pytensor.tensor as pt, jaxlinker.pytensor
x = pt.dscalar()
assert pytensor.function([x], x + 1, mode="JAXLINKER")(1e-12) == 1 + 1e-12
assert jnp.ones(1).dtype == "float32"
assert not {"pytensor.link.jax.dispatch", "pymc", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
