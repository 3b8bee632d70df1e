"""Sample the eight-schools model, on a log density that jaxlinker compiles.

The data are from Rubin (1981), "Estimation in parallel randomized experiments".
"""

import numpy as np
import pymc as pm

import jaxlinker.pytensor  # noqa: F401  (it registers the backend)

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
    trace = pm.sample(model=eight_schools(), backend="jaxlinker", chains=4, random_seed=0)
    print(pm.stats.summary(trace, var_names=["mu", "tau", "theta"]))


if __name__ == "__main__":
    main()
