"""IndexPut against ``torch.index_put``, on seeded random ranks, index kinds and dtypes."""

import jax
import numpy as np
import pytest
import torch

import jaxlinker as jl
import jaxlinker.torch
from jaxlinker.torch.run.tensors import to_numpy
from tests.torch_.agree import assert_same

DTYPES = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split()
KINDS = ["whole", "vector", "scalar", "column", "empty", "mask", "mask", "bytes"]


def draw_index(rng, lengths, count):
    """Return an index for the first of the remaining axes, and how many axes it covers."""
    kind = rng.choice(KINDS)
    if kind == "whole":
        return None, 1
    if kind in ("mask", "bytes"):
        shape = lengths[: rng.integers(1, len(lengths) + 1)]
        size = int(np.prod(shape))
        hits = rng.choice([count, count, 1, rng.integers(size + 1)])
        mask = torch.from_numpy(rng.permutation(size).reshape(shape) < hits)
        return mask.byte() if kind == "bytes" else mask, len(shape)
    shape = {"vector": (count,), "scalar": (), "column": (2, 1), "empty": (0, 1)}[kind]
    reach = lengths[0] + (rng.random() < 0.05)
    index = torch.as_tensor(rng.integers(-reach, max(reach, 1), shape))
    return index.int() if rng.random() < 0.3 else index, 1


def draw_case(rng):
    """Return the arguments of ``index_put``. Some are wrong, and none writes a place twice."""
    shape = rng.choice(
        [0, 1, 2, 3, 4], rng.integers(1, 5), p=[0.03, 0.1, 0.29, 0.29, 0.29]
    ).tolist()
    dtype, count = getattr(torch, rng.choice(DTYPES)), rng.integers(1, 4)
    indices, axis = [], 0
    while axis < len(shape) and (not indices or rng.random() < 0.8):
        index, width = draw_index(rng, shape[axis:], count)
        indices, axis = [*indices, index], axis + width
    if all(index is None for index in indices):
        return draw_case(rng)

    def numbers(lengths):
        return torch.as_tensor(rng.integers(0, 4, lengths)).to(dtype)

    x = numbers(shape)
    try:
        places = torch.ops.aten.index(torch.arange(x.numel()).reshape(shape), indices)
    except IndexError:
        return x, indices, numbers(()), False
    lengths = [1 if rng.random() < 0.2 else n + (rng.random() < 0.04) for n in places.shape]
    values = numbers(lengths[rng.choice([0, 0, 0, 1, 9]) :])
    return x, indices, values, len(places.unique()) < places.numel() or bool(rng.random() < 0.4)


def compiled(x, indices, values, accumulate):
    arrays = [to_numpy(a) for a in (x, values, *indices) if a is not None]
    inputs = [jl.tensor(None, a.dtype, a.shape) for a in arrays]
    rest = iter(inputs[2:])
    key = [None if index is None else next(rest) for index in indices]
    return jl.function(inputs, jl.index_put(inputs[0], key, inputs[1], accumulate)), arrays


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
)
def test_index_put_gives_pytorchs_result_or_raises_where_it_does(seed):
    rng, refused = np.random.default_rng(seed), 0
    for number in range(60):
        case = draw_case(rng)
        # Whether PyTorch still takes bytes for a mask depends on the values.
        key = [i.bool() if i is not None and i.dtype == torch.uint8 else i for i in case[1]]
        try:
            expected = torch.ops.aten.index_put(case[0], key, *case[2:])
        except (IndexError, RuntimeError):
            refused += 1
            with pytest.raises((IndexError, ValueError)):
                f, arrays = compiled(*case)
                f(*arrays)
            continue
        f, arrays = compiled(*case)
        assert_same({repr(case): f(*arrays)}, {repr(case): expected}, 1e-30)
        if number % 4 == 0:
            with jax.enable_x64(True):
                assert_same(jax.jit(f.jax_fn)(*arrays), expected, 1e-30)
    assert 0 < refused < 30


FIVE, NONE, NEVER = torch.tensor(5), torch.zeros(0, dtype=torch.int64), torch.zeros(2, dtype=bool)


@pytest.mark.parametrize(
    "shape, key",
    [
        ((3, 2), [FIVE, NONE]),
        ((3, 2), [FIVE, NEVER]),
        ((0, 2), [FIVE, NONE]),
        ((3, 0), [FIVE]),
        ((3, 0), [FIVE[None]]),
    ],
)
def test_an_index_that_selects_nothing_is_not_checked(shape, key):
    def fn(x, *key):
        return torch.ops.aten.index(x, key), x.index_put(key, torch.tensor(1.0))

    args = torch.zeros(shape), *key
    assert_same(jaxlinker.torch.compile(fn, args)(*args), fn(*args))
    written = jl.index_put(jl.zeros(shape, "float32"), [i.numpy() for i in key], 1)
    assert_same(jl.function([], written)(), fn(*args)[1])


@pytest.mark.parametrize(
    "shape, key",
    [
        ((0, 2), [FIVE]),
        ((3, 0), [FIVE, FIVE[None]]),
        ((3, 2), [FIVE, ~NEVER]),
        ((3, 2), [FIVE, NEVER[0]]),
        ((3, 2), [NEVER[0], FIVE]),
    ],
)
def test_an_index_out_of_range_raises_if_pytorch_checks_it(shape, key):
    x, one = torch.zeros(shape), torch.tensor(1.0)
    with pytest.raises(IndexError):
        x.index_put(key, one)
    with pytest.raises(IndexError):
        f, arrays = compiled(x, key, one, False)
        f(*arrays)
    with pytest.raises(IndexError):
        jl.function([], jl.index_put(jl.zeros(shape), [i.numpy() for i in key], 1))()


@pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")
def test_a_scalar_mask_beside_another_index_is_read_as_pytorch_reads_it():
    def fn(x, mask, rows):
        return x.index_put((mask, rows), torch.tensor(9.0))

    x, rows = torch.zeros(2, 2), torch.tensor([1])
    f = jaxlinker.torch.compile(fn, (x, torch.tensor(True), rows))
    for mask in torch.tensor([True, False]):
        assert_same(f(x, mask, rows), fn(x, mask, rows))


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_one_value_under_a_mask_of_bytes_is_refused():
    def fn(x, mask):
        return x.index_put((mask,), torch.tensor(1.0))

    args = torch.zeros(2), torch.tensor([1, 0], dtype=torch.uint8)
    for call in (fn, lambda *args: jaxlinker.torch.compile(fn, args)(*args)):
        with pytest.raises(RuntimeError, match="only supports boolean masks"):
            call(*args)
