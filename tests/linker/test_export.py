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
        ((X, 0), TypeError, "length 3"),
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


def test_python_code_and_stages_are_refused_by_name(reload):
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
    with pytest.raises(jl.ExportError, match="(?s)depends on computed data.*node Unique"):
        reload(jl.function([x], jl.unique(x)), X)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:5], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"\0", "altered"),
        (lambda data: data.replace(b"total", b"other"), "altered"),
        (lambda data: data[:-40] + b"\1" + data[-39:], "altered"),
        (lambda data: data[:8] + b"\2" + data[9:], "format 2.*newer release"),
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
