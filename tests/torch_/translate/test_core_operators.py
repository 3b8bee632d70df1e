"""Every operator of PyTorch's core ATen set reaches native Ops."""

import torch

from jaxlinker.torch.translate.registry import TRANSLATIONS
from tests.torch_.translate.tables import check_values

aten = torch.ops.aten

# Export replaces the operators that write to an argument by these.
FUNCTIONAL = {
    aten.atan2.out: aten.atan2.default,
    aten.resize_.default: aten.resize.default,
    aten._native_batch_norm_legit.default: aten._native_batch_norm_legit_functional.default,
}

# Those that go through PyTorch's decompositions, with arguments made from one of shape (2, 4, 3).
DECOMPOSED = {
    aten.adaptive_avg_pool1d.default: lambda x: (x, [2]),
    aten.avg_pool1d.default: lambda x: (x, [2]),
    aten.col2im.default: lambda x: (x, [2, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
    aten.embedding_dense_backward.default: lambda x: (x, (x[..., 0] > 0) * 2, 3, -1, False),
    aten.native_group_norm_backward.default: lambda x: (
        (
            x.cos(),
            x,
            x[:, :2, 0].clone(),
            x[:, :2, 1].exp(),
            x[0, :, 0].clone(),
            2,
            4,
            3,
            2,
            [True] * 3,
        )
    ),
    aten.native_layer_norm_backward.default: lambda x: (
        (x.cos(), x, [3], x[..., :1].clone(), x[..., 1:2].exp(), x[0, 0], x[1, 0], [True] * 3)
    ),
    aten.reflection_pad1d.default: lambda x: (x, [1, 2]),
    aten.reflection_pad2d.default: lambda x: (x, [1, 2, 3, 0]),
    aten.reflection_pad3d.default: lambda x: (x[None], [1, 2, 3, 0, 1, 1]),
    aten.replication_pad2d.default: lambda x: (x, [1, 2, 3, 0]),
    aten.replication_pad3d.default: lambda x: (x[None], [1, 2, 3, 0, 1, 1]),
    aten.upsample_bilinear2d.vec: lambda x: (x[None], [5, 4], False, None),
    aten.upsample_nearest2d.vec: lambda x: (x[None], None, [1.5, 2.0]),
}


def core_overloads():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            if torch.Tag.core in operator.tags:
                yield FUNCTIONAL.get(operator, operator)


def test_every_core_overload_is_translated_or_decomposed():
    core = list(core_overloads())
    assert len(core) >= 190
    assert not [str(op) for op in core if op not in TRANSLATIONS and op not in DECOMPOSED]


def test_the_decomposed_ones_agree_with_eager():
    rows = {str(op): lambda x, op=op: op(*DECOMPOSED[op](x)) for op in DECOMPOSED}
    check_values(rows, torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0)))
