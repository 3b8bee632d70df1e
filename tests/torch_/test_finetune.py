import pytest
import torch

from examples import finetune


def test_training_with_optax_improves_the_pytorch_module():
    before, after = finetune.main()
    assert before < 0.7 and after > 0.97


@pytest.mark.slow
def test_gpt2_with_its_tied_and_some_frozen_weights():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))
    positions = model.transformer.wpe.weight.requires_grad_(False).clone()
    ids = torch.arange(16).reshape(2, 8)

    def loss(results, labels):
        return finetune.cross_entropy(results.logits, labels)

    finetune.finetune(model, [(ids, (ids + 1) % 16)] * 100, loss, 1e-2)
    assert torch.equal(model.eval()(ids).logits.argmax(-1), (ids + 1) % 16)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(model.transformer.wpe.weight, positions)
