"""Sample the eight-schools model with NumPyro, on a log density that jaxlinker compiles.

The data are from Rubin (1981), "Estimation in parallel randomized experiments".
"""

import numpy as np
import pymc as pm

import jaxlinker.pytensor

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def eight_schools() -> pm.Model:
    """Return the model in its non-centred form."""
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        offset = pm.Normal("offset", dims="school")
        theta = pm.Deterministic("theta", mu + tau * offset, dims="school")
        pm.Normal("effect", theta, ERRORS, observed=EFFECTS, dims="school")
    return model


def main() -> None:
    jaxlinker.pytensor.install()
    trace = pm.sample(
        model=eight_schools(),
        nuts_sampler="numpyro",
        chains=2,
        target_accept=0.9,
        random_seed=0,
        progressbar=False,
    )
    print(pm.stats.summary(trace, var_names=["mu", "tau", "theta"]))


if __name__ == "__main__":
    main()
