"""Lowerings of random variables. `pymc_distributions` is imported only once PyMC has been."""

from jaxlinker.pytensor.dispatch.random import choice, distributions  # noqa: F401  (they register)
