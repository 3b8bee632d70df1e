"""Lowerings of random variables. Those of PyMC's own, in `pymc_laws`, wait for PyMC's import."""

from jaxlinker.pytensor.dispatch.random import (  # noqa: F401  (importing registers them)
    choice,
    laws,
    seeding,
)
