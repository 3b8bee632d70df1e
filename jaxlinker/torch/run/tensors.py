"""Moving arrays between PyTorch and JAX, through DLPack where their memory can be shared."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from jaxlinker.lowering.values import Array
from jaxlinker.numerics.cpu.device import platform
from jaxlinker.torch.translate.types import name_of

_BITS = {1: torch.uint8, 2: torch.int16}
_PLAIN = torch.Tensor, torch.nn.Parameter


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("only dense tensors are supported, not sparse, nested or quantized ones")
    return tensor.detach().resolve_conj().resolve_neg()


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def span_of(tensor: torch.Tensor) -> int:
    """Return how many elements of storage lie from a tensor's first entry through its last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride()))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor as a NumPy array, which shares its memory if that is on the host.

    The tensor can still be resized, and that frees the memory: copy an array that is to be kept.
    """
    if not _is_plain(tensor):  # The test is faster than these calls, even as no-ops.
        tensor = _dense(tensor).cpu()
    if tensor.is_floating_point() and tensor.itemsize in _BITS:  # NumPy lacks most of these.
        return to_numpy(tensor.view(_BITS[tensor.itemsize])).view(jnp.dtype(name_of(tensor.dtype)))
    if type(tensor) not in _PLAIN or not tensor.data_ptr():  # It may have no memory.
        return tensor.detach().clone().numpy()
    # ``.numpy()`` stops a storage from ever being resized, so give it another on the same memory.
    return torch.from_dlpack(to_dlpack(tensor)).numpy()


def _shares_device(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and platform() == "gpu"


def borrow(tensor: torch.Tensor) -> Array:
    """Return a tensor as an argument for one call. It may share the tensor's memory."""
    if not _shares_device(tensor):
        return to_numpy(tensor)
    tensor = _dense(tensor).contiguous().view(-1).view(tensor.shape)  # Plain strides throughout.
    # PyTorch hands out a tensor through DLPack only while its GPU is the current one.
    with jax.enable_x64(True), torch.cuda.device(tensor.get_device()):
        # XLA's kernels need the alignment of an allocation, which a view may lack.
        return jnp.from_dlpack(tensor.clone() if tensor.data_ptr() % 256 else tensor)


def own(tensor: torch.Tensor) -> jax.Array:
    """Return a copy of a tensor that no later write to it can change."""
    with jax.enable_x64(True), jax.core.eval_context():
        if _shares_device(tensor):
            return jnp.array(borrow(tensor), copy=True).block_until_ready()
        # PyTorch aligns what it allocates, so JAX takes the clone over without another copy.
        clone = _dense(tensor).clone(memory_format=torch.contiguous_format)
        return jax.device_put(to_numpy(clone))


def from_numpy(value: object) -> torch.Tensor:
    """Return a copy of an array or a number as a tensor on the host."""
    array = np.array(value, order="C")
    if array.dtype.name.startswith(("bfloat", "float8")):
        bits = torch.from_numpy(array.view(name_of(_BITS[array.itemsize])))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def on_host(array: jax.Array) -> torch.Tensor:
    """Return an array as a tensor on the host, which may share its memory."""
    is_here = [device.platform for device in array.devices()] == ["cpu"]
    return torch.from_dlpack(array) if is_here else from_numpy(array)


def to_torch(array: jax.Array, device: torch.device) -> torch.Tensor:
    """Return an array, which nothing else holds, as a tensor on `device`."""
    # A build of PyTorch without CUDA cannot take over memory on a GPU.
    return (torch.from_dlpack(array) if device.type == "cuda" else on_host(array)).to(device)
