"""`compile`: arguments, results, state, new shapes, exported programs, errors and pickling."""

import copy
import dataclasses
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn, randn, tensor
from torch.export import Dim, export

import jaxlinker as jl
from jaxlinker.torch import compile, translates
from tests.torch_.agree import Fn, agree, assert_same


def test_every_kind_of_array_gives_the_same_result():
    x = torch.arange(6.0).reshape(2, 3)
    f = agree(lambda x: x.cumsum(1), x)
    read_only = x.numpy().copy()
    read_only.flags.writeable = False
    strided = x.t().contiguous().t()
    kinds = [read_only, read_only.astype(">f4"), np.asfortranarray(read_only), x.tolist()]
    for value in [*kinds, strided, jnp.asarray(read_only), x.clone().requires_grad_()]:
        assert_same(f(value), x.cumsum(1))
    assert len(f._programs) == 1
    with pytest.raises(TypeError, match=r"args\[0\] is a masked array"):
        f(np.ma.masked_less(read_only, 1))


def test_outputs_do_not_share_memory_with_arguments():
    x = torch.ones(100_000)
    outputs = compile(lambda x: (x, x.clone()), (x,))(x)
    x.zero_()
    assert [float(y.min()) for y in outputs] == [1, 1]


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    parts: dict
    unused: None = None


torch.export.register_dataclass(Result, serialized_type_name="tests.Result")


def test_trees_and_keywords_in_and_structures_out_also_under_jit():
    def fn(batch, *, scale):
        total = (batch["right"] - batch["left"][0]) * scale
        return Result(total, {"top": total.max(0), "none": None}), 3

    batch = {"right": randn(3), "left": [randn(3)]}
    f = agree(fn, batch, scale=tensor(2.0))
    arrays = jax.tree.map(lambda x: x.numpy(), batch)
    found, _ = jax.jit(f.jax_fn)(arrays, scale=np.float32(3))
    expected, _ = fn(batch, scale=tensor(3.0))
    assert_same([found.total, found.parts["top"][0]], [expected.total, expected.parts["top"][0]])


def test_a_module_is_exported_again_for_other_shapes_dtypes_and_numbers():
    def fn(x, y, power):
        return (x - 2 * y) ** power / x.shape[0]

    x = randn(3)
    f = compile(fn, (x, x, 2))
    for args in [(x, x + 1, 2), (x, x, 3), (x[:1], x[:1], 2), (x.long(), x.long(), 2)]:
        assert_same(f(*args), fn(*args))


def test_the_weights_of_the_module_are_not_kept():
    module = nn.Sequential(nn.Linear(2, 3), nn.Dropout()).eval()
    x = randn(4, 2)
    expected, f = module(x).detach(), compile(module, (x[:1],))
    weight = weakref.ref(module[0].weight)
    del module
    gc.collect()
    assert weight() is None
    assert_same(f(x), expected)


def test_state_has_pytorchs_names_and_shapes_and_ties():
    module = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Linear(3, 3), nn.Linear(3, 3, bias=False))
    module[2].weight = module[1].weight
    x = randn(1, 2, 4)
    f = agree(module, x)
    assert_same(f.state, dict(module.named_parameters()))
    f.state = {name: nn.init.normal_(p) for name, p in module.named_parameters()}
    batch = randn(2, 1, 2, 4)
    assert_same(f(x), module(x))
    assert_same(f(batch[:, 0]), module(batch[:, 0]))
    mapped = jax.vmap(lambda x: f.apply(f.state, x)[0])(batch.numpy())
    assert_same(mapped[:, 0], module(batch[:, 0]))
    with pytest.raises(ValueError, match="'0.bias' has shape"):
        f.state = {"0.bias": torch.ones(4)}


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(3))
        self.register_buffer("length", tensor(0), persistent=False)

    def forward(self, x):
        self.rows[self.length + torch.arange(len(x))] = x
        self.length += len(x)
        return self.rows.sum()


def test_buffers_last_from_call_to_call_and_a_failed_call_changes_none():
    module = Cache()
    f = compile(module, (torch.ones(1),))
    assert [float(f(torch.ones(n))) for n in (1, 1)] == [1, 2]
    with pytest.raises(IndexError, match=r"(?s)index 3 is out of.*self\.rows\[self\.length"):
        f(torch.ones(2))
    total, state = f.apply(f.state, tensor([5.0]))
    assert (total, state["length"], f.state["length"], module.length) == (7, 3, 2, 0)


def test_a_buffer_with_two_names_is_updated_as_one():
    norm = nn.BatchNorm1d(2)
    module = nn.Sequential(norm, nn.Tanh(), norm)
    f = agree(module, randn(3, 2))
    assert_same(f.state, dict([*module.named_parameters(), *module.named_buffers()]))


def test_a_tensor_is_changed_as_in_eager_and_an_array_never():
    x, array = torch.ones(2), np.ones(2, "float32")
    f = compile(lambda x: x.add_(1) * 2, (x,))
    assert (f(x).tolist(), x.tolist()) == ([4, 4], [2, 2])
    assert (f(array).tolist(), array.tolist()) == ([4, 4], [1, 1])
    assert (f.jax_fn(x).tolist(), x.tolist()) == ([6, 6], [2, 2])


def test_a_write_to_an_argument_that_overlaps_another_is_refused():
    x = torch.ones(4)
    f = compile(lambda x, y: x.add_(1) + y, (x[:2], x[2:]))
    assert f(x[:2], x[2:]).tolist() == [3, 3]
    with pytest.raises(NotImplementedError, match=r"shares its memory with args\[1\]"):
        f(x[:2], x[1:3])


def test_draws_are_fresh_and_follow_the_seed():
    x = torch.zeros(8)
    f = compile(lambda x: torch.rand_like(x) - torch.rand_like(x), (x,))
    f.seed(1)
    first, second = f(x), f(x)
    assert (first != 0).all() and (first != second).all()
    f.seed(1)
    np.testing.assert_allclose(f.apply(f.state, x)[0], first, atol=1e-6)
    assert (f(x) == first).all()


def test_pickle_and_deepcopy_keep_state_and_can_export_again():
    module = nn.Sequential(nn.Conv1d(1, 2, 2), nn.BatchNorm1d(2), nn.Dropout())
    x = randn(2, 1, 3)
    f = compile(module, (x,))
    f(x)
    pickled, copied = pickle.loads(pickle.dumps(f)), copy.deepcopy(f)
    assert f(x).tolist() == pickled(x).tolist() == copied(x).tolist()
    assert pickled(randn(2, 1, 4)).shape == (2, 2, 3)
    assert [int(g.state["1.num_batches_tracked"]) for g in (f, pickled, copied)] == [2, 3, 2]


def test_a_function_pickles_without_a_module_that_cannot():
    f = pickle.loads(pickle.dumps(compile(lambda x: x + 1, (torch.ones(1),))))
    assert f(torch.ones(1)) == 2
    with pytest.raises(ValueError, match="pickled without its module"):
        f(torch.ones(2))


class Scaled(nn.Module):
    def forward(self, x, y, scale):
        return torch.cat([x.flatten(), y]) * scale / x.shape[0], torch.arange(y.shape[0] // 2)


def test_a_saved_program_obeys_its_dynamic_dimensions_and_refuses_the_rest(tmp_path):
    n = Dim("n", max=6)
    shapes = ({0: n}, {0: 2 * n}, None)
    program = export(Scaled(), (randn(3, 2), randn(6), 2.0), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "scaled.pt2")
    f = pickle.loads(pickle.dumps(compile(tmp_path / "scaled.pt2")))
    for length in (2, 5):
        args = randn(length, 2), randn(2 * length), 2.0
        assert_same(f(*args), Scaled()(*args))
    for error, message, args in [
        (ValueError, r"args\[0\] has shape \(7, 2\).*<= 6", (randn(7, 2), randn(14), 2.0)),
        (ValueError, r"args\[0\] has shape \(3, 3\)", (randn(3, 3), randn(6), 2.0)),
        (ValueError, r"args\[1\] has shape \(8,\)", (randn(3, 2), randn(8), 2.0)),
        (ValueError, r"args\[2\] is 3.0.*exported for 2.0", (randn(3, 2), randn(6), 3.0)),
        (TypeError, "float64", (randn(3, 2).double(), randn(6), 2.0)),
        (TypeError, "but the program takes", (randn(3, 2), randn(6))),
    ]:
        with pytest.raises(error, match=message):
            f(*args)


def test_a_program_refuses_shapes_on_which_its_code_would_branch_otherwise():
    module = Fn(lambda x, k: (x if x.shape[0] % 3 == 0 else -x) + k)
    shapes = (({0: Dim.AUTO}, Dim.DYNAMIC),)
    f = compile(export(module, (randn(6), 4), dynamic_shapes=shapes))
    assert f(torch.ones(9), 5).tolist() == [6] * 9
    with pytest.raises(ValueError, match="holds only if"):
        f(torch.ones(4), 5)


@pytest.mark.parametrize(("dim", "low"), [(Dim("n", min=1), 1), (Dim.AUTO, 2)])
def test_a_program_refuses_lengths_below_its_range(dim, low):
    f = compile(export(nn.ReLU(), (randn(3),), dynamic_shapes=({0: dim},)))
    assert f(torch.ones(low)).tolist() == [1] * low
    with pytest.raises(ValueError, match=f"{low} <= "):
        f(torch.ones(low - 1))


@torch.library.custom_op("jaxlinker_tests::first", mutates_args=())
def first(x: torch.Tensor, shift: float = 2.0) -> torch.Tensor:
    return x + shift


@torch.library.custom_op("jaxlinker_tests::second", mutates_args=["x"])
def second(x: torch.Tensor) -> None:
    x.mul_(3)


first.register_fake(lambda x, shift=2.0: torch.empty_like(x))


def test_unsupported_operators_are_listed_at_once_and_each_takes_one_decorator():
    def in_place(x):
        second(x)
        return x

    module = nn.Sequential(Fn(first), nn.Tanh(), Fn(first), Fn(in_place))
    with pytest.raises(jl.UnsupportedOpError) as caught:
        compile(module, (randn(2),), fallback=False)
    assert "jaxlinker_tests.first.default, in 0 (Fn), 2 (Fn)" in str(caught.value)
    assert "jaxlinker_tests.second.default, in 3 (Fn)" in str(caught.value)
    translates(first)(lambda x, shift: x + shift)
    translates(second)(lambda x: 3 * x)
    agree(module, randn(2))


def test_64_bits_need_no_setting_and_are_never_narrowed_in_silence():
    x, big = randn(2, dtype=torch.float64), tensor([2**53 + 1])
    f = agree(lambda x, big: (x + 1e-12 - x, big + 2), x, big)
    assert jnp.ones(1).dtype == jnp.float32
    with pytest.raises(TypeError, match="enable_x64"):
        jax.jit(f.jax_fn)(x.numpy(), np.array([1]))


def test_bad_arguments_of_compile(tmp_path):
    with pytest.raises(TypeError, match="must be a tuple"):
        compile(nn.Tanh(), randn(2))
    with pytest.raises(TypeError, match="needs example_args"):
        compile(nn.Tanh())
    with pytest.raises(FileNotFoundError):
        compile("missing.pt2")
    (tmp_path / "cut.pt2").write_bytes(b"PK\x03\x04")
    with pytest.raises(ValueError, match="cut.pt2 is truncated"):
        compile(tmp_path / "cut.pt2")
