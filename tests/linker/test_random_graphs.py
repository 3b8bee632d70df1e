"""Random native graphs against NumPy: the same values, shapes and dtypes, or the same error.

A recipe is a list of steps that NumPy and jaxlinker can both follow. All values are small multiples
of a half, so that rounding cannot tip a comparison.
"""

import random
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxlinker as jl
from jaxlinker.graph import toposort

ERRORS = (IndexError, ValueError, AssertionError)


def put(x, indices, values, accumulate=False):
    if any(map(np.ndim, indices)):  # As in PyTorch, a scalar beside an empty index is not checked.
        indices = [np.atleast_1d(i) if np.asarray(i).dtype.kind == "i" else i for i in indices]
    x, key = np.array(x), tuple(slice(None) if i is None else i for i in indices)
    spread = np.empty(np.shape(x[key]), x.dtype)
    spread[...] = values  # An assignment also takes extra leading axes of length one.
    np.add.at(x, key, spread) if accumulate else x.__setitem__(key, spread)
    return x


def scan(step, carry, xs=None, length=None, reverse=False):
    rows, order = [], slice(None, None, -1 if reverse else 1)
    for x in [None] * length if xs is None else xs[order]:
        carry, y = step(carry, x)
        rows.append(y)
    if not rows:
        raise NotImplementedError("the shape of no rows is unknown")
    return carry, np.stack(rows[order])


def while_loop(condition, body, carry, max_steps=None):
    for _ in range(max_steps or 99):
        carry = body(carry) if condition(carry) else carry
    return carry


def check(x, condition, message):
    assert np.all(condition), message
    return x


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in set(jl.__all__) & set(np.__all__)},
    softmax=scipy.special.softmax,
    lift=lambda function: getattr(np, function.__name__),
    **{"index_put": put, "scan": scan, "while_loop": while_loop, "check": check},
    cond=lambda p, if_true, if_false: if_true() if p else if_false(),
    constant=lambda value: value,
)


def real(x):
    return x.astype("float64")


def whole(x):
    return x.astype("int64")


def count(x):
    return abs(whole(x).sum()) % 4


def axis(r, x):
    return r.choice([None, 0, -1])


def halves(xp, x):
    """Round to a multiple of a half, by an offset that no simple fraction lies on."""
    return xp.floor(x * 2 + 0.2137) / 2


def positive(xp, a):
    """A positive definite matrix with a row for each element of the last axis."""
    rows = real(a).reshape(-1, a.shape[-1])
    return rows.T @ rows + xp.eye(a.shape[-1])


def gradient(xp, r, a, b):
    """The gradient of a sum, which NumPy gets by its formula."""
    x, weight = real(a) + 0, real(b).sum()
    kind = r.randrange(3)
    if xp is not jl:
        return [2 * x * weight, np.where(x > 0, 3 * x * x, 0), np.full(x.shape, x.size * 2.0)][kind]
    if kind == 2:
        return jl.grad(jl.grad(x.sum() ** 2, x).sum(), x)
    return jl.grad((x[x > 0] ** 3).sum() if kind else (x * x * weight).sum(), x)


# Each takes a library, a source of fixed choices, and two earlier values.
STEPS = [
    lambda xp, r, a, b: a * 1 + b,
    lambda xp, r, a, b: xp.clip(a * 1 * b, -9, 9),
    lambda xp, r, a, b: r.choice([2, 0.5, -1]) * a - r.choice([1, 1.5]),
    lambda xp, r, a, b: xp.maximum(a, b),
    lambda xp, r, a, b: xp.where(a > 0, b, r.choice([0, 0.5])),
    lambda xp, r, a, b: r.choice([xp.less, xp.equal, xp.logical_and])(a, b),
    lambda xp, r, a, b: r.choice([xp.floor_divide, xp.remainder])(a * 1, r.choice([2, -3])),
    lambda xp, r, a, b: xp.clip(whole(a), -2, 2) ** xp.clip(whole(b), r.choice([0, -1]), 3),
    lambda xp, r, a, b: r.choice([xp.sum, xp.max, xp.min, xp.any, xp.all])(a, axis(r, a)),
    lambda xp, r, a, b: xp.sum(a, r.choice([0, -1]), keepdims=True),
    lambda xp, r, a, b: r.choice([xp.argmax, xp.cumsum])(a, axis(r, a)),
    lambda xp, r, a, b: xp.round(xp.mean(xp.concatenate([real(a).ravel(), [0.01]])) * 3),
    lambda xp, r, a, b: xp.sort(a, r.choice([0, -1])),
    lambda xp, r, a, b: real(a) @ b,
    lambda xp, r, a, b: a.T,
    lambda xp, r, a, b: a.reshape(r.choice([-1, (1, -1), (2, -1)])),
    lambda xp, r, a, b: a.reshape(b.shape),
    lambda xp, r, a, b: xp.broadcast_to(a, b.shape),
    lambda xp, r, a, b: xp.concatenate([a, b]),
    lambda xp, r, a, b: xp.stack([a, b], -1),
    lambda xp, r, a, b: xp.constant(2) * a.shape[r.choice([0, -1])] - a.size,
    lambda xp, r, a, b: xp.arange(a.shape[0]),
    lambda xp, r, a, b: xp.eye(count(a), count(b), r.choice([0, count(b) - 1])),
    lambda xp, r, a, b: xp.full((count(a), 1), real(b).sum()),
    lambda xp, r, a, b: xp.ones(whole(a).sum() % 4 - 1),
    lambda xp, r, a, b: a[whole(b)],
    lambda xp, r, a, b: a[..., whole(b) % 2],
    lambda xp, r, a, b: a[count(b) :: r.choice([1, -1, 2])],
    lambda xp, r, a, b: a[None, ..., : count(b) - 1],
    lambda xp, r, a, b: a[b > 0],
    lambda xp, r, a, b: a[a > r.choice([-1, 0, 9])],
    lambda xp, r, a, b: a[a > 0][r.choice([0, -1, slice(1, None), slice(-1)])],
    lambda xp, r, a, b: r.choice([xp.sum, xp.max, xp.all])(a[b > 0] * 2, axis(r, a)),
    lambda xp, r, a, b: a[:, a.sum(0) > 0] + r.choice([1, b]),
    lambda xp, r, a, b: a[a > 0] * 1 - b[a > 0],
    lambda xp, r, a, b: a[a.sum(-1) > 0, count(b) - 1],
    lambda xp, r, a, b: xp.unique(a),
    lambda xp, r, a, b: xp.argwhere(a),
    lambda xp, r, a, b: xp.index_put(real(a), (b > 0,), real(a)[b > 0] * 2, r.random() < 0.5),
    lambda xp, r, a, b: xp.index_put(real(a), (a > 0,), r.choice([7, real(b)])),
    lambda xp, r, a, b: xp.index_put(real(a), (whole(b),), 0.5, True),
    lambda xp, r, a, b: xp.index_put(real(a), (a.sum(-1) > 0, count(b)), real(b).sum()),
    lambda xp, r, a, b: xp.check(a, b < 3, "too large"),
    # A Python number takes the dtype of an array, also after it is folded.
    lambda xp, r, a, b: real(a.astype("float32") * (xp.constant(0.5) + 2**-30) * 2),
    lambda xp, r, a, b: whole(whole(a).astype("int8") * (xp.constant(50) * 2)) % 7,
    lambda xp, r, a, b: xp.einsum(r.choice(["ij,kj->ik", "i...,i->...", "i,i"]), real(a), real(b)),
    lambda xp, r, a, b: halves(xp, 9 * xp.softmax(xp.concatenate([real(a).ravel(), [1]]))),
    lambda xp, r, a, b: xp.take(a, whole(b), axis(r, a)),
    lambda xp, r, a, b: xp.take_along_axis(a, whole(b) % 2, -1),
    lambda xp, r, a, b: xp.pad(a[None], r.choice([1, (0, count(b))]), constant_values=1),
    lambda xp, r, a, b: xp.pad(a[None], (1, 0), r.choice(["edge", "wrap", "reflect"])),
    lambda xp, r, a, b: r.choice([xp.tril, xp.triu])(a[None], count(b) - 1),
    lambda xp, r, a, b: xp.diag(a, r.choice([0, 1, -1])),
    lambda xp, r, a, b: xp.trace(a * 1),
    lambda xp, r, a, b: halves(xp, xp.linalg.solve(positive(xp, a), real(b))),
    lambda xp, r, a, b: halves(
        xp, r.choice([xp.linalg.cholesky, xp.linalg.eigvalsh])(positive(xp, a))
    ),
    lambda xp, r, a, b: halves(xp, xp.real(xp.fft.rfft(real(a)[None], r.choice([None, 4])))),
    lambda xp, r, a, b: xp.lift(r.choice([jnp.flip, jnp.zeros_like, jnp.atleast_2d]))(a),
    gradient,
]


def with_body(xp, r, a, b):
    """A branch or a loop around further random steps."""
    picks = [(r.choice(STEPS), r.random()) for _ in range(2)]

    def body(x, pick=0):
        return follow(xp, [x, b], (*picks[pick], 0, 1))

    def advance(carry, x):
        y = body(x)
        return carry + real(y).sum(), y

    kind, reverse = r.randrange(5), r.random() < 0.5
    if kind == 0:
        return xp.cond(a.sum() > 0, lambda: real(body(a)), lambda: real(body(a, 1)))
    if kind == 1:
        return r.choice(xp.scan(advance, 0.0, a, reverse=reverse))
    if kind == 2:
        return xp.scan(advance, 0.0, xp.arange(count(a) + 1))[0]
    if kind == 3:
        return xp.scan(lambda c, _: (real(body(c)), c.sum()), real(a), length=2)[0]
    start, limit = (xp.constant(0), real(a)), r.choice([None, 2])
    return xp.while_loop(
        lambda c: c[0] < count(b), lambda c: (c[0] + 1, real(body(c[1]))), start, limit
    )[1]


def arguments(rng, rows):
    return [
        rng.integers(-4, 7, (rows, 3)) / 2,
        rng.integers(-2, 4, rows),
        rng.random((rows, 3)) < 0.5,
        np.array(rng.integers(0, 4)),
    ]


def constants(xp):
    return [xp.astype(np.array([1.0, -0.5, 2.0]), "float64"), xp.astype(np.array(1), "int64")]


def follow(xp, values, step):
    function, seed, first, second = step
    result = function(xp, random.Random(seed), values[first], values[second])
    return result if xp is jl else np.asarray(result)


def draw_step(r, n_values):
    function = with_body if r.random() < 0.2 else r.choice(STEPS)
    operands = r.choices(range(n_values), range(3, n_values + 3), k=2)
    return function, r.random(), *operands


def make_recipe(r, given, draw=draw_step, follow=follow, length=7, sizes=range(61)):
    """Return steps that NumPy can follow for these arguments."""
    values, recipe = [*given, *constants(NUMPY)], []
    while len(recipe) < length:
        try:
            result = follow(NUMPY, values, step := draw(r, len(values)))
        except (*ERRORS, TypeError, NotImplementedError):
            continue
        if result.ndim <= 3 and result.size in sizes and np.all(abs(real(result)) < 1e4):
            values.append(result), recipe.append(step)
    return recipe


def expect(recipe, given, follow=follow):
    """Return NumPy's values, and the classes of the errors of steps whose operands exist."""
    values, errors = [*given, *constants(NUMPY)], []
    for step in recipe:
        try:
            reached = all(values[i] is not None for i in step[2:])
            values.append(follow(NUMPY, values, step) if reached else None)
        except ERRORS as error:
            values.append(None), errors.extend(c for c in ERRORS if isinstance(error, c))
    return values, tuple(errors)


def symbolic(recipe, given, follow=follow, declare=lambda shape: [None] * len(shape)):
    """Return the inputs, the constants and the value of each step, as tensors."""
    inputs = [jl.tensor(f"x{i}", a.dtype, declare(a.shape)) for i, a in enumerate(given)]
    values = [*inputs, *constants(jl)]
    for step in recipe:
        values.append(follow(jl, values, step))
    return values


def build(recipe, given, follow=follow):
    """Return the function of a recipe's last values, and their positions."""
    values = symbolic(recipe, given, follow)
    inputs = values[: len(given)]
    read = {variable for node in toposort(values) for variable in node.inputs}
    kept = [i for i in range(len(values))[-len(recipe) :] if values[i] not in read]
    return jl.function(inputs, [values[i] for i in kept]), kept


def agree(found, expected, kept):
    for i, result in zip(kept, found, strict=True):
        np.testing.assert_allclose(result, expected[i], strict=True, err_msg=f"value {i}")


def is_of_an_empty_mask(error):
    """NumPy lets an empty mask index an axis of any length, and PyTorch does not."""
    return re.match(r"a mask of shape \([^)]*\b0", str(error))


def check_calls(f, kept, recipe, calls, follow=follow):
    for given in calls:
        try:
            expected, errors = expect(recipe, given, follow)
        except (TypeError, NotImplementedError):
            continue
        try:
            found = f(*given)
        except ERRORS as error:
            assert "size_" not in str(error), "a message holds a symbolic size"
            if isinstance(error, errors) or is_of_an_empty_mask(error):
                continue
            raise
        assert not errors, f"NumPy raises {errors}"
        agree(found, expected, kept)


def compare(seed):
    r, rng = random.Random(seed), np.random.default_rng(seed)
    calls = [arguments(rng, rows) for rows in (3, 3, 3, r.choice([0, 1, 2]))]
    recipe = make_recipe(r, calls[0])
    f, kept = build(recipe, calls[0])
    check_calls(f, kept, recipe, calls)
    try:
        with jax.enable_x64(True):
            found = jax.jit(lambda *arrays: f.jax_fn(*arrays, calls[0][-1]))(*calls[0][:-1])
    except (jl.TracedValueError, *ERRORS) as error:
        # Without checks, a loop whose body cannot be traced is an error even if it never runs.
        is_expected = "in node WhileLoop" in str(error) or is_of_an_empty_mask(error)
        assert isinstance(error, jl.TracedValueError) or is_expected
        return
    agree(found, expect(recipe, calls[0])[0], kept)


@pytest.mark.filterwarnings("ignore::jaxlinker.RecompileWarning")
@pytest.mark.parametrize(
    "seed",
    [
        n if n < 10 or n in (103, 153) else pytest.param(n, marks=pytest.mark.slow)
        for n in range(400)
    ],
)
@pytest.mark.halved
def test_a_random_graph_agrees_with_numpy(seed):
    compare(seed)
