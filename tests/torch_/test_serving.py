"""Files that serve every length and take a cache, and the example that runs without PyTorch."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from torch import nn

import jaxlinker as jl
import jaxlinker.torch
from tests.torch_.agree import Fn, assert_same
from tests.torch_.capture.test_caches import RowCache, remember

pytestmark = pytest.mark.filterwarnings("error:The file has no program")
slow = pytest.mark.slow
BOTH = {0: "batch", 1: "length"}
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None)\n"


@pytest.fixture
def reload(tmp_path):
    def reload(module, *args, **options):
        jaxlinker.torch.compile(module, args).export(tmp_path / "f.jlx", *args, **options)
        return jl.load(tmp_path / "f.jlx")

    return reload


def assert_serves(loaded, module, *args):
    assert_same(loaded(*(x.numpy() for x in args)), module(*args), 1e-4)


def test_one_row_may_take_another_path_with_other_weights_and_results(reload, tmp_path):
    def forward(usual, single, x):
        return (single(usual(x)).squeeze(), 1) if x.shape[0] == 1 else [usual(x)]

    module = Fn(forward, nn.Linear(3, 300), nn.Linear(300, 2))
    loaded = pickle.loads(pickle.dumps(reload(module, torch.ones(1, 3), symbolic_batch=True)))
    weight = module.layers[0].weight.detach()
    assert (tmp_path / "f.jlx").read_bytes().count(weight.numpy().tobytes()) == 1
    loaded.state = {"layers.0.weight": weight.neg_().numpy()}
    for rows in (1, 2):
        assert_serves(loaded, module, torch.randn(rows, 3))
    assert_same(jax.jit(loaded.jax_fn)(np.ones((1, 3), "float32")), module(torch.ones(1, 3)))


@slow
def test_a_length_that_is_one_for_a_whole_range_can_be_squeezed(reload):
    def forward(x):
        return nn.functional.max_pool1d(x.T, 2).squeeze(-1)

    loaded = reload(forward, torch.ones(9, 4), symbolic_batch=True)
    for rows in (2, 3, 4, 7):
        assert_serves(loaded, forward, torch.randn(rows, 4))


def test_draws_over_an_open_axis_are_those_of_the_exact_size(tmp_path):
    f = jaxlinker.torch.compile(nn.Dropout(), (torch.ones(4, 8),), pad=False)
    padding = jaxlinker.torch.compile(nn.Dropout(), (torch.ones(4, 8),))
    padding.state = f.state
    padding.export(tmp_path / "f", torch.ones(4, 8), symbolic_batch=True)
    loaded = jl.load(tmp_path / "f")
    for rows in (4, 1, 5, 7):
        x = np.ones((rows, 8), "float32")
        np.testing.assert_array_equal(loaded(x), f(x))


@slow
def test_each_set_of_lengths_of_one_and_each_range_has_its_program(reload):
    def forward(x):
        return x.squeeze() * (2 if x.shape[1] > 6 else 3)

    loaded = reload(forward, torch.ones(3, 5), symbolic_axes={0: BOTH})
    for shape in [(1, 1), (1, 6), (1, 7), (4, 1), (2, 2), (2, 9)]:
        assert_serves(loaded, forward, torch.randn(shape))


@slow
def test_no_very_long_example_is_made_up(reload):
    loaded = reload(lambda x: x if x.shape[0] > 9999 else -x, torch.ones(3), symbolic_batch=True)
    with pytest.raises(ValueError, match="at most 9999, got 10000: that needs another export"):
        loaded(np.ones(10000, "float32"))


@slow
def test_a_length_that_the_module_refuses_is_an_error_that_says_why(reload):
    loaded = reload(nn.BatchNorm1d(3), torch.randn(4, 3), symbolic_batch=True)
    with pytest.raises(ValueError, match="at least 2, got 1: .* more than 1 value per channel"):
        loaded(np.ones((1, 3), "float32"))


@slow
def test_a_program_for_one_row_that_fails_its_audit_is_left_out(reload):
    def forward(x):
        return x + torch.compiler.is_exporting() if x.shape[0] == 1 else x * 2

    with pytest.warns(UserWarning, match="no program where the batch size is 1: AuditError"):
        loaded = reload(forward, torch.ones(4), symbolic_batch=True)
    with pytest.raises(ValueError, match="differs from eager"):
        loaded(np.ones(1, "float32"))


@slow
def test_a_program_that_serves_one_row_too_is_audited_for_that(reload):
    def forward(x):
        return x * (2 if x.shape[0] > 1 or torch.compiler.is_exporting() else 3)

    with pytest.warns(UserWarning, match="no program where the batch size is 1: AuditError"):
        loaded = reload(forward, torch.ones(4), symbolic_batch=True)
    assert_serves(loaded, forward, torch.ones(2))


@slow
def test_convolutions_serve_the_short_lengths_that_pytorch_tells_apart(reload):
    module = nn.Sequential(nn.Conv1d(2, 3, 5, 2), nn.ReLU(), nn.MaxPool1d(2))
    loaded = reload(module, torch.ones(3, 2, 22), symbolic_axes={0: {0: "batch", 2: "length"}})
    for batch, length in [(1, 7), (2, 8), (1, 10), (3, 11), (2, 30), (4, 31), (1, 12)]:
        assert_serves(loaded, module, torch.randn(batch, 2, length))
    with pytest.raises(ValueError, match="at least 7, got 6: the module raises RuntimeError"):
        loaded(np.ones((2, 2, 6), "float32"))


@slow
def test_images_of_any_size(reload):
    layers = nn.Conv2d(2, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    module, axes = nn.Sequential(*layers).eval(), {0: "batch", 2: "height", 3: "width"}
    loaded = reload(module, torch.ones(1, 2, 12, 14), symbolic_axes={0: axes})
    for batch, *size in [(1, 1, 1), (2, 1, 5), (1, 2, 9), (2, 7, 9), (3, 8, 10), (2, 11, 13)]:
        assert_serves(loaded, module, torch.randn(batch, 2, *size))


TINY = dict(vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)


def tiny(name, **options):
    cls = getattr(pytest.importorskip("transformers"), name)
    return cls(cls.config_class(**TINY | options)).eval()


@slow
@pytest.mark.parametrize("name", ["BertModel", "GPT2Model", "T5EncoderModel"])
def test_a_transformer_serves_every_batch_and_length(reload, name):
    def inputs(*shape):
        return torch.randint(50, shape), torch.ones(shape, dtype=int).tril(2)

    module = Fn(lambda model, ids, mask: model(ids, attention_mask=mask)[0], tiny(name))
    loaded = reload(module, *inputs(1, 1), symbolic_axes={0: BOTH, 1: BOTH})
    for shape in [(1, 1), (3, 1), (1, 5), (1, 6), (1, 9), (2, 2), (3, 9), (4, 11)]:
        assert_serves(loaded, module, *inputs(*shape))


def test_a_cache_goes_through_a_file_and_a_scan(reload):
    x = np.array([[1], [2], [3]], "float32")
    loaded = reload(remember, x[0], RowCache())
    cache = loaded(x[0], pickle.loads(pickle.dumps(loaded.zeros(1))))
    with jax.enable_x64(True):
        cache, _ = jax.lax.scan(lambda cache, x: (loaded(x, cache), None), cache, x[1:])
    assert (cache["rows[0]"].tolist(), cache.length.tolist()) == ([2, 4, 6], [3])
    with pytest.raises(IndexError, match="index 3"):
        loaded(x[0], cache)
    with pytest.raises(TypeError, match="must be a cache that a loaded function has returned"):
        loaded(x[0], RowCache())


def test_a_cache_whose_python_values_change_is_refused_by_the_next_call(reload):
    def step(x, cache):
        cache.scale += 1
        return remember(x, cache)

    loaded = reload(step, x := np.ones(1, "float32"), RowCache())
    with pytest.raises(ValueError, match="with 'scale': 3, but was exported with 'scale': 2"):
        loaded(x, loaded(x, loaded.zeros(1)))


DECODE = """
import json, numpy as np, jaxlinker as jl
step, lengths, prompt = jl.load(sys.argv[1]), *map(json.loads, sys.argv[2:])
ids, cache, tokens = prompt, step.zeros(1, **lengths), []
for _ in range(6):
    logits, cache = step(ids, cache)
    tokens.append(ids := np.asarray(logits)[:, -1:].argmax(-1))
print(np.hstack(tokens).tolist())
"""


@slow
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
@pytest.mark.parametrize("static", [True, False])
def test_a_process_without_pytorch_decodes(reload, tmp_path, name, static):
    def step(model, ids, cache):
        output = model(ids, past_key_values=cache)
        return output.logits, output.past_key_values

    model = tiny(name, initializer_range=0.5, intermediate_size=8, eos_token_id=None)
    from transformers import DynamicCache, StaticCache

    prompt, module = torch.tensor([[5, 9, 2], [7, 1, 1]]), Fn(step, model)
    with torch.no_grad():
        _, cache = module(prompt, StaticCache(model.config, 12) if static else DynamicCache())
    axes = {0: {1: "length"}} if static else {0: BOTH, 1: {0: "batch", 2: "past"}}
    reload(module, prompt, cache, symbolic_axes=axes)
    lengths = {} if static else {"batch": 2, "past": 0}
    given = [tmp_path / "f.jlx", json.dumps(lengths), json.dumps(prompt.tolist())]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH + DECODE, *given])
    mask = torch.ones_like(prompt)
    expected = model.generate(prompt, attention_mask=mask, max_new_tokens=6, do_sample=False)
    assert json.loads(printed) == expected[:, 3:].tolist()


@slow
def test_the_first_cache_may_come_from_another_file(reload):
    model, prompt = tiny("GPT2LMHeadModel"), torch.tensor([[5, 9, 2]])
    module = Fn(lambda model, ids, cache: model(ids, past_key_values=cache)[:2], model)
    with torch.no_grad():
        cache = module(prompt, None)[1]
        step = reload(module, prompt[:, :1], cache, symbolic_axes={1: {2: "past"}})
        stored = reload(module, prompt, None)(prompt.numpy(), None)[1]
        assert_same(step([[4]], stored)[0], module(torch.tensor([[4]]), cache)[0])


def assert_example_serves(encoder, tokenizer, folder, requests):
    from examples import export_embedder

    export_embedder.export(encoder, tokenizer, folder)
    script = Path(export_embedder.__file__).with_name("serve.py")
    code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_TORCH + code, folder],
        input="\n".join(map(json.dumps, requests)).encode(),
    )
    options = {"padding": True, "truncation": True, "return_tensors": "pt"}
    for sentences, line in zip(requests, printed.splitlines(), strict=True):
        tokens = tokenizer(sentences, **options)
        expected = export_embedder.Embedder(encoder)(tokens.input_ids, tokens.attention_mask)
        assert_same(np.array(json.loads(line), "float32"), expected)


def test_the_example_serves_without_pytorch(tmp_path):
    encoder = tiny("BertModel", num_hidden_layers=0, max_position_embeddings=16)
    from transformers import BertTokenizer

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat sleeps".split()
    tokenizer = BertTokenizer({word: i for i, word in enumerate(words)}, model_max_length=16)
    requests = [["a cat"], ["a", "a cat sleeps"], ["cat " * 30]]
    assert_example_serves(encoder, tokenizer, tmp_path, requests)


@slow
def test_the_example_serves_minilm(tmp_path):
    transformers = pytest.importorskip("transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    requests = [["The cat sleeps on the mat. " * n] for n in (0, 1, 2, 3, 9, 100)]
    requests += [["It rains. " * i for i in range(n)] for n in (2, 3, 5, 8)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert_example_serves(encoder, tokenizer, tmp_path, requests)
