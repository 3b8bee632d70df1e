"""Each rule, on JAX functions and their gradients: padded and poisoned against unpadded."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest
from jax import lax

from jaxlinker.linker.pad.template import Unpaddable, padded, template_for
from tests.linker.pad.padding import poisoned

pytestmark = pytest.mark.usefixtures("wide")
KERNEL = np.arange(18.0).reshape(2, 3, 3) / 9


@pytest.fixture
def wide():
    with jax.enable_x64(True):
        yield


def kernel_of(x):
    return x @ x.T + jnp.eye(x.shape[0])


def halving(value):
    return lax.while_loop(lambda y: abs(y) > 0.1, lambda y: y / 2, value)


def attention(x, y, i):
    heads = jnp.concatenate([x, x**2], 1).reshape(-1, 2, 3).transpose(1, 0, 2)
    scores = jnp.where(jnp.tri(x.shape[0], dtype=bool), heads @ heads.mT, -jnp.inf)
    return (jax.nn.softmax(scores) @ heads).transpose(1, 0, 2).reshape(-1, 6)


# x has n rows of 3, y has m elements, and i has n integers, some of them out of range.
SMOOTH = {
    "reductions": lambda x, y, i: (x.sum(0), (-abs(y)).max(), abs(x).min(0), y.var()),
    "running": lambda x, y, i: (y.cumsum(), lax.cumsum(x, 0, True)),
    "slices": lambda x, y, i: (x[1:-1], x[::-1], y[-3:], y[::2], y[-2::-3], x[x.shape[0] // 2 :]),
    "joins": lambda x, y, i: (jnp.concatenate([y, x[:, 0], y[:2], y]), jnp.tile(y, 3)),
    "shifts": lambda x, y, i: (jnp.roll(y, 2), lax.pad(x, 7.0, [(-1, 2, 1), (1, 0, 0)])),
    "reshapes": lambda x, y, i: (x.T.ravel(), x.reshape(3, -1), (x[:, :, None] * y).reshape(-1, 3)),
    "gathers": lambda x, y, i: (y.at[i].get(mode="fill", fill_value=2), x.at[i].get(mode="clip")),
    "scatters": lambda x, y, i: (y.at[i].add(x[:, 0]), x.at[1:].set(x[:-1]), x.at[:-2, 1].add(3)),
    "windows": lambda x, y, i: (
        lax.dynamic_slice_in_dim(y, i[0], 3),
        lax.dynamic_update_slice_in_dim(x, x[2:] ** 2, i[1], 0),
    ),
    "products": lambda x, y, i: (x.T @ x, jnp.log(abs(x)).T @ (x[:, :1] * y), y @ y),
    "attention": attention,
    "sort": lambda x, y, i: (jnp.sort(x, 0), y[jnp.argsort(-y)]),
    "cholesky": lambda x, y, i: jax.scipy.linalg.cho_solve(
        (jnp.linalg.cholesky(kernel_of(x)), True), x
    ),
    "lu": lambda x, y, i: (jnp.linalg.solve(kernel_of(x), x), jnp.linalg.slogdet(kernel_of(x))[1]),
    "scan": lambda x, y, i: [
        lax.scan(lambda c, row: (jnp.sin(c + row.sum()), c), y, x, reverse=back) for back in (0, 1)
    ],
    "cond": lambda x, y, i: lax.cond(i[0] > 0, lambda: y * x.sum(), lambda: y[::-1]),
}
OTHERS = {
    "positions": lambda x, y, i: ((-abs(y)).argmax(), x.argmin(0), (i > 99).any(), (i < 99).all()),
    "totals": lambda x, y, i: (x.prod(), y.cumprod(), lax.cumlogsumexp(y, 0, True)),
    "nonzero": lambda x, y, i: (jnp.nonzero(x > 0, size=y.shape[0]), jnp.bincount(i, length=4)),
    "extremes": lambda x, y, i: (y.at[i].max(x[:, 0]), y.at[1:].mul(2), y.at[i].set(1.0)),
    "not a number": lambda x, y, i: (jnp.argsort(jnp.log(y)), lax.cummax(y, 0, True)),
    "top": lambda x, y, i: (lax.top_k(jnp.where(y > 0, y, -jnp.inf), 4), lax.top_k(i, 2)),
    "while": lambda x, y, i: jax.vmap(halving)(y),
    "batches": lambda x, y, i: (jnp.linalg.eigvalsh(x[:, None] * x[..., None]), jnp.fft.fft(x)),
    "convolution": lambda x, y, i: (
        lax.conv_general_dilated(x.T[None], KERNEL, [2], [(1, 2)]),
        lax.conv_general_dilated(x.T[None], KERNEL, [1], [(2, 2)], [2], [2]),
        lax.reduce_window(-abs(y), -jnp.inf, lax.max, [3], [2], [(1, 1)]),
    ),
    "special": lambda x, y, i: jax.scipy.special.gammainc(abs(y), 2.0),
    "search": lambda x, y, i: jnp.searchsorted(jnp.arange(5.0) - 2, y),
}
QUICK = ["reductions", "slices", "reshapes", "scatters", "attention", "scan", "convolution", "top"]


def arrays(n, m):
    rng = np.random.default_rng(n)
    return [rng.normal(size=(n, 3)), rng.normal(size=m), rng.integers(-9, 18, n)]


def with_gradient(function, x, y, i):
    def cost(x, y):
        results = function(x, y, i)
        return sum(jnp.sin(z).sum() for z in jax.tree.leaves(results)), results

    return jax.grad(cost, (0, 1), has_aux=True)(x, y)


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in {**SMOOTH, **OTHERS}],
)
def test_padding_changes_nothing(name):
    function = partial(with_gradient, SMOOTH[name]) if name in SMOOTH else OTHERS[name]
    jax.clear_caches()  # JAX 0.10 compares sizes whose hashes collide there, which adds a guard.
    template = template_for(function, arrays(12, 17), [[0]] * 3)
    spec, options = template.spec, {"xla_backend_optimization_level": 0}
    bucket = spec.bucket([12, 17])
    program = jax.jit(partial(template, bucket), compiler_options=options)
    for given in (arrays(12, 17), arrays(10, 13), arrays(14, 21)):
        sizes = spec.sizes_of([x.shape for x in given])
        with poisoned():
            found = program(np.array(sizes), *padded(given, spec.padded(spec.inputs, bucket)))
        expected = jax.tree.leaves(jax.jit(function, compiler_options=options)(*given))
        shapes = spec.shapes(spec.outputs, sizes)
        for y, shape, z in zip(jax.tree.leaves(found), shapes, expected, strict=True):
            true = np.asarray(y)[tuple(map(slice, shape))]
            np.testing.assert_allclose(true, z, rtol=1e-9, atol=1e-11, strict=True)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda y: jnp.fft.fft(y), "fft"),
        (lambda y: lax.conv(y[None, None], y[None, None], [1], "VALID"), "conv_general_dilated"),
        (lambda y: jax.pure_callback(np.flip, jax.typeof(y), y), "pure_callback"),
        (lambda y: jax.random.normal(jax.random.key(0), y.shape), "random_bits"),
        (lambda y: y / len(y), "tracing with symbolic sizes fails"),
    ],
)
def test_what_has_no_rule_is_refused(function, cause):
    with pytest.raises(Unpaddable, match=cause):
        template = template_for(function, [np.ones(9)], [[0]])
        bucket = template.spec.bucket([9])
        shapes = template.spec.padded(template.spec.inputs, bucket)
        jax.make_jaxpr(partial(template, bucket))(np.array([9]), *padded([np.ones(9)], shapes))


@pytest.mark.parametrize(
    ("test", "holds", "fails"),
    [
        (lambda n: n > 10, [2, 10], [11]),
        (lambda n: n == 12, [11, 13], [12]),
        (lambda n: n in (np.int64(5), 6.0), [4, 7], [5, 6]),
        (lambda n: bool(n - 4), [3, 5], [4]),
        (lambda n: n % 3 == 0, [6, 300], [7, 8]),
        (lambda n: n % 2 == 0, [7, 301], [8]),
    ],
)
def test_a_trace_holds_only_where_python_would_decide_alike(test, holds, fails):
    spec = template_for(lambda y: y if test(y.shape[0]) else -y, [np.ones(9)], [[0]]).spec
    assert [n for n in [*holds, *fails, 0, 1] if spec.sizes_of([(n,)])] == holds


def test_a_length_may_follow_from_others():
    given = [np.ones(3), np.ones(4), np.ones(7)]
    spec = template_for(lambda a, b, c: jnp.concatenate([a, b]) * c, given, [[0]] * 3).spec
    assert spec.sizes_of([(9,), (2,), (11,)]) and not spec.sizes_of([(9,), (2,), (12,)])


def test_the_padded_function_cannot_be_differentiated():
    template = template_for(jnp.sum, [np.ones(9)], [[0]])
    with pytest.raises(TypeError, match="pad jax.grad"):
        jax.grad(partial(template, (16,), jnp.array([9])))(np.ones(16))
