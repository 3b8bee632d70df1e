"""Splitting a state, and writing one back into a module."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxlinker.torch import compile, split_state, write_state
from tests.torch_.agree import assert_same

IDS = torch.tensor([1, 2, 4])


def tied():
    module = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 5))
    module[3].weight = module[0].weight
    module[3].bias.requires_grad_(False)
    module.register_buffer("rows", torch.ones(2).expand(3, 2), persistent=False)
    return module


def test_a_state_is_split_changed_and_written_back():
    module = tied()
    f, weight = compile(module, (IDS,)), module[0].weight
    trainable, frozen, buffers = split_state(module, f.state)
    assert list(trainable) == ["0.weight", "1.weight", "1.bias"] and list(frozen) == ["3.bias"]
    statistics = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    assert buffers.keys() == {"rows", "random_key", *statistics}
    state = jax.tree.map(lambda x: jnp.asarray(np.asarray(x)) + 1, trainable | frozen | buffers)
    write_state(module, state)
    assert module[3].weight is weight and weight.requires_grad and weight.is_leaf
    assert_same(np.asarray(state["0.weight"]), weight)
    assert module[1].num_batches_tracked == 1 and (module.rows == 2).all()
    module.eval()
    assert_same(f.apply(state, IDS)[0], module(IDS))
    with pytest.raises(ValueError, match="has changed since"):
        f(IDS)
    f.state = state
    assert_same(f(IDS), module(IDS))
    f.state = {"3.weight": 2 * weight}
    write_state(module, f.state)
    assert_same(f(IDS), module(IDS))


def test_tied_names_must_agree():
    module = tied().eval()
    f, values = compile(module, (IDS,)), module.state_dict()
    assert list(split_state(module, values).trainable) == ["0.weight", "1.weight", "1.bias"]
    before = f(IDS)
    with pytest.raises(ValueError, match=r"'0\.weight' and '3\.weight' are tied, but"):
        f.state = values | {"3.weight": values["3.weight"] + 1}
    np.testing.assert_array_equal(f(IDS), before)
    module[0].weight.data.mul_(2)[0] = torch.nan
    f.state = {name: x.clone() for name, x in module.state_dict().items()}
    assert_same(f(IDS), module(IDS))


def test_apply_takes_a_tied_weight_by_any_name():
    module = tied().eval()
    f, values = compile(module, (IDS,)), module.state_dict() | {"rows": module.rows}
    y, state = f.apply(values, IDS)
    assert_same(y, module(IDS))
    assert state.keys() == f.state.keys()
    with pytest.raises(ValueError, match="are tied, and traced apart"):
        jax.jit(lambda state: f.apply(state, IDS))(f.state | {"3.weight": f.state["0.weight"]})


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"3.wieght": 0}, KeyError, "no .'3.wieght'"),
        ({"3.bias": np.ones(1, "float32")}, ValueError, "'3.bias' has shape"),
        ({"3.bias": np.ones(5)}, TypeError, "'3.bias' has dtype float64"),
        ({"3.bias": None}, TypeError, "'3.bias' is a NoneType"),
        ({"3.weight": torch.ones(5, 4)}, ValueError, "are tied"),
        ({"rows": torch.eye(3, 2)}, ValueError, "'rows' varies"),
    ],
)
def test_a_refused_entry_leaves_the_module_as_it_was(bad, error, message):
    module = tied()
    before = module[0].weight.detach().clone()
    with pytest.raises(error, match=message):
        write_state(module, {"0.weight": jnp.zeros((5, 4))} | bad)
    assert torch.equal(module[0].weight, before)


def test_what_is_no_module_or_has_no_values():
    module, state = nn.Linear(1, 1), {"bias": jnp.ones(1)}
    with pytest.raises(TypeError, match="got a dict and a Linear"):
        split_state(state, module)
    with pytest.raises(TypeError, match="'bias' is traced"):
        jax.jit(lambda state: write_state(module, state))(state)
    with pytest.raises(ValueError, match="'bias' has no memory"):
        write_state(nn.Linear(1, 1, device="meta"), state)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_part_of_a_state_in_any_dtype(dtype):
    with torch.inference_mode(dtype == "float64"):
        module = nn.LayerNorm(2, dtype=getattr(torch, dtype))
    with jax.enable_x64(True):
        value = jnp.array([0.1, 0.3], dtype)
    write_state(module, {"bias": value})
    assert module.bias.tolist() == value.tolist() and module.weight.tolist() == [1, 1]
    write_state(module, {"bias": module.weight, "weight": module.bias})
    assert module.weight.tolist() == value.tolist() and module.bias.tolist() == [1, 1]
