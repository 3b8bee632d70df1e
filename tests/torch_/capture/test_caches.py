"""Cache objects, in and out."""

import copy
import pickle

import jax
import pytest
import torch
from torch.utils import _pytree as pytree

import jaxlinker as jl
from jaxlinker.torch import compile
from jaxlinker.torch.capture.caches import wrap
from tests.torch_.agree import assert_same


class RowCache:
    def __init__(self):
        self.rows, self.length, self.scale = [torch.zeros(3)], torch.tensor([0]), 2


def remember(x, cache):
    cache.rows[0].index_copy_(0, cache.length, x * cache.scale)
    cache.length = cache.length + 1
    return cache


def test_a_cache_goes_in_and_out_and_through_a_scan():
    x, given = torch.tensor([[1.0], [2.0], [3.0]]), RowCache()
    f = compile(remember, (x[0], given))
    cache = pickle.loads(pickle.dumps(f))(x[0], given)
    assert type(cache) is RowCache and not given.rows[0].any()
    cache, _ = jax.lax.scan(lambda cache, x: (f(x, cache), None), cache, x[1:].numpy())
    assert (cache.rows[0].tolist(), cache.length.tolist()) == ([2, 4, 6], [3])
    assert len(f._programs) == 1 and RowCache not in pytree.SUPPORTED_NODES


@pytest.mark.filterwarnings("error:Explicitly requested")
@jax.enable_x64(False)
def test_a_jitted_loop_carries_the_integers_of_a_direct_call():
    x, norm = torch.tensor([[1.0], [2.0], [3.0]]), torch.nn.BatchNorm1d(1)
    f, g = compile(remember, (x[0], RowCache())), compile(norm, (x,))

    def step(carry, row):
        return (f(row, carry[0]), g.apply(carry[1], x.numpy())[1]), None

    start = f(x[0], RowCache()), g.state
    cache, state = jax.jit(lambda start: jax.lax.scan(step, start, x[1:].numpy())[0])(start)
    assert (cache.rows[0].tolist(), state["num_batches_tracked"].tolist()) == ([2, 4, 6], 2)


def test_the_tensors_of_a_plain_object_inside_a_cache_are_arguments():
    class Layer:
        def __init__(self):
            self.keys = torch.zeros(2)

    def step(x, cache):
        cache.layers[0].keys = cache.layers[0].keys + x
        return cache

    given, x = RowCache(), torch.ones(2)
    given.layers = [Layer()]
    f = compile(step, (x, given))
    given.layers[0].keys += 5
    assert f(x, f(x, given)).layers[0].keys.tolist() == [7, 7]


def test_a_cache_that_is_changed_and_not_returned_is_refused():
    def forget(x, cache):
        cache.length = cache.length + 1
        return x

    with pytest.raises(NotImplementedError, match="changes the RowCache"):
        compile(forget, (torch.ones(1), RowCache()))


SMALL = dict(vocab_size=9, hidden_size=8, num_hidden_layers=2, pad_token_id=0, eos_token_id=1)
ATTENTION = dict(SMALL, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1)
MODELS = {
    "Llama": ATTENTION,
    "Gemma2": dict(ATTENTION, head_dim=4, sliding_window=4),
    "Mamba": dict(SMALL, state_size=4),
    "Lfm2": dict(ATTENTION, layer_types=["conv", "full_attention"]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "static"), [(name, False) for name in MODELS] + [("Llama", True), ("Gemma2", True)]
)
def test_hugging_faces_caches(name, static, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    cls = getattr(transformers, f"{name}ForCausalLM")
    model, tokens = cls(cls.config_class(**MODELS[name])).eval(), torch.tensor([[2, 5, 3]])
    key = "cache_params" if name == "Mamba" else "past_key_values"
    ours = {key: transformers.StaticCache(model.config, max_cache_len=8)} if static else {}
    theirs, f = copy.deepcopy(ours), compile(model, (tokens,), ours)
    for ids in (tokens, tokens[:, :1], tokens[:, 1:2]):
        with torch.no_grad():
            found, expected = f(ids, **ours), model(ids, **theirs)
        assert_same(wrap(dict(found)), wrap(dict(expected)))
        ours, theirs = {key: found[key]}, {key: expected[key]}
    assert type(found[key]) is type(expected[key])
    assert type(found[key]) not in pytree.SUPPORTED_NODES
    if name == "Llama" and not static:
        f.export(tmp_path / "model.jlx", tokens)
        assert_same(jl.load(tmp_path / "model.jlx")(tokens.numpy())["logits"], model(tokens).logits)
