import hashlib
import os
import subprocess
import sys
import zlib

import jax
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.linker.cache import folder

x, y = jl.tensor("x", "float64", (3,)), jl.tensor("y", "float64", (3,))
X, Y = np.arange(3.0), np.ones(3)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLINKER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(folder, "MIN_SECONDS", 0)
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    seen, compile = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda s: seen.append(s) or compile(s))
    return seen


def check(output=x * 2, expected=X * 2):
    np.testing.assert_array_equal(jl.function([x, y], output)(X, Y), expected)


def entries(cache):
    return list(cache.glob("*/*"))


def test_a_new_process_compiles_nothing(cache):
    code = """if True:
        import sys, jax, numpy as np, jaxlinker as jl
        jl.linker.cache.folder.MIN_SECONDS = 0
        if sys.argv[1] == "warm":
            jax.stages.Lowered.compile = None
        settings = dict(jax.config.values)
        x, i = jl.tensor("x", "float64", (3,)), jl.scalar("i", "int64")
        f = jl.function([x, i], x[i])
        assert float(f(np.arange(3.0), 2)) == 2 and jax.config.values == settings
        try:
            f(np.arange(3.0), 3)
        except IndexError:
            sys.exit(0)
        sys.exit(1)
    """
    for run in ("cold", "warm"):
        subprocess.run([sys.executable, "-c", code, run], check=True)


def test_only_the_same_program_is_reused(cache, compilations):
    check(), check()
    assert len(compilations) == 1
    check(y * 2, Y * 2)  # The same text, on another argument.
    for shift in (0, 1):  # And with a constant that JAX may keep out of the text.
        table = np.arange(3000.0).reshape(-1, 3) + shift
        check(x + table, X + table)
    for _ in range(2):
        (result,) = jl.function([x, y], x * 2)._stateful.run([X, Y], to_numpy=True)
        np.testing.assert_array_equal(result, X * 2)
    # Only on the CPU does a call for NumPy's results have a program of its own.
    assert len(compilations) == 4 + (jax.default_backend() == "cpu")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b[100:]])
def test_a_damaged_entry_is_replaced(cache, compilations, damage):
    check()
    (entry,) = entries(cache)
    entry.write_bytes(damage(entry.read_bytes()))
    check(), check()
    assert len(compilations) == 2


@pytest.mark.parametrize("error", [OSError(28, "No space left"), PermissionError(30, "Read-only")])
def test_a_full_or_read_only_cache_costs_only_time(cache, compilations, monkeypatch, error):
    def refuse(*args):
        raise error

    check()
    for name in ("replace", "utime"):
        monkeypatch.setattr(os, name, refuse)
    check(), check(x * 3, X * 3)
    assert len(entries(cache)) == 1 and len(compilations) == 2


def test_a_file_in_the_folders_place_costs_only_time(cache):
    cache.write_text("mine")
    check()
    assert cache.read_text() == "mine"


def test_the_oldest_entries_go(cache, monkeypatch):
    check()
    (entry,) = entries(cache)
    size = entry.stat().st_size
    entry.unlink()
    for age in range(5):
        old = entry.with_name(f"{age}.xla")
        old.write_bytes(bytes(size))
        os.utime(old, (100 - age, 100 - age))
    monkeypatch.setattr(folder, "FOLDER_BYTES", int(3.5 * size))
    check()
    assert {path.name for path in entries(cache)} == {entry.name, "0.xla", "1.xla"}


def test_where_it_lives_and_the_switch(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MIN_SECONDS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAXLINKER_CACHE_DIR", "")
    check()
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("JAXLINKER_CACHE_DIR")
    check()
    assert len(entries(tmp_path / "jaxlinker")) == 1


@pytest.mark.parametrize("kind", ["xla", "graph"])
def test_entries_of_earlier_formats_are_never_read_and_make_room(cache, monkeypatch, kind):
    digest, payload = "a" * 64, zlib.compress(b"stale")
    first = cache / "a" / f"{digest}.{kind}"
    first.parent.mkdir(parents=True)
    first.write_bytes(hashlib.sha256(first.name.encode() + payload).digest() + payload)
    assert folder.read(digest, kind) is None
    entry = first.with_name(f"{digest}.v{folder.FORMAT}.{kind}")
    entry.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match="damaged"):
        folder.read(digest, kind)
    folder.write(digest, kind, b"fresh")
    assert folder.read(digest, kind) == b"fresh"
    monkeypatch.setattr(folder, "FORMAT", folder.FORMAT + 1)
    monkeypatch.setattr(folder, "FOLDER_BYTES", entry.stat().st_size)
    assert folder.read(digest, kind) is None
    folder.write(digest, kind, b"fresh")
    assert entries(cache) == [first.with_name(f"{digest}.v{folder.FORMAT}.{kind}")]
