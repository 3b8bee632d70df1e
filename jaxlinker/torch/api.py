"""`compile`, which makes the right kind of function for what it is given."""

import os
import zipfile
from collections.abc import Mapping, Sequence

import torch
from torch.export import ExportedProgram

from jaxlinker.torch.base import EXPORT_LOCK, ProgramFunction, TorchFunction
from jaxlinker.torch.capture.declared import declared_axes
from jaxlinker.torch.capture.methods import as_module
from jaxlinker.torch.capture.modes import Func
from jaxlinker.torch.module import ModuleFunction
from jaxlinker.torch.run.arguments import Reader
from jaxlinker.torch.run.stateful import Settings


def compile(
    module: Func | ExportedProgram | str | os.PathLike[str],
    example_args: Sequence[object] | None = None,
    example_kwargs: Mapping[str, object] | None = None,
    *,
    symbolic_batch: bool | Sequence[int | str] = False,
    symbolic_axes: Mapping[int | str, Mapping[int, str]] | None = None,
    checks: bool = True,
    fallback: bool = True,
    pad: bool = True,
    audit: bool = True,
) -> TorchFunction:
    """Compile a [PyTorch](pytorch.md) program into a `jl.Function`.

    A module is traced by `torch.export` for the examples, and again for each call that differs in a
    dtype or a Python value. Its parameters and buffers are copied into `f.state`.

    Args:
        module: An `nn.Module`, one of its methods, a function of tensors, an `ExportedProgram`, or
            the path of a `.pt2` file.
        example_args: A tuple of example arguments. An exported program or a file needs none.
        example_kwargs: Example arguments by keyword.
        symbolic_batch: `True` if the first axis of every tensor will vary, or a list of the
            positions or keywords of the arguments whose first axis will.
        symbolic_axes: Any axes that will vary, by an example's position or keyword, as in
            `{0: {0: "batch", 1: "length"}}`. One export then serves all lengths from 2 on.
        checks: `False` leaves out run-time checks, such as those of indices.
        fallback: `False` refuses operators that have no translation. By default they run in
            PyTorch, with a `jl.FallbackWarning`.
        pad: `False` compiles for [each new size](sizes.md). By default, once a size changes, one
            export and a few padded programs serve a range of sizes.
        audit: `False` skips the [comparison](pytorch.md#the-audit) of each program's first call
            with eager PyTorch.

    Returns:
        A `jl.Function` with the extra method `seed`. It takes tensors or arrays, and returns JAX
        arrays in the structure of the module's results.

    Examples:
        >>> import torch
        >>> import jaxlinker.torch
        >>> module, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
        >>> f = jaxlinker.torch.compile(module, (x,))
        >>> f(x).shape, list(f.state)
        ((4, 2), ['weight', 'bias'])
    """
    if not (example_args is None or isinstance(example_args, tuple | list)):
        found = type(example_args).__name__
        raise TypeError(f"example_args must be a tuple, such as (x,), got a {found}")
    has_examples = example_args is not None or example_kwargs is not None
    args, kwargs = tuple(example_args or ()), dict(example_kwargs or {})
    options = Settings(checks, fallback, pad)
    with EXPORT_LOCK:
        if isinstance(module, str | os.PathLike):
            with open(module, "rb") as file:
                if not zipfile.is_zipfile(file):
                    raise ValueError(f"{os.fspath(module)} is truncated, or is no .pt2 file")
                file.seek(0)
                module = torch.export.load(file)
        if isinstance(module, ExportedProgram):
            if symbolic_batch or symbolic_axes:
                raise TypeError("an ExportedProgram has its open axes from its dynamic_shapes")
            function = ProgramFunction(module, options, audit)
            if has_examples:
                function._program_for(function._reader.read(args, kwargs, any_order=True))
            return function
        if not callable(module):
            found = type(module).__name__
            raise TypeError(f"expected a module, an ExportedProgram or a path, got a {found}")
        if not has_examples:
            raise TypeError("a module needs example_args, a tuple of what it will be called with")
        call = Reader().read(args, kwargs)
        declared = declared_axes(call, symbolic_batch, symbolic_axes or {})
        return ModuleFunction(as_module(module), call, options, audit, declared)
