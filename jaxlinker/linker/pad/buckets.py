"""The sizes that one symbolic trace holds for, and the buckets that its lengths are padded to."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax

from jaxlinker.pickles import Portable

PREFIX = "size_"
Sizes = Sequence[int]
# The padded value of each of `ShapeSpec.lengths`.
Bucket = tuple[int, ...]
# An axis is a fixed length, or the text of a formula.
Shape = tuple[int | str, ...]


def _extreme(of_sizes: Callable[..., Any], of_arrays: Callable[..., Any], *operands: Any) -> Any:
    return (of_arrays if any(isinstance(x, jax.Array) for x in operands) else of_sizes)(*operands)


_OPERATORS: dict[object, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": partial(_extreme, jax.core.min_dim, jax.numpy.minimum),
    "max": partial(_extreme, jax.core.max_dim, jax.numpy.maximum),
}
# From coarse to fine: the smallest step between buckets, and their number for each power of two.
_SPACINGS: Sequence[tuple[int, int]] = ((64, 1), (8, 1), (8, 2), (4, 4))
POWERS = 2, 1
_MAX_WORK_RATIO = 1.25
_LONGEST = 1 << 29  # Positions have 32 bits.
# Padding of this many elements in all takes about a thousandth of a compilation's time.
SLACK = 1 << 19


@lru_cache(maxsize=4096)
def formula(text: str) -> Callable[[Sequence[Any]], Any]:
    """Return a symbolic size, as JAX prints it, as a function of known or traced sizes."""
    return _function_of(ast.parse(text.replace("^", "**"), mode="eval").body)


def _function_of(node: ast.expr) -> Callable[[Sequence[Any]], Any]:
    match node:
        case ast.Constant(value=number):
            return lambda sizes: number
        case ast.Name(id=name):
            return operator.itemgetter(int(name.removeprefix(PREFIX)))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            negated = _function_of(operand)
            return lambda sizes: -negated(sizes)
        case ast.BinOp(left=left, op=op, right=right):
            combine = _OPERATORS[type(op)]
        case ast.Call(func=ast.Name(id=name), args=[left, right]):
            combine = _OPERATORS[name]
        case _:
            raise ValueError(f"{ast.unparse(node)} is not a formula of sizes")
    first, second = _function_of(left), _function_of(right)
    return lambda sizes: combine(first(sizes), second(sizes))


def _span(size: int, least: int, steps: int) -> tuple[int, int]:
    """Return the ends of the bucket that holds a size: the one nearer to zero, and the other."""
    sign = -1 if size < 0 else 1
    size = abs(size)
    step = max(least, (1 << max(size - 1, 1).bit_length()) // (2 * steps))
    far = max(-(-size // step), 1) * step
    return sign * (1 if steps == 1 else far - step + 1), sign * far


@dataclass(frozen=True)
class ShapeSpec(Portable):
    """What a trace assumes of its sizes, and how its shapes follow from them. It can be pickled.

    `lengths` holds the formula of every axis that varies. The formulas in `not_negative` and
    `not_zero` are the guards. `terms` estimates the work as a polynomial: each is a coefficient,
    and the positions of the lengths that it multiplies. After `template_for`, and in a file,
    `sources` holds the input and the axis from which to read each size.
    """

    pickled_as = "Extent"

    lengths: tuple[str, ...]
    not_negative: tuple[str, ...]
    not_zero: tuple[str, ...]
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    terms: tuple[tuple[float, tuple[int, ...]], ...]
    sources: tuple[tuple[int, int], ...] = ()

    def admits(self, sizes: Sizes) -> bool:
        """Whether the trace holds for these sizes. JAX treats the lengths 0 and 1 apart."""
        try:
            return (
                all(formula(text)(sizes) >= 0 for text in self.not_negative)
                and all(formula(text)(sizes) != 0 for text in self.not_zero)
                and all(2 <= length < _LONGEST for length in self.measure(sizes))
            )
        except ZeroDivisionError:
            return False

    def sizes_of(self, shapes: Sequence[Sequence[int]]) -> list[int] | None:
        """Return the sizes of inputs with these shapes, or None if the trace does not hold.

        Each size must be the length of some input's axis, as it is after `template_for`.
        """
        if [*map(len, shapes)] != [*map(len, self.inputs)]:
            return None
        sizes = self.read(shapes)
        fits = self.admits(sizes) and self.shapes(self.inputs, sizes) == [*map(tuple, shapes)]
        return sizes if fits else None

    def read(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        """Return the sizes that `sources` points to."""
        return [shapes[position][axis] for position, axis in self.sources]

    def measure(self, sizes: Sizes) -> Bucket:
        """Return the true value of each length."""
        return tuple([formula(text)(sizes) for text in self.lengths])

    @staticmethod
    def shapes(shapes: Iterable[Shape], sizes: Sizes) -> list[tuple[int, ...]]:
        """Return the true shapes of `inputs` or `outputs`."""
        return [tuple([formula(n)(sizes) if isinstance(n, str) else n for n in s]) for s in shapes]

    def padded(self, shapes: Iterable[Shape], bucket: Bucket) -> list[tuple[int, ...]]:
        """Return the shapes that `inputs` or `outputs` have in a program with this bucket."""
        capacity = dict(zip(self.lengths, bucket))
        return [tuple(capacity[n] if isinstance(n, str) else n for n in shape) for shape in shapes]

    def work(self, bucket: Bucket) -> int:
        """Return about how many elements are computed along the axes that vary."""
        return int(sum(k * math.prod([bucket[i] for i in axes]) for k, axes in self.terms))

    def bucket(self, sizes: Sizes, compiled: Iterable[Bucket] = (), slack: int = SLACK) -> Bucket:
        """Return a bucket for these sizes: one of `compiled` if it will do, or else a new one.

        It will do if the lengths fit, and padding adds at most a quarter and `slack` elements to
        the work. Several sizes may each be rounded up to a power of two, since finer buckets would
        be too many. A new bucket is the widest that will do, so that it holds many other sizes too.
        """
        lengths, spacings = self.measure(sizes), _SPACINGS
        most = self.work(lengths) * _MAX_WORK_RATIO + slack
        if len(sizes) > 1:
            spacings = (*_SPACINGS[:2], POWERS)
            most = max(most, self.work(self.spanning(sizes, POWERS)) + slack)
        fitting = [bucket for bucket in compiled if all(map(operator.le, lengths, bucket))]
        if fitting and self.work(best := min(fitting, key=self.work)) <= most:
            return best
        for spacing in spacings:
            if self.work(bucket := self.spanning(sizes, spacing)) <= most:
                break
        return min([*fitting, bucket], key=self.work)

    def spanning(self, sizes: Sizes, spacing: tuple[int, int]) -> Bucket:
        """Return the bucket that holds all sizes between the steps on either side of these."""
        near, far = zip(*(_span(size, *spacing) for size in sizes))
        bucket = self.measure(sizes)
        # A length may fall as a size grows, as that of x[k:] does.
        for i in range(len(sizes) + 1):
            with suppress(ZeroDivisionError):
                corner = [*far[:i], *near[i : i + 1], *far[i + 1 :]]
                bucket = tuple(map(max, bucket, self.measure(corner)))
        return bucket

    def in_numbers(self, text: str, sizes: Sizes) -> str:
        """Return a message of the trace with the true sizes in place of their formulas."""
        names = [f"{PREFIX}{i}" for i in range(len(sizes))]
        patterns = [
            name if name in names else rf"(?<![\w*]){re.escape(name)}(?![\w*^])"
            for name in sorted([*self.lengths, *names], key=len, reverse=True)
        ]
        # In one pass, since `sizes` may be the symbols of another trace.
        return re.sub("|".join(patterns), lambda found: str(formula(found[0])(sizes)), text)
