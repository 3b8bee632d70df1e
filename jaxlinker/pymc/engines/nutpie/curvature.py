"""Coordinates in which a posterior is round, from its curvature at some of its draws.

NUTS takes steps as short as the posterior's narrowest direction, and must travel as far as its
widest. A diagonal mass matrix evens those out only along the axes. Here Lanczos' iteration finds
the other narrow and wide directions, as the extreme eigenvectors of the mean Hessian. A Hessian's
product with a vector is a difference of two gradients, so nothing more is compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxlinker.pymc.engines.nutpie.coordinates import Coordinates

Gradient = Callable[[np.ndarray], np.ndarray]

_PROBED_DRAWS = 16
# Directions whose curvature is within this factor of an axis' are left to nutpie's adaptation.
_NEARLY_ROUND = 2.0
_ALL_KEPT = 20  # With so few dimensions it costs nothing to stretch every one.


@dataclass(frozen=True)
class Shape:
    """What the curvature says of a posterior.

    Attributes:
        coordinates: Those in which it is roundest.
        before: Its widest extent over its narrowest, with a diagonal mass matrix.
        after: The same in `coordinates`. It stays large if the draws lie in several modes.
        variation: How many times narrower it is in `coordinates` at one draw than at another. That
            is large in a funnel, where longer steps would diverge more often.
    """

    coordinates: Coordinates
    before: float
    after: float
    variation: float


@np.errstate(all="ignore")
def measure(
    gradient: Gradient, positions: np.ndarray, gradients: np.ndarray, rank: int, step: float
) -> Shape | None:
    """Return the shape at these draws, which are in order of their log density.

    It looks at `rank` directions, by differences over `step` standard deviations. The result is
    None if the draws or the differences are degenerate.
    """
    scales = np.mean(gradients**2, axis=0) ** -0.5  # E[g g'] is the mean Hessian too.
    if not (np.isfinite(scales) & (scales > 0)).all():
        return None
    probed = positions[np.linspace(0, len(positions) - 1, _PROBED_DRAWS).astype(int)]
    basis, hessians = _projected_hessians(gradient, probed, scales, rank, step)
    if not np.isfinite(hessians).all():
        return None
    rotation = np.linalg.eigh(hessians.mean(axis=0)).eigenvectors
    directions, hessians = rotation.T @ basis, rotation.T @ hessians @ rotation

    # An eigenvalue may be small only because the draws' curvatures cancel. These two cannot be.
    by_hessians = np.mean(np.diagonal(hessians, axis1=1, axis2=2) ** 2, axis=0) ** 0.5
    by_gradients = np.mean((gradients * scales @ directions.T) ** 2, axis=0)
    curvatures = np.maximum(by_hessians, by_gradients)
    if not curvatures.all():
        return None
    kept = (abs(np.log(curvatures)) > np.log(_NEARLY_ROUND)) | (len(scales) <= _ALL_KEPT)
    stretches = np.where(kept, curvatures**-0.5, 1)

    widths = np.maximum(curvatures**-0.5, np.std(positions / scales @ directions.T, axis=0))
    before = widths.max() * np.quantile(_sharpness(hessians), 0.8)
    sharpness = _sharpness(hessians * stretches * stretches[:, None])
    after = (widths / stretches).max() * np.quantile(sharpness, 0.8)
    coordinates = Coordinates(positions.mean(axis=0), scales, directions[kept], stretches[kept])
    return Shape(coordinates, before, after, sharpness.max() / sharpness.min())


def _sharpness(hessians: np.ndarray) -> np.ndarray:
    """Return the inverse of the narrowest width that each Hessian implies."""
    return abs(np.linalg.eigvalsh(hessians)).max(axis=1) ** 0.5


def _projected_hessians(
    gradient: Gradient, positions: np.ndarray, scales: np.ndarray, rank: int, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return Lanczos' basis for the mean negative Hessian, and each position's in that basis.

    Both are for the variables divided by `scales`.
    """
    rank = min(rank, len(scales))
    generator = np.random.default_rng(0)
    basis, hessians = np.zeros((rank, len(scales))), np.zeros((len(positions), rank, rank))
    here = np.array([gradient(position) for position in positions])
    vector = np.zeros_like(scales)
    for k in range(rank):
        # The noise starts the iteration, and starts it again where eigenvalues repeat.
        vector = vector + 1e-6 * generator.normal(size=len(scales))
        for _ in range(2):  # Once leaves too much rounding error.
            vector -= basis[:k] @ vector @ basis[:k]
        basis[k] = vector / np.linalg.norm(vector)
        there = np.array([gradient(moved) for moved in positions + step * scales * basis[k]])
        products = (here - there) * (scales / step)
        hessians[:, k, : k + 1] = hessians[:, : k + 1, k] = products @ basis[: k + 1].T
        vector = products.mean(axis=0)
    return basis, hessians
