import os
import pickle
from collections import namedtuple
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.linker.export import container

x = jl.tensor("x", "float64", (None, 3))
i, n = jl.scalar("i", "int64"), jl.scalar("n", "int64")
X = np.arange(12.0).reshape(4, 3)
Pair = namedtuple("Pair", "row total")


class TooLarge(OverflowError):
    pass


@pytest.fixture
def reload(tmp_path):
    def reload(f, *args, **options):
        f.export(tmp_path / "f.jlx", *args, **options)
        return jl.load(tmp_path / "f.jlx")

    return reload


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    total = jl.shared(np.ones(3), "total")
    row = jl.check(x[i], x[i] < 100, "a row is too large", TooLarge)
    outputs = {"pair": Pair(jl.sin(row), total), "eye": [jl.eye(n)]}
    path = tmp_path_factory.mktemp("export") / "f.jlx"
    jl.function([x, i, n], outputs, updates={total: total + row}).export(path, X, 0, 2)
    return path


def test_structure_values_and_state(path):
    f = jl.load(path)
    f(X, 1, 2)
    result = pickle.loads(pickle.dumps(f))(X, n=2, i=-1)
    np.testing.assert_allclose(result["pair"].row, np.sin(X[-1]), strict=True)
    np.testing.assert_array_equal(result["pair"].total, 1 + X[1])
    np.testing.assert_array_equal(result["eye"][0], np.eye(2), strict=True)
    np.testing.assert_array_equal(jl.load(path).state["total"], np.ones(3))


def test_checks_keep_their_class_and_place(path):
    f = jl.load(path)
    with pytest.raises(IndexError, match=r"(?s)index 9 is out of bounds.*test_export.py"):
        f(X, 9, 2)
    with pytest.raises(OverflowError, match="TooLarge: a row is too large"):
        f(X * 100, 1, 2)
    np.testing.assert_array_equal(f.state["total"], np.ones(3))


def test_gradient(path):
    f = jl.load(path)
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(lambda x: f.jax_fn(x, 0, 2)["pair"].row.sum()))(X)
    np.testing.assert_allclose(gradient, np.cos(X) * [[1], [0], [0], [0]])


def test_a_32_bit_function_needs_no_64_bit_scope(reload):
    y, j = jl.tensor("y", "float32", (3,)), jl.scalar("j", "int32")
    f = reload(jl.function([y, j], y[j] ** 2), np.ones(3, "float32"), 0)
    gradient = jax.grad(f.jax_fn)(np.arange(3, dtype="float32"), 2)
    np.testing.assert_array_equal(gradient, [0, 0, 4])


def test_a_loop_without_a_gradient_runs_and_says_so(reload):
    doubled = jl.while_loop(lambda c: c < 100, lambda c: c * 2, x.sum())
    f = reload(jl.function([x], doubled), X)
    assert float(f(X)) == 132
    with jax.enable_x64(True), pytest.raises(jl.ExportError, match="no gradient could be"):
        jax.grad(f.jax_fn)(X)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((X, 0, 3), ValueError, "n is 3, but was exported as 2: node Eye"),
        ((X[:2], 0, 2), ValueError, r"'x'\) has shape \(2, 3\), expected \(4, 3\)"),
        ((X, 0), TypeError, "missing: n"),
        ((X * 1j, 0, 2), TypeError, "complex128"),
    ],
)
def test_other_arguments_are_refused(path, args, error, message):
    with pytest.raises(error, match=message):
        jl.load(path)(*args)


def test_symbolic_batch(reload):
    labels = jl.tensor("labels", "int64", (None,))
    size = x.shape[0]
    outputs = [
        x.reshape(size * 3, -1),
        x.reshape(-1, x.shape[1], 1),
        x.reshape(x.size),
        x.mean(0) + x.sum() / size,
        jl.broadcast_to(x[0], x.shape) ** 2,
        jl.ones((size + 1, 2)),
        x[jl.arange(size), labels],
        x[::-1, 1:][: size - 1],
        jl.index_put(x, (jl.arange(size), labels), -1.0),
        jl.concatenate([x, x @ np.ones((3, 3))]),
        jl.eye(size),
        x[x > 2].mean(),
        jl.scan(lambda c, row: (c + row, c), x[-1], x)[1],
    ]
    f = jl.function([x, labels], outputs)
    loaded = reload(f, X, np.zeros(4, int), symbolic_batch=True)
    for count in (1, 7):
        args = np.arange(3.0 * count).reshape(-1, 3) + 1, np.arange(count) % 3
        for found, expected in zip(loaded(*args), f(*args), strict=True):
            np.testing.assert_allclose(found, expected, strict=True)
    with pytest.raises(IndexError, match="index 3"):
        loaded(X, np.full(4, 3))
    with pytest.raises(ValueError, match="batch size must be one number"):
        loaded(X, np.zeros(2, int))


def test_symbolic_batch_of_some_arguments(reload):
    w = jl.tensor("w", "float64", (None,))
    f = jl.function([x, w], x @ w)
    with pytest.raises(jl.ExportError, match=r"x: float64\[4, 3\], w: float64\[3\]"):
        reload(f, X, X[0], symbolic_batch=True)
    loaded = reload(f, X, X[0], symbolic_batch=["x"])
    np.testing.assert_array_equal(loaded(X[:2], X[1]), X[:2] @ X[1])
    with jax.enable_x64(True):
        gradient = jax.grad(lambda w: loaded.jax_fn(X[:2], w).sum())(X[1])
    np.testing.assert_array_equal(gradient, X[:2].sum(0))


@pytest.mark.parametrize(
    ("output", "node"),
    [
        (x.reshape(2, -1), "Reshape"),
        (x + np.ones((4, 3)), "add"),
        (jl.ones(jl.where(x.shape[0] == 1, 5, 2)), "Full"),
    ],
)
def test_what_depends_on_the_batch_size_is_refused(reload, output, node):
    with pytest.raises(jl.ExportError, match=f"(?s)cannot be symbolic.*node {node}"):
        reload(jl.function([x], output), X, symbolic_batch=True)


def test_a_gradient_that_needs_the_batch_size_is_left_out(reload):
    class Product(jl.Op):
        pass

    jl.jax_funcify.register(Product)(lambda op: lambda a: a.prod())
    f = reload(jl.function([x], Product()(x)), X, symbolic_batch=True)
    assert float(f(X[1:2])) == 60
    with jax.enable_x64(True), pytest.raises(jl.ExportError, match="no gradient could be"):
        jax.grad(f.jax_fn)(X)


def test_zeros_have_the_shape_of_an_argument(reload):
    f = reload(jl.function([x, i], x[i]), X, 0, symbolic_batch=True)
    np.testing.assert_array_equal(f.zeros("x", batch=2), np.zeros((2, 3)), strict=True)
    np.testing.assert_array_equal(f.zeros(1), np.int64(0), strict=True)
    with pytest.raises(TypeError, match=r"needs the lengths \['batch'\], got \['rows'\]"):
        f.zeros("x", rows=2)
    with pytest.raises(KeyError, match="no argument 'y'"):
        f.zeros("y")


def test_python_code_is_refused_by_name(reload):
    class Foreign(jl.Op):
        def perform(self, node, inputs, output_storage):
            output_storage[0][0] = inputs[0]

    class CallsBack(jl.Op):
        pass

    jl.jax_funcify.register(CallsBack)(lambda op: lambda x: jax.pure_callback(np.sin, x, x))
    with (
        pytest.warns(jl.FallbackWarning),
        pytest.raises(jl.ExportError, match="(?s)callb.*Foreign"),
    ):
        reload(jl.function([x], Foreign()(x)), X)
    with pytest.raises(jl.ExportError, match="callback"):
        reload(jl.function([x], CallsBack()(x)), X)


def assert_same(loaded, f, *args):
    for found, expected in zip(loaded(*args), f(*args), strict=True):
        np.testing.assert_allclose(found, expected, strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("outputs", "batch"),
    [
        ([x[x > 5] * 2, x.sum(), x], True),
        ([x[x > 5] + jl.sin(x)[x > 5]], False),
        pytest.param([jl.unique(jl.maximum(x, 5))], False, marks=pytest.mark.slow),
        pytest.param([jl.ones(((x > 5).sum(), 3)), x[x[:, 2] > 5]], False, marks=pytest.mark.slow),
        ([jl.cond(x.max() > 7, lambda: x[0], lambda: x[:, 0])], False),
    ],
)
def test_several_stages_follow_other_data(reload, outputs, batch):
    f = jl.function([x], outputs)
    loaded = pickle.loads(pickle.dumps(reload(f, X, symbolic_batch=batch)))
    for data in (X + 2, X - 5, X - 20, *[X[1:]] * batch):
        assert_same(loaded, f, data)


def test_several_stages_keep_checks_state_and_fixed_values(reload):
    total = jl.shared(0.0, "total")
    chosen = x[x > 5]
    f = jl.function([x, i, n], [chosen[i:][:n], chosen], updates={total: total + chosen[3]})
    loaded = reload(f, X, 1, 2)
    assert_same(loaded, f, X + 1, 1, 2)
    for data in (X - 3, X - 20):
        with pytest.raises(IndexError):
            loaded(data, 1, 2)
    with pytest.raises(ValueError, match="exported as 2"):
        loaded(X, 1, 3)
    assert float(loaded.state["total"]) == 9
    with jax.enable_x64(True), pytest.raises(jl.TracedValueError, match="several stages"):
        jax.jit(lambda x: loaded.jax_fn(x, 1, 2))(X)


def test_stages_that_fit_only_some_sizes_keep_the_example(reload):
    f = jl.function([x], [x[x > 5] + np.arange(6)])
    with pytest.warns(UserWarning, match="only the sizes that the example computes"):
        loaded = reload(f, X)
    assert_same(loaded, f, X[::-1])
    with pytest.raises(ValueError, match="no program for these data, where the size of .* is 7"):
        loaded(X + 1)


def test_platforms(reload, tmp_path):
    class Schur(jl.Op):
        pass

    def platforms():
        return jax.export.deserialize(bytearray(container.read(tmp_path / "f.jlx")[1][0])).platforms

    jl.jax_funcify.register(Schur)(lambda op: lambda a: jax.scipy.linalg.schur(a)[0])
    only_cpu, anywhere = jl.function([x], [Schur()(x)]), jl.function([x], x + 1)
    assert_same(reload(only_cpu, X[:3]), only_cpu, X[1:])
    assert platforms() == ("cpu",)
    with pytest.raises(jl.ExportError, match="for cpu and cuda.*[Ss]chur"):
        reload(only_cpu, X[:3], platforms=["cpu", "cuda"])
    for named, stored in ((None, ("cpu", "cuda")), ("tpu", ("tpu",))):
        reload(anywhere, X, platforms=named)
        assert platforms() == stored
    with pytest.raises(jl.ExportError, match="must be some of"):
        reload(anywhere, X, platforms=["gpu"])


def test_a_kernel_that_jax_may_change_needs_the_same_jax(reload, tmp_path):
    class Pivots(jl.Op):
        pass

    jl.jax_funcify.register(Pivots)(lambda op: lambda a: jax.scipy.linalg.qr(a, pivoting=True)[2])
    f = jl.function([x], [Pivots()(x)])
    assert_same(reload(f, X), f, np.sin(X))
    header, blobs = container.read(tmp_path / "f.jlx")
    container.write(tmp_path / "old", {**header, "jax": "0.1"}, blobs)
    with pytest.raises(jl.ExportError, match="LAPACK kernel of jax 0.1"):
        jl.load(tmp_path / "old")


def test_writing_has_the_manners_of_open(tmp_path):
    f, real, link = jl.function([x], x + 1), tmp_path / "real", tmp_path / "link"
    real.touch()
    real.chmod(0o640)
    link.symlink_to(real)
    f.export(link, X)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    np.testing.assert_array_equal(jl.load(real)(X), X + 1)
    for path in (tmp_path / "absent" / "f", tmp_path, real / "f"):
        with pytest.raises(OSError) as caught:
            f.export(path, X)
        assert caught.value.filename == str(path)
    assert set(tmp_path.iterdir()) == {real, link}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:5], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"\0", "altered"),
        (lambda data: data.replace(b"total", b"other"), "altered"),
        (lambda data: data[:-40] + b"\1" + data[-39:], "altered"),
        (lambda data: data[:8] + b"\4" + data[9:], "format 4.*newer release"),
        (lambda data: pickle.dumps(X), "not a file that Function.export wrote"),
    ],
)
def test_a_bad_file_is_refused(path, tmp_path, change, message):
    (tmp_path / "bad").write_bytes(change(path.read_bytes()))
    with pytest.raises(jl.ExportError, match=message):
        jl.load(tmp_path / "bad")


def test_a_program_that_this_jax_cannot_read_is_refused(path, tmp_path):
    header, blobs = container.read(path)
    container.write(tmp_path / "new", {**header, "jax": "99.0"}, [b"unknown", *blobs[1:]])
    with pytest.raises(jl.ExportError, match="jax 99.0 wrote"):
        jl.load(tmp_path / "new")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "f").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        jl.function([x], x + 1).export(tmp_path / "f", X)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("f", b"old")]


def test_a_file_of_format_1_still_opens():
    """The file was written with jax 0.10.2. Never write it again: a new format adds another."""
    f = jl.load(Path(__file__).with_name("format1.jlx"))
    weights = np.array([1.0, 2.0, 3.0])
    result = f(X[:2], 1, 2)
    np.testing.assert_allclose(result["scores"], np.tanh(X[:2] @ weights / 100))
    np.testing.assert_array_equal(result["picked"][0], X[:2, 1] * np.ones((2, 1)))
    assert int(f.state["calls"]) == 1
    with pytest.raises(IndexError, match="index 3"):
        f(X, 3, 2)
    with pytest.raises(ValueError, match="exported as 2"):
        f(X, 0, 3)
    with jax.enable_x64(True):
        gradient = jax.grad(lambda x: f.jax_fn(x, 0, 2)["scores"].sum())(np.zeros((5, 3)))
    np.testing.assert_allclose(gradient, np.tile(weights / 100, (5, 1)))


def test_a_file_of_format_2_still_opens():
    """Release 45498a8 wrote it with jax 0.10.2. It has two stages and an open batch size."""
    f, total = jl.load(Path(__file__).with_name("format2.jlx")), 1
    for data in (X, X[:2], X[:2] + 1, np.tile(X, (2, 1))):
        result = f(data, i=-1)
        np.testing.assert_array_equal(result["chosen"], 2 * data[data > 5], strict=True)
        np.testing.assert_array_equal(result["row"], data[-1], strict=True)
        total += data[data > 5].sum()
    with pytest.raises(IndexError, match="index 4"):
        f(X, 4)
    with pytest.raises(ValueError, match="batch size must be one number, at least 1"):
        f(X[:0], 0)
    assert float(f.state["total"]) == total


def test_a_file_of_format_3_still_opens():
    """It was written with jax 0.10.2, from a PyTorch function with another path for one row."""
    f, weights = jl.load(Path(__file__).with_name("format3.jlx")), np.array([1, 2, 3], "float32")
    for rows in (1, 2, 3, 4, 9):
        data = np.resize(X, (rows, 3)).astype("float32")
        y, cache = f(data, cache=f.zeros("cache"))
        np.testing.assert_array_equal(y, (data @ weights).squeeze(), strict=True)
        np.testing.assert_array_equal(cache.total, data.sum(0), strict=True)
    assert f._stateful.history.padded == 1
    with pytest.raises(ValueError, match="at most 50, got 51: the module raises ValueError: too"):
        f(np.ones((51, 3), "float32"), cache=cache)


def test_every_file_is_written_in_the_newest_format(path):
    assert path.read_bytes()[8:12] == container.FORMAT.to_bytes(4, "little")


def test_named_axes_stay_open(reload, tmp_path):
    a, w = jl.tensor("a", "float64", (None, None)), jl.tensor("w", "float64", (None,))
    f = jl.function([a, w], [(a * w).sum(1), a[a > 4]])
    axes = {"a": {0: "rows", -1: "width"}, 1: {0: "width"}}
    loaded = reload(f, X, X[0], symbolic_axes=axes)
    for data in (X, X.T, X[:1, :1], np.ones((7, 5)) * 9):
        found = loaded(data, data[0])
        np.testing.assert_array_equal(found[0], (data * data[0]).sum(1), strict=True)
        np.testing.assert_array_equal(found[1], data[data > 4], strict=True)
    with pytest.raises(ValueError, match="the length 'width' must be one number"):
        loaded(X, X[0, :2])
    for wrong, message in [
        ({"a": {0: "n"}, "w": {0: "n"}}, "must have one length"),
        ({"w": {1: "n"}}, "no array with an axis 1"),
        ({"v": {0: "n"}}, r"names \['v'\]"),
        ({"a": {0: "2*n"}}, "plain names"),
        ({"a": [0]}, "plain names"),
    ]:
        with pytest.raises(jl.ExportError, match=message):
            reload(f, X, X[0], symbolic_axes=wrong)


@pytest.mark.parametrize("batch", [False, True])
def test_a_loaded_function_of_integers_takes_every_transformation(reload, batch):
    ids, table = jl.tensor("ids", "int64", (None,)), jl.shared(X.astype("float32"), "table")
    f = jl.function([ids], [jl.sin(table[ids]), ids + 1])
    loaded, rows = reload(f, np.arange(3), symbolic_batch=batch), np.array([[0, 3, 3], [2, 1, 0]])

    def results(f):
        def loss(state, ids):
            return f.apply(state, ids)[0][0].sum()

        def mean(state):
            return jax.vmap(loss, (None, 0))(state, rows).mean()

        return [
            jax.jit(f.jax_fn)(rows[0]),
            jax.vmap(jax.vmap(f.jax_fn))(rows[None]),
            jax.jit(jax.grad(mean))(f.state),
            jax.vmap(jax.grad(loss), (None, 0))(f.state, rows),
        ]

    with jax.enable_x64(False):
        for found, expected in zip(*map(jax.tree.leaves, map(results, (loaded, f))), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)
