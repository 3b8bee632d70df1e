"""Explain, export and sharding, through the PyTorch front end."""

import jax
import numpy as np
import pytest
import torch

import jaxlinker as jl
import jaxlinker.torch
from tests.linker.meshes import share, spread

X, IDS = torch.arange(12.0).reshape(4, 3), torch.tensor([0, 2, 1, 1])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.table = torch.nn.Linear(3, 4), torch.nn.Embedding(3, 4)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, batch, scale=1.0):
        self.seen += batch["x"].shape[0]
        y = (self.linear(batch["x"]) + self.table(batch["ids"])) * scale
        return {"y": y.view(y.shape[0], 2, 2), "more": (y.mean(), None), "top": y.max(1)}


@pytest.fixture
def f():
    return jaxlinker.torch.compile(Model(), ({"x": X, "ids": IDS},), {"scale": 2.0})


def test_explain(f):
    text = str(f.explain({"x": X[:2], "ids": IDS[:2]}, scale=2.0))
    for part in ("linear.weight", "test_inspection.py:", "IndexError", "from (4, 3) to (2, 3)"):
        assert part in text
    assert float(f.state["seen"]) == 0


@pytest.mark.parametrize("rows", [4, 1, 3])
def test_export_keeps_structures_state_and_checks(f, tmp_path, rows):
    f.export(tmp_path / "f", {"x": X, "ids": IDS}, scale=2.0, symbolic_batch=rows != 4)
    loaded, batch = jl.load(tmp_path / "f"), {"ids": IDS[:rows].numpy(), "x": X[:rows].numpy()}
    found = loaded(batch, scale=2.0)
    with torch.no_grad():
        expected = Model()({"x": X[:rows], "ids": IDS[:rows]}, 2.0)
    np.testing.assert_allclose(found["y"], expected["y"].numpy(), rtol=1e-5, strict=True)
    np.testing.assert_allclose(found["more"][0], expected["more"][0], rtol=1e-5)
    np.testing.assert_array_equal(found["top"].indices, expected["top"].indices)
    assert found["more"][1] is None and float(loaded.state["seen"]) == rows
    with pytest.raises(ValueError, match=r"kwargs\['scale'\] is 3.0, but was exported as 2.0"):
        loaded(batch, scale=3.0)
    with pytest.raises(IndexError):
        loaded({**batch, "ids": batch["ids"] + 3}, scale=2.0)


def test_what_pytorch_assumed_of_the_batch_size_holds(tmp_path):
    f = jaxlinker.torch.compile(lambda x: x + 1 if x.shape[0] % 2 else x, (X,))
    with pytest.raises(jl.ExportError, match="cannot be symbolic"):
        f.export(tmp_path / "f", X, symbolic_batch=True)
    shapes = [{0: torch.export.Dim("rows", min=3, max=8)}]
    f = jaxlinker.torch.compile(torch.export.export(torch.nn.ReLU(), (X,), dynamic_shapes=shapes))
    f.export(tmp_path / "f", X, symbolic_batch=True)
    with pytest.raises(ValueError, match="at least 3 and at most 8"):
        jl.load(tmp_path / "f")(X[:2].numpy())
    static = jaxlinker.torch.compile(torch.export.export(torch.nn.ReLU(), (X,)))
    with pytest.raises(jl.ExportError, match="cannot be symbolic"):
        static.export(tmp_path / "f", X, symbolic_batch=True)


class Tokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(9, 4), torch.nn.Parameter(torch.randn(20, 4))

    def forward(self, ids, mask):
        x = (self.words(ids) + self.places[: ids.shape[1]])[:, None]
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None, None])


def test_a_file_serves_every_batch_and_length_that_the_module_does(tmp_path):
    def inputs(*shape):
        return torch.randint(9, shape), torch.ones(shape, dtype=bool)

    model, axes = Tokens(), {0: "batch", 1: "length"}
    f = jaxlinker.torch.compile(model, inputs(3, 5))
    f.export(tmp_path / "f", *inputs(3, 5), symbolic_axes={0: axes, 1: axes})
    loaded = jl.load(tmp_path / "f")
    for shape in [(1, 1), (1, 7), (4, 1), (2, 20)]:
        args = inputs(*shape)
        for call in (loaded, jax.jit(loaded.jax_fn)):
            found = call(*(x.numpy() for x in args))
            np.testing.assert_allclose(found, model(*args).detach(), atol=1e-5, strict=True)
    with pytest.raises(ValueError, match="'length' must be one number, at least 1 and at most 20"):
        loaded(*(x.numpy() for x in inputs(2, 21)))
    with pytest.raises(jl.ExportError, match="'length' cannot be symbolic"):
        f.export(tmp_path / "f", *inputs(3, 5), symbolic_axes={0: {1: "length"}})


def test_arguments_and_parameters_can_be_sharded(f):
    expected = f({"x": X, "ids": IDS}, scale=2.0)["y"]
    f.state = {"linear.weight": spread(np.asarray(f.state["linear.weight"]), "rows")}
    batch = jax.tree.map(lambda x: spread(x.numpy(), "rows"), {"x": X, "ids": IDS})
    found = f({"x": batch["x"], "ids": batch["ids"]}, scale=2.0)["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert np.prod(share(found)) == found.size // 2 and share(f.state["linear.weight"]) == (2, 3)


def test_a_file_is_refused_that_would_drop_a_write_to_a_tensor(tmp_path):
    f = jaxlinker.torch.compile(lambda x: x.add_(1) * 2, (X.clone(),))
    with pytest.raises(jl.ExportError, match=r"writes to args\[0\]"):
        f.export(tmp_path / "f", X.clone())
    f.export(tmp_path / "f", X.numpy())
    np.testing.assert_array_equal(jl.load(tmp_path / "f")(X.numpy()), X.numpy() * 2 + 2)


def test_a_file_keeps_no_branch_for_other_strides(tmp_path):
    f = jaxlinker.torch.compile(lambda x: x + x.is_contiguous(), (X,))
    with pytest.raises(jl.ExportError, match=r"strides of args\[0\]"):
        f.export(tmp_path / "f", X.T)


def test_the_program_for_open_axes_is_audited(tmp_path):
    f = jaxlinker.torch.compile(lambda x: x * (2 if type(x.shape[1]) is int else 1), (X,))
    with pytest.raises(jl.AuditError, match="with open axes"):
        f.export(tmp_path / "f", X, symbolic_axes={0: {1: "width"}})
