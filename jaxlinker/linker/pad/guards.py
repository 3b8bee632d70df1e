"""Shape guards: comparisons of symbolic sizes, which an example decides and a trace relies on."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jaxlinker.linker import upstream
from jaxlinker.linker.pad.buckets import PREFIX, Sizes, formula
from jaxlinker.linker.pad.context import Dims, varies
from jaxlinker.linker.upstream import Dim


class Guards:
    """Records the shape guards of one symbolic trace, in which size i is ``substitutions[i]``.

    Two formulas that are equal only for some sizes must count as unequal, since they are padded to
    different lengths. If they are equal for the example, as ``n % 2`` and 0 may be, `refined`
    holds substitutions that make them one formula, with which to trace again.
    """

    def __init__(self, example: Sizes, substitutions: Sequence[str]) -> None:
        self.example, self.substitutions = example, substitutions
        self.not_negative: dict[str, None] = {}
        self.not_zero: dict[str, None] = {}
        self.refined: list[str] | None = None

    @contextmanager
    def symbols(self) -> Iterator[Dims]:
        """Yield the symbolic sizes after substitution, and record their comparisons meanwhile."""
        names = [f"{PREFIX}{i}" for i in range(len(self.example))]
        with upstream.symbolic_sizes(names, self) as self._plain:
            sizes = [formula(text)(self._plain) for text in self.substitutions]
            for plain, substituted in zip(self._plain, sizes):
                if varies(gap := plain - substituted):  # Guard that the two are equal.
                    self.not_negative |= dict.fromkeys([str(gap), str(-gap)])
            yield sizes

    def is_negative(self, size: Dim) -> bool:
        answer = formula(str(size))(self.example) < 0
        self.not_negative[str(-size - 1 if answer else size)] = None
        return answer

    def assume_nonzero(self, size: Dim) -> None:
        if (text := str(size)) not in self.not_zero:
            self.not_zero[text] = None
            if self.refined is None and formula(text)(self.example) == 0:
                self.refined = self._solved(size)

    def _solved(self, zero: Dim) -> list[str] | None:
        """Solve ``zero == 0`` for one size, and return the substitutions with that solution.

        The size then follows from other sizes, or is a multiple of the divisor of a ``mod``.
        """
        if found := re.fullmatch(r"mod\((.*), (\d+)\)", str(zero)):
            multiple, divisor = formula(found[1])(self._plain), int(found[2])
            zero = multiple - divisor * (multiple // divisor)
        for i, size in enumerate(self._plain):
            name = f"{PREFIX}{i}"
            if self.substitutions[i] != name:
                continue
            for rest in (size - zero, size + zero):
                others = re.sub(r"floordiv\(.*\)", "", str(rest)) if found else str(rest)
                if varies(rest) and name not in re.findall(r"\w+", others):
                    sizes = [*self._plain[:i], rest, *self._plain[i + 1 :]]
                    return [str(formula(text)(sizes)) for text in self.substitutions]
        return None
