"""Moving tensors to JAX."""

from contextlib import contextmanager

import torch

from jaxlinker.torch.run import tensors


def test_a_tensor_is_exported_while_its_own_gpu_is_current(monkeypatch):
    """PyTorch's ``__dlpack__`` refuses it otherwise. A tensor on the CPU plays one on cuda:1."""
    current, seen, export = [0], [], torch.Tensor.__dlpack__

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    def noting(tensor, **options):
        seen.append(current[-1])
        return export(tensor, **options)

    monkeypatch.setattr(tensors, "_shares_device", lambda tensor: True)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 1)
    monkeypatch.setattr(torch.Tensor, "__dlpack__", noting)
    assert tensors.own(torch.arange(3)).tolist() == [0, 1, 2]
    assert (seen, current) == ([1], [0])
