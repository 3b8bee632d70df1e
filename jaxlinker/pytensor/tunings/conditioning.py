"""Tests of whether summary statistics of the data would be less accurate than the plain sum.

A statistic is rounded at the magnitude of the data, whereas ``y - mean`` is exact where the two are
close. So statistics must not replace data that are far larger than their residuals, such as
timestamps. Nor may they replace data with fill values, such as 1e20 for a missing entry: a factor
of zero removes one from its row, but not from a statistic.
"""

import numpy as np

# The least ratio of a residual to the data's magnitude. It leaves about 12 of 16 digits.
_LEAST_SHARE = 1e-4
# Products of a few numbers within this factor of one neither overflow nor vanish.
_RANGE = 1e60
# With this many more rows than columns, a group is not fitted well by chance.
_SPARE_ROWS = 4
# A fill value exceeds one, and all ordinary entries of its column, by this many bits.
_GAP = 20


def is_moderate(columns: np.ndarray) -> bool:
    """Whether each column's largest magnitude is zero, or far from overflow and underflow."""
    sizes = abs(columns).max(axis=0).astype(float)
    return bool(np.all((sizes == 0) | ((1 / _RANGE < sizes) & (sizes < _RANGE))))


def has_fill_values(data: np.ndarray) -> bool:
    """Whether a column has entries that are many orders of magnitude above all the rest."""
    sizes = abs(data.reshape(len(data), -1).astype(float))
    for column in sizes.T[(sizes >= 2.0**_GAP).any(axis=0)]:
        (exponents,) = np.bincount(np.frexp(np.maximum(column, 1))[1]).nonzero()
        if (np.diff(exponents) > _GAP).any():
            return True
    return False


def is_nearly_constant(data: np.ndarray) -> bool:
    """Whether a column varies, but in its last digits only."""
    with np.errstate(all="ignore"):
        low, high = data.min(axis=0).astype(float), data.max(axis=0).astype(float)
        return bool(np.any((low < high) & (high - low < _LEAST_SHARE * abs(high))))


def leaves_a_residual(factors: np.ndarray, counts: np.ndarray, column: int) -> bool:
    """Whether a least-squares fit of one column by the others leaves a large enough residual.

    `factors` is the R of each group's QR factorization, with the axes (group, row of R, column).
    `counts` has each group's number of rows with nonzero weight.
    """
    sizes = np.linalg.norm(factors, axis=1, keepdims=True)
    units = factors / np.where(sizes == 0, 1, sizes)
    target, others = units[..., [column]], np.delete(units, column, axis=2)
    fitted = others @ (np.linalg.pinv(others, 1e-12) @ target)
    size = sizes[:, 0, column]
    residual = size * np.linalg.norm(target - fitted, axis=(1, 2))
    # Each group is tested, since it may have its own scale. Exact fits, as of tied values, are
    # common, so they count only in the total.
    close = (counts >= factors.shape[2] + _SPARE_ROWS) & (residual < _LEAST_SHARE * size)
    tied = (residual <= 1e-14 * size) & (size <= np.linalg.norm(residual) / _LEAST_SHARE)
    if (close & ~tied).any():
        return False
    return bool(np.linalg.norm(residual) >= _LEAST_SHARE * np.linalg.norm(size))
