"""Sylvester and Riccati equations. Lyapunov equations are graphs around the first."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from pytensor.graph.basic import Apply
from pytensor.tensor.linalg.solvers.linear_control import TRSYL, SolveDiscreteARE, SolveSylvester

from jaxlinker.dispatch import jax_funcify
from jaxlinker.numerics.linalg import equations
from jaxlinker.numerics.linalg.riccati import solve_discrete_riccati
from jaxlinker.pytensor.dispatch.linalg.inputs import floats, has_schur


def _can_solve(node: Apply) -> bool:
    """Whether JAX has the Schur form here, or the system is small enough to solve densely."""
    rows, columns = node.inputs[2].type.shape
    return has_schur() or bool(rows and columns and rows * columns <= equations.MAX_DENSE_UNKNOWNS)


@jax_funcify.register(SolveSylvester)
def lower_solve_sylvester(op: SolveSylvester, node: Apply) -> Callable[..., Array]:
    if not _can_solve(node):
        return NotImplemented
    return lambda *matrices: equations.solve_sylvester(*floats(*matrices))


@jax_funcify.register(TRSYL)
def lower_trsyl(op: TRSYL, node: Apply) -> Callable[..., Array]:
    def trsyl(*matrices: Array) -> Array:
        a, b, c = floats(*matrices)
        # A real Schur form has blocks of two rows on its diagonal.
        lowest = 0 if jnp.iscomplexobj(a) else -1
        return equations.solve_sylvester(jnp.triu(a, lowest), jnp.triu(b, lowest), c)

    return trsyl if _can_solve(node) else NotImplemented


@jax_funcify.register(SolveDiscreteARE)
def lower_solve_discrete_are(op: SolveDiscreteARE, node: Apply) -> Callable[..., Array]:
    if not _can_solve(node):
        return NotImplemented
    return lambda *matrices: solve_discrete_riccati(*floats(*matrices))
