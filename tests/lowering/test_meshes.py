"""Native graphs inside ``jax.shard_map``, and in a caller's trace on explicit axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxlinker as jl
from jaxlinker.ops.nn import GroupedLinear
from tests.linker.meshes import spread

w, x = jl.scalar("w", "float32"), jl.tensor("x", "float32", (None,))
W, X = np.float32(1.5), np.array([0.5, 1, -3, -4], "float32")


def growing(w, x):
    """The two devices take different numbers of steps, and the carries vary one after another."""
    start = [jl.constant(np.float32(1)), w]
    return jl.while_loop(lambda c: c[0] < abs(x).sum(), lambda c: [c[0] * w, c[0]], start, 9)[1]


def grouped(w, x):
    stack, ends = w * jl.constant(X.reshape(2, 1, 2)), jl.constant(np.int32([1, 2]))
    return GroupedLinear()(x[:, None], stack, ends).sum()


GRAPHS = {
    "scan": lambda w, x: jl.scan(lambda c, x: ([c[1], c[0] * w + x], x), [w, w], x)[0][0],
    "cond": lambda w, x: jl.cond(x.sum() > 0, lambda: w * x.sum(), lambda: w * w),
    "while": growing,
    "primitive": grouped,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_values_and_gradients_inside_shard_map(name):
    f = jl.function([w, x], GRAPHS[name](w, x))
    mesh = spread(X, "rows").sharding.mesh

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("rows")), out_specs=P())
    def mapped(w, x):
        return jax.lax.psum(f.jax_fn(w, x), "rows")

    expected = jax.jit(jax.value_and_grad(lambda w: f.jax_fn(w, X[:2]) + f.jax_fn(w, X[2:])))(W)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(mapped))(W, X), expected, rtol=1e-6)


def test_vmap_of_a_loop_over_an_explicit_axis():
    start = jl.constant(np.float32([1, 2]))
    f = jl.function([x], jl.scan(lambda c, x: (c * x, x), start, x)[0])
    rows = spread(X.reshape(2, 2), "rows", kind=AxisType.Explicit)
    with jax.set_mesh(rows.sharding.mesh):
        found = jax.jit(jax.vmap(f.jax_fn))(rows)
    assert found.tolist() == [[0.5, 1], [12, 24]] and found.sharding.spec[0] == "rows"


def test_explicit_axes_keep_the_states_sharding_and_the_checks():
    labels, count = jl.tensor("labels", "int32", (None,)), jl.scalar("count", "int32")
    table = jl.shared(np.arange(4, dtype="float32"), "table")
    f = jl.function([labels, count], [table[labels], jl.zeros(count)], updates={table: table + 1})
    rows = spread(np.array([3, 0, 1, 1], "int32"), "rows", kind=AxisType.Explicit)
    with jax.set_mesh(rows.sharding.mesh):
        three = jnp.int32(3)
        run = checkify.checkify(jax.jit(lambda state, rows: f.apply(state, rows, three)))
        error, ((found, zeros), state) = run(f.state, rows)
        assert error.get() is None and "index 4" in run(f.state, rows + 1)[0].get()
    assert found.tolist() == [3, 0, 1, 1] and found.sharding.spec == P("rows")
    assert zeros.shape == (3,) and state["table"].sharding.is_fully_replicated
