"""Which lengths and size arguments of a call vary, and which vary together, in some examples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jaxlinker.linker.upstream import Dim

# The lengths of all axes of a call's arguments, and the values of those that are sizes.
Numbers = tuple[int, ...]


@dataclass(frozen=True)
class SizeConstraints:
    """Number i of a call is ``scale * sizes[size] + offset``, by ``terms[i]``.

    The sizes are the numbers at the positions `free`. A fixed number has the scale 0.
    """

    free: tuple[int, ...]
    terms: tuple[tuple[int, int, int], ...]

    @classmethod
    def of(cls, calls: Sequence[Numbers]) -> SizeConstraints:
        """Return the tightest constraints that all these calls meet. The calls must differ."""
        columns = list(zip(*calls))
        free: list[int] = []
        terms = {}
        for i in sorted(range(len(columns)), key=lambda i: abs(columns[i][-1])):
            column = columns[i]
            if len(set(column)) == 1:
                terms[i] = 0, 0, column[0]
                continue
            for size, position in enumerate(free):
                if relation := _linear_relation(columns[position], column):
                    terms[i] = size, *relation
                    break
            else:
                terms[i] = len(free), 1, 0
                free.append(i)
        return cls(tuple(free), tuple(terms[i] for i in range(len(columns))))

    def numbers(self, sizes: Sequence[Dim]) -> tuple[Dim, ...]:
        """Return the numbers for known or symbolic sizes."""
        return tuple([a * sizes[size] + b if a else b for size, a, b in self.terms])

    def sizes(self, numbers: Numbers) -> list[int] | None:
        """Return the sizes of a call, or None if it does not meet the constraints."""
        sizes = [numbers[i] for i in self.free]
        return sizes if self.numbers(sizes) == numbers else None


def _linear_relation(base: Sequence[int], column: Sequence[int]) -> tuple[int, int] | None:
    """Return the scale and offset that turn one column into another, if there are any."""
    other = next(i for i, n in enumerate(base) if n != base[0])
    scale = (column[other] - column[0]) // (base[other] - base[0])
    offset = column[0] - scale * base[0]
    # Some line passes through any two points, so two are evidence only for a simple relation.
    plausible = len(set(base)) > 2 or abs(scale) == 1 or offset == 0
    holds = all(m == scale * n + offset for n, m in zip(base, column))
    return (scale, offset) if scale and plausible and holds else None
