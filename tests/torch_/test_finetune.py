from examples import finetune


def test_training_with_optax_improves_the_pytorch_module():
    before, after = finetune.main()
    assert before < 0.7 and after > 0.97
