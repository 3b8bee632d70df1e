"""PyMC models of the size for which people want a GPU, on made-up data.

Each builder takes `scale`, which multiplies its rows; 1 is the full size.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.special import expit


def matches(scale: float) -> pm.Model:
    """Skills from pairwise results, at the size of PyMC Labs' tennis benchmark."""
    rng, rows, players = np.random.default_rng(1), int(160_000 * scale), int(4_800 * scale)
    activity = rng.lognormal(0, 1.3, players)
    a, b = rng.choice(players, (2, rows), p=activity / activity.sum())
    truth = rng.normal(size=players)
    won = rng.random(rows) < expit(truth[a] - truth[b])
    with pm.Model() as model:
        skill = pm.Normal("raw", shape=players) * pm.HalfNormal("spread")
        pm.Bernoulli("won", logit_p=skill[a] - skill[b], observed=won)
    return model


def churn(scale: float) -> pm.Model:
    """A logistic regression with a dense design."""
    rng, rows, columns = np.random.default_rng(2), int(200_000 * scale), 60
    x = rng.normal(size=(rows, columns))
    left = rng.random(rows) < expit(x @ rng.normal(0, 0.2, columns) - 1)
    with pm.Model() as model:
        eta = pm.Normal("base", 0, 2) + pm.Data("x", x) @ pm.Normal("weights", shape=columns)
        pm.Bernoulli("left", logit_p=eta, observed=left)
    return model


def sales(scale: float) -> pm.Model:
    """Overdispersed counts with crossed effects and a price elasticity for each product."""
    rng, rows, shops, products = np.random.default_rng(3), int(150_000 * scale), 300, 800
    shop, product = rng.integers(shops, size=rows), rng.integers(products, size=rows)
    price = rng.normal(0, 0.5, rows)
    rate = 1 + rng.normal(0, 0.4, shops)[shop] + rng.normal(0, 0.7, products)[product]
    rate = np.exp(rate + rng.normal(-1, 0.3, products)[product] * price)
    sold = rng.negative_binomial(4, 4 / (4 + rate))
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", shape=3)
        by_shop = pm.ZeroSumNormal("by_shop", sd[0], shape=shops)
        by_product = pm.Normal("by_product", pm.Normal("level", 0, 2), sd[1], shape=products)
        elasticity = pm.Normal("elasticity", pm.Normal("usual", -1), sd[2], shape=products)
        mu = pt.exp(by_shop[shop] + by_product[product] + elasticity[product] * price)
        pm.NegativeBinomial("sold", mu=mu, alpha=pm.Gamma("alpha", 2, 0.5), observed=sold)
    return model


def exam(scale: float) -> pm.Model:
    """Item response theory with two parameters for each item, on a full table of answers."""
    rng, pupils, items = np.random.default_rng(4), int(3_000 * scale), 60
    logit = rng.lognormal(0, 0.3, items) * (rng.normal(size=(pupils, 1)) - rng.normal(size=items))
    with pm.Model() as model:
        gap = pm.Normal("ability", shape=(pupils, 1)) - pm.Normal("difficulty", 0, 2, shape=items)
        logit_p = pm.LogNormal("sharpness", 0, 0.5, shape=items) * gap
        pm.Bernoulli("right", logit_p=logit_p, observed=rng.random(logit.shape) < expit(logit))
    return model


def media(scale: float) -> pm.Model:
    """A marketing mix for each region, with carry-over and saturation."""
    rng, regions, weeks, channels, lags = (
        np.random.default_rng(5),
        max(int(50 * scale), 2),
        156,
        8,
        8,
    )
    spend = rng.gamma(1, 1, (regions, weeks + lags - 1, channels))
    spend *= rng.random(spend.shape) < 0.5

    def response(decay: Any, steepness: Any, effect: Any, exp: Any) -> Any:
        carried = sum(spend[:, lags - 1 - k : weeks + lags - 1 - k] * decay**k for k in range(lags))
        return ((1 - exp(-steepness * carried)) * effect[:, None]).sum(-1)

    truth = rng.uniform(0.2, 0.7, channels), rng.uniform(0.4, 1, channels)
    revenue = response(*truth, rng.lognormal(-0.5, 0.3, (regions, channels)), np.exp)
    revenue += rng.normal(3, 1, (regions, 1)) + rng.normal(0, 0.4, revenue.shape)
    with pm.Model() as model:
        usual = pm.Normal("usual", -0.5, 0.5, shape=channels)
        effect = pm.LogNormal("effect", usual, pm.HalfNormal("spread"), shape=(regions, channels))
        shapes = pm.Beta("decay", 2, 2, shape=channels), pm.Gamma("steepness", 4, 5, shape=channels)
        mean = pm.Normal("base", 3, 2, shape=(regions, 1)) + response(*shapes, effect, pt.exp)
        pm.Normal("revenue", mean, pm.HalfNormal("noise"), observed=revenue)
    return model


def field(scale: float) -> pm.Model:
    """A Gaussian process on scattered points of the plane."""
    rng, points = np.random.default_rng(6), int(1_200 * scale**0.5)
    x = rng.uniform(0, 10, (points, 2))
    y = np.sin(x[:, 0]) * np.cos(0.7 * x[:, 1]) + rng.normal(0, 0.3, points)
    with pm.Model() as model:
        shape = pm.gp.cov.Matern52(2, pm.Gamma("length", 4, 2, shape=2))
        process = pm.gp.Marginal(cov_func=pm.HalfNormal("height") ** 2 * shape)
        process.marginal_likelihood("y", x, y, sigma=pm.HalfNormal("noise"))
    return model


def volatility(scale: float) -> pm.Model:
    """One long recurrence on scalars, which suits a GPU badly."""
    rng, days = np.random.default_rng(7), int(5_000 * scale)
    returns, variance = np.empty(days), 1.0
    for day in range(days):
        returns[day] = rng.normal(0, variance**0.5)
        variance = 0.1 + 0.1 * returns[day] ** 2 + 0.8 * variance
    with pm.Model() as model:
        floor, shares = pm.HalfNormal("floor"), pm.Dirichlet("shares", np.ones(3))
        variances = pytensor.scan(
            lambda shock, last, floor, shares: floor + shares[0] * shock + shares[1] * last,
            sequences=[pt.as_tensor(returns[:-1] ** 2)],
            outputs_info=[pt.ones(())],
            non_sequences=[floor, shares],
            return_updates=False,
        )
        pm.Normal("returns", 0, pt.sqrt(variances), observed=returns[1:])
    return model


MODELS = {f.__name__: f for f in (matches, churn, sales, exam, media, field, volatility)}
