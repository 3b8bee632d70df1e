"""NumPy's operators and methods for symbolic tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

# The functions that build nodes, by name. They need `Tensor`, which needs this module, so
# ops/__init__.py fills this in.
BUILDERS: dict[str, Callable[..., Any]] = {}


def _method(name: str) -> Callable[..., Any]:
    def method(self: Operators, *args: object, **kwargs: object) -> object:
        return BUILDERS[name](self, *args, **kwargs)

    return method


def _operator(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def reflected(self: Operators, other: object) -> object:
        return BUILDERS[name](other, self)

    return _method(name), reflected


def _one_sequence(items: tuple[object, ...]) -> object:
    return items[0] if len(items) == 1 else items


class Operators:
    """The operators of a Tensor. ``==`` builds a comparison, and hashing is by identity."""

    __array_ufunc__ = None  # Makes ``array + tensor`` defer to the tensor.
    __hash__ = object.__hash__

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __pow__, __rpow__ = _operator("power")
    __matmul__, __rmatmul__ = _operator("matmul")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("left_shift")
    __rshift__, __rrshift__ = _operator("right_shift")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")
    __neg__, __abs__, __invert__ = _method("negative"), _method("abs"), _method("invert")
    __getitem__ = _method("index")

    sum, prod, mean = _method("sum"), _method("prod"), _method("mean")
    var, std = _method("var"), _method("std")
    max, min = _method("max"), _method("min")
    argmax, argmin = _method("argmax"), _method("argmin")
    any, all = _method("any"), _method("all")
    cumsum, cumprod = _method("cumsum"), _method("cumprod")
    astype, clip, squeeze = _method("astype"), _method("clip"), _method("squeeze")
    T = property(_method("transpose"))
    shape = property(_method("shape_of"))

    @property
    def size(self) -> Any:
        return self.shape.prod()

    def reshape(self, *shape: object) -> Any:
        return BUILDERS["reshape"](self, _one_sequence(shape))

    def ravel(self) -> Any:
        return self.reshape(-1)

    def transpose(self, *axes: object) -> Any:
        return BUILDERS["transpose"](self, _one_sequence(axes) if axes else None)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} is symbolic and has no truth value: use jl.cond or jl.where")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"{self!r} is symbolic and has no value: compile it with jl.function, or apply a JAX "
            "function to it with jl.lift"
        )

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise TypeError(f"{self!r} cannot be changed in place: use jl.index_put")
