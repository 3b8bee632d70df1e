"""The buckets of a graph whose sizes are known to vary, which are few at first.

A wide program stands in for a tighter one until it has wasted as much work as compiling that takes.
"""

import operator
from collections import Counter

from jaxlinker.linker.pad.buckets import POWERS, SLACK, Bucket, ShapeSpec, Sizes

# A size is padded up to this, as far as that is cheap.
WIDE = 128
# About as many elements can be computed in the time that one step takes to compile.
STEP_WORK = 1 << 24


class VaryingBuckets:
    """Chooses buckets for the symbolic traces of one stage, whose calls read `weights` elements."""

    def __init__(self, n_steps: int, weights: int) -> None:
        self._compilation, self._slack = n_steps * STEP_WORK, SLACK + weights
        self._wasted = Counter[tuple[ShapeSpec, Bucket]]()

    def choose(
        self, spec: ShapeSpec, sizes: Sizes, compiled: list[Bucket]
    ) -> tuple[Bucket, Bucket]:
        """Return the bucket to run on, and the one that the sizes deserve in the long run."""
        due = _wide_bucket(spec, sizes, compiled, self._slack)
        if due in compiled:
            return due, due
        fitting = [b for b in compiled if all(map(operator.le, spec.measure(sizes), b))]
        for wider in (
            min(fitting, key=spec.work, default=None),
            tuple(map(max, due, spec.spanning(sizes, POWERS))),
        ):
            if wider and self._wasted[spec, due] + _waste(spec, wider, due) <= self._compilation:
                return wider, due
        return due, due

    def charge(self, spec: ShapeSpec, bucket: Bucket, due: Bucket) -> bool:
        """Count a call on a bucket that stands in for another. Say whether to choose again."""
        self._wasted[spec, due] += _waste(spec, bucket, due)
        return self._wasted[spec, due] > self._compilation


def _waste(spec: ShapeSpec, bucket: Bucket, due: Bucket) -> int:
    return spec.work(bucket) - spec.work(due)


def _wide_bucket(spec: ShapeSpec, sizes: Sizes, compiled: list[Bucket], slack: int) -> Bucket:
    """Return one of `compiled` that will do, or else a bucket with room for sizes to grow.

    The size that is cheapest to double is doubled, for as long as `slack` pays for it.
    """
    if (found := spec.bucket(sizes, compiled, slack)) in compiled:
        return found
    bucket = spec.bucket(sizes)
    most = spec.work(bucket) + slack

    def holding(larger: Sizes) -> Bucket:
        return tuple(map(max, bucket, spec.measure(larger))) if spec.admits(larger) else bucket

    while True:
        doubled = [
            [*sizes[:i], 1 << n.bit_length(), *sizes[i + 1 :]]
            for i, n in enumerate(sizes)
            if 0 < n < WIDE
        ]
        cheapest = min(doubled, key=lambda larger: spec.work(holding(larger)), default=None)
        if cheapest is None or spec.work(holding(cheapest)) > most:
            return bucket
        sizes, bucket = cheapest, holding(cheapest)
