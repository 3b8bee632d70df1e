"""Mappings that are no pytrees of PyTorch, as arguments."""

import pickle
from collections import ChainMap, OrderedDict, UserDict, defaultdict

import pytest
import torch
from torch import randn

import jaxlinker as jl
from jaxlinker.torch import compile
from tests.torch_.agree import Fn, agree, assert_same


class Scaled(UserDict):
    def __init__(self, scale, **items):
        super().__init__(items)
        self.scale = scale


class Doubling(dict):
    def __getitem__(self, key):
        return 2 * super().__getitem__(key)


def total(batch):
    return batch["x"] * getattr(batch, "scale", 1) + isinstance(batch, dict)


def test_the_module_gets_the_class_and_its_plain_attributes(exports):
    f = agree(total, Scaled(2, x=randn(3)))
    other = Scaled(2, x=randn(3))
    assert_same(f(other), total(other))
    assert len(exports) == 1
    for batch in (Scaled(3, x=randn(3)), Doubling(x=randn(3)), ChainMap({"x": randn(3)})):
        assert_same(f(batch), total(batch))


@pytest.mark.slow
def test_a_file_a_pickle_and_an_exported_program(tmp_path):
    batch = UserDict(x=randn(3))
    f = agree(total, batch)
    f.export(tmp_path / "f", batch)
    for g in (jl.load(tmp_path / "f"), pickle.loads(pickle.dumps(f))):
        assert_same(g(batch), total(batch))
    program = torch.export.export(Fn(lambda batch: -batch["x"]), (dict(batch),))
    assert_same(compile(program)(batch), -batch["x"])


def test_attributes_that_are_equal_but_differ_have_their_own_programs():
    def divided(batch):
        return batch["x"] * batch.scale, batch["x"] / batch.scale

    f = compile(divided, (Scaled(0, x=torch.ones(2, dtype=int)),))
    for scale in (0, 0.0, -0.0):
        batch = Scaled(scale, x=torch.ones(2, dtype=int))
        assert_same(f(batch), divided(batch))


def test_an_ordered_mapping_has_its_own_order():
    batch = type("Ordered", (OrderedDict,), {})(a=randn(1), b=randn(1))
    batch.move_to_end("a")
    agree(lambda batch: torch.cat(list(batch.values())), batch)


@pytest.mark.parametrize(
    "batch, use",
    [
        (Scaled(randn(3), x=randn(3)), total),
        (Scaled([2], x=randn(3)), lambda batch: batch["x"] * batch.scale[0]),
        (type("Filled", (defaultdict,), {})(int, x=randn(3)), lambda d: d["x"] + d["y"]),
    ],
)
def test_any_other_attribute_raises_once_it_is_used(batch, use):
    agree(lambda batch: -batch["x"], batch)
    with pytest.raises(NotImplementedError, match=r"uses (Scaled.scale|Filled.default_factory)"):
        compile(use, (batch,))


def test_a_file_refuses_another_value_of_an_attribute(tmp_path):
    batch = Scaled(2, x=randn(3))
    compile(total, (batch,)).export(tmp_path / "f", batch)
    loaded = jl.load(tmp_path / "f")
    assert_same([loaded(batch), loaded(dict(batch))], [total(batch)] * 2)
    with pytest.raises(ValueError, match="scale is 3, but was exported as 2"):
        loaded(Scaled(3, x=randn(3)))


def test_a_write_to_it_is_refused():
    with pytest.raises(NotImplementedError, match="into a UserDict"):
        compile(lambda batch: batch.setdefault("y", -batch["x"]), (UserDict(x=randn(3)),))


@pytest.mark.slow
def test_a_batch_encoding():
    transformers = pytest.importorskip("transformers")

    def encoded(length):
        ids = torch.randint(9, (2, length))
        return transformers.BatchEncoding({"input_ids": ids, "attention_mask": ids % 2})

    def masked(input_ids, attention_mask):
        return input_ids * attention_mask

    f = compile(lambda batch: masked(**batch.to("cpu")) + batch.input_ids, (encoded(3),))
    g = compile(masked, example_kwargs=encoded(3))
    for batch in map(encoded, (3, 4, 5)):
        assert_same([f(batch), g(**batch)], [masked(**batch) + batch.input_ids, masked(**batch)])
