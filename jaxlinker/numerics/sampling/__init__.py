"""Samplers, each called as `sample(key, *parameters, shape=None, dtype=None)`.

`key` is a Threefry key or its raw data. `shape` is the batch shape, by default that of the
parameters. A sampler computes in the widest float that JAX has enabled and rounds once to
`dtype`. Invalid parameters give NaN or meaningless draws, never an error or an endless loop.
"""

from jaxlinker.numerics.sampling.bits import split
from jaxlinker.numerics.sampling.counts import binomial, multinomial, poisson
from jaxlinker.numerics.sampling.gammas import beta, dirichlet, gamma

__all__ = ["beta", "binomial", "dirichlet", "gamma", "multinomial", "poisson", "split"]
