"""Programs on disk. Nothing of them stays in memory, so a second `compile` is like a restart."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jaxlinker as jl
import jaxlinker.torch
from jaxlinker.linker.cache import folder
from tests.torch_.agree import Fn, agree, assert_same

SMALL, LARGE = torch.zeros(3), torch.full((3,), 9.0)


@pytest.fixture
def traces(monkeypatch):
    calls, stage = [], jl.linker.compile.stage
    evaluate = stage.evaluate
    monkeypatch.setattr(stage, "evaluate", lambda *a: calls.append(1) or evaluate(*a))
    monkeypatch.setattr(folder, "MIN_SECONDS", 0)
    return calls


def test_a_rehearsal_takes_the_values_of_the_call(exports):
    for _ in range(2):
        agree(nn.Embedding(1, 2), torch.zeros(3, dtype=torch.long))
    assert len(exports) == 1


def tagger():
    module = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7))
    module[2].weight = module[0].weight
    return module


def test_a_restart_neither_exports_nor_traces_and_takes_the_new_weights(exports, traces):
    for lengths in ([3, 5, 4, 6], [3, 7, 5]):
        exports.clear(), traces.clear()
        module = tagger()
        f = agree(module, torch.randint(7, (2, lengths[0])))
        for n in lengths[1:]:
            ids = torch.randint(7, (2, n))
            assert_same(f(ids), module(ids))
        assert bool(exports) == bool(traces) == (len(lengths) == 4)
    with pytest.raises(IndexError, match="out of"):
        f(torch.full((2, 4), 7))
    gradients = jax.grad(lambda state: f.apply(state, ids.numpy())[0].sum())(f.state)
    module(ids).sum().backward()
    assert_same(gradients, {name: x.grad for name, x in module.named_parameters()})
    longer = torch.randint(7, (2, 30000))  # Its bucket is new, and needs the symbolic trace.
    assert_same(f(longer), module(longer))


def test_a_restart_repeats_the_draws_and_the_updates_of_buffers(exports):
    x, runs = torch.randn(8, 3), []
    for _ in range(2):
        torch.manual_seed(1)
        f = jaxlinker.torch.compile(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()), (x,))
        runs.append([f(x), f(x), f.state, torch.rand(1).item()])
    np.testing.assert_equal(*jax.tree.map(np.asarray, runs))
    assert len(exports) == 1


def by_attribute(limit, *_):
    return nn.Hardtanh(-1, limit)


def by_code(limit, *_):
    return eval(f"lambda x: x.clamp(max={limit})")


def by_large_tensor(limit, *_):
    table = torch.ones(50_000)
    table[12_345] = limit
    return lambda x: x.minimum(table.max())


def by_environment(limit, _, monkeypatch):
    monkeypatch.setenv("UPPER_LIMIT", str(limit))
    return lambda x: x.clamp(max=float(os.environ["upper_limit".upper()]))


def by_file(limit, directory, _):
    np.save(path := directory / "limit.npy", np.full(3, limit, "float32"))
    return lambda x: x.minimum(torch.from_numpy(np.load(path)))


def by_patched_library(limit, _, monkeypatch):
    monkeypatch.setattr(F, "relu", lambda x, inplace: x.clamp(0, limit))
    return nn.ReLU()


def by_hook(limit, *_):
    module = nn.Identity()
    module.register_forward_hook(lambda module, x, y: y.clamp(max=limit))
    return module


@pytest.mark.parametrize(
    "make",
    [by_attribute, by_code, by_large_tensor, by_environment, by_file, by_patched_library, by_hook],
)
def test_no_program_outlives_a_change_that_its_audit_would_miss(make, tmp_path, monkeypatch):
    for limit in (2.0, 3.0):
        f = agree(make(limit, tmp_path, monkeypatch), SMALL)
        np.testing.assert_array_equal(f(LARGE), [limit] * 3)


def window_in_closure(window, _):
    return lambda x: x * 2 if x.shape[0] > window else x


def window_in_length(window, _):
    class Sized:
        def __len__(self):
            return self.hidden

    held = Sized()
    held.hidden = window
    return lambda x: x * 2 if x.shape[0] > len(held) else x


def window_in_namesake(window, _):
    def made(n):
        class Limit:
            get = staticmethod(lambda: n)

        return Limit

    first, second = made(window), made(0)
    return lambda x: x * 2 if x.shape[0] > first.get() + second.get() else x


def window_in_file(window, path):
    path.write_text(str(window))
    return lambda x: x * 2 if x.shape[0] > int(path.read_text()) else x


@pytest.mark.parametrize(
    "make", [window_in_closure, window_in_length, window_in_namesake, window_in_file]
)
def test_no_range_outlives_the_size_at_which_its_code_branches(make, tmp_path, empty_cache):
    for window in (9, 5):
        function = make(window, tmp_path / "window")
        f = jaxlinker.torch.compile(function, (SMALL,), symbolic_batch=True)
        f(SMALL)
    np.testing.assert_array_equal(f(torch.ones(7)), [2] * 7)


def test_a_hook_on_a_parameter_is_noticed_on_disk_and_after_compile(empty_cache):
    module = nn.Linear(3, 1)
    earlier = agree(module, SMALL)
    module.weight.register_hook(lambda g: g * 0)
    for f in (earlier, agree(module, SMALL)):
        with pytest.raises(NotImplementedError, match="hook on weight"):
            jax.grad(lambda state, f=f: f.apply(state, LARGE.numpy())[0][0])(f.state)


def test_a_program_that_fails_its_audit_is_not_found_again(exports):
    module = Fn(lambda x: x + torch.compiler.is_exporting())
    counts = []
    for _ in range(2):
        f = jaxlinker.torch.compile(module, (SMALL,))
        counts.append(len(exports))
        with pytest.raises(jl.AuditError):
            f(SMALL)
    assert counts == [1, 3]


def test_a_backward_pass_of_the_users_is_not_stored(tmp_path, exports):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, g: g * float(path.read_text()))

    for scale in (2.0, 3.0):
        (path := tmp_path / "scale").write_text(str(scale))
        f = agree(lambda x: Scaled.apply(x), SMALL)
        assert jax.grad(lambda x, f=f: f.jax_fn(x)[0])(SMALL.numpy())[0] == scale


def test_no_code_outlives_a_lowering_or_a_translation(traces, monkeypatch):
    module = nn.Sequential(nn.Tanh())
    agree(module, SMALL)
    translations = jaxlinker.torch.translate.registry.TRANSLATIONS
    with monkeypatch.context() as patch:
        patch.setitem(translations, torch.ops.aten.tanh.default, lambda x: x)
        np.testing.assert_array_equal(agree(module, SMALL)(LARGE), LARGE)
    kind = type(jl.tanh(jl.scalar("x", "float32")).owner.op)
    own = jl.jax_funcify.dispatch(kind)
    jl.jax_funcify.register(kind)(lambda op: lambda x: x)
    try:
        np.testing.assert_array_equal(agree(module, SMALL)(LARGE), LARGE)
    finally:
        jl.jax_funcify.register(kind)(own)
    assert_same(agree(module, SMALL)(LARGE), module(LARGE))


def test_damaged_entries_are_replaced(exports, empty_cache):
    ids = torch.tensor([1, 2])
    agree(tagger(), ids)
    for entry in empty_cache.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    agree(tagger(), ids), agree(tagger(), ids)
    assert len(exports) == 2


def test_without_an_audit_nothing_runs_the_module_or_is_stored(exports, empty_cache):
    jaxlinker.torch.compile(tagger(), (torch.tensor([1, 2]),), audit=False)
    assert not list(empty_cache.glob("*/*"))


@pytest.mark.slow
def test_a_new_process_finds_a_program_until_an_imported_file_changes(tmp_path, empty_cache):
    script = """if True:
        import torch, jaxlinker.torch
        def forward(x):
            import settings
            return x * 2 if x.shape[0] > settings.WINDOW else x
        exports, export = [], torch.export.export
        torch.export.export = lambda *a, **k: exports.append(1) or export(*a, **k)
        f = jaxlinker.torch.compile(forward, (torch.ones(3),), symbolic_batch=True)
        print(len(exports), f(torch.ones(3))[0], f(torch.ones(7))[0])
    """

    def run():
        return subprocess.check_output(
            [sys.executable, "-B", "-c", script], cwd=tmp_path, text=True
        )

    (tmp_path / "settings.py").write_text("WINDOW = 100")
    assert [run(), run()] == ["1 1.0 1.0\n", "0 1.0 1.0\n"]
    (tmp_path / "settings.py").write_text("WINDOW = 5")
    assert run() == "1 1.0 2.0\n"
