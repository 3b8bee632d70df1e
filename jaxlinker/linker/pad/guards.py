"""Deciding comparisons of symbolic sizes by an example, and keeping a record of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jaxlinker.linker import upstream
from jaxlinker.linker.pad.buckets import PREFIX, Sizes, formula
from jaxlinker.linker.pad.context import Dim, Dims, varies


class Guards:
    """The judge of one trace, in which size i is spelt ``spellings[i]``.

    Two formulas that are equal only for some sizes must count as unequal, since they get different
    bucket. If they are equal for the example, as ``n % 2`` and 0 may be, `closer` offers spellings
    with which they are one formula.
    """

    def __init__(self, example: Sizes, spellings: Sequence[str]) -> None:
        self.example, self.spellings = example, spellings
        self.not_negative: dict[str, None] = {}
        self.not_zero: dict[str, None] = {}
        self.closer: list[str] | None = None

    @contextmanager
    def symbols(self) -> Iterator[Dims]:
        """Yield the sizes as they are spelt."""
        names = [f"{PREFIX}{i}" for i in range(len(self.example))]
        with upstream.symbolic_sizes(names, self) as self._plain:
            self._spelt = [formula(text)(self._plain) for text in self.spellings]
            for plain, spelt in zip(self._plain, self._spelt):
                if varies(gap := plain - spelt):
                    self.not_negative |= dict.fromkeys([str(gap), str(-gap)])
            yield self._spelt

    def is_negative(self, size: Dim) -> bool:
        answer = formula(str(size))(self.example) < 0
        self.not_negative[str(-size - 1 if answer else size)] = None
        return answer

    def taken_for_nonzero(self, size: Dim) -> None:
        if (text := str(size)) not in self.not_zero:
            self.not_zero[text] = None
            if self.closer is None and formula(text)(self.example) == 0:
                self.closer = self._solved(size)

    def _solved(self, zero: Dim) -> list[str] | None:
        """Return spellings in which one more size follows from others, or has a divisor."""
        if found := re.fullmatch(r"mod\((.*), (\d+)\)", str(zero)):
            multiple, divisor = formula(found[1])(self._plain), int(found[2])
            zero = multiple - divisor * (multiple // divisor)
        for i, size in enumerate(self._plain):
            name = f"{PREFIX}{i}"
            for rest in (size - zero, size + zero) if self.spellings[i] == name else ():
                others = re.sub(r"floordiv\(.*\)", "", str(rest)) if found else str(rest)
                if varies(rest) and name not in re.findall(r"\w+", others):
                    sizes = [*self._plain[:i], rest, *self._plain[i + 1 :]]
                    return [str(formula(text)(sizes)) for text in self.spellings]
        return None
