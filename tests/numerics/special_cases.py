"""For each special function: where to sample it, and its value by SciPy and by mpmath."""

from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
import scipy.special as sc


class Draw:
    """Seeded samples of a fixed length."""

    def __init__(self, size, seed=0):
        self.size, self.rng = size, np.random.default_rng(seed)

    def even(self, low, high):
        return self.rng.uniform(low, high, self.size)

    def whole(self, low, high):
        return np.round(self.even(low, high))

    def decades(self, low, high):
        return 10 ** self.even(low, high)

    def signed(self, low, high):
        return self.decades(low, high) * self.rng.choice([-1, 1], self.size)

    def mix(self, *samples):
        return np.choose(self.rng.integers(len(samples), size=self.size), samples)

    def unit(self, deepest=-300):
        return self.mix(self.even(0, 1), self.decades(deepest, 0), 1 - self.decades(-15, 0))


def line(d):
    return (d.mix(d.even(-30, 30), d.even(-3, 3), d.signed(-20, 2.2)),)


def half_line(d):
    return (d.mix(d.even(0, 30), d.decades(-20, 2.8)),)


def order_and_point(d):
    v = d.mix(d.even(-60, 60), d.even(-3, 3), d.whole(-30, 30), d.signed(1, 2.5))
    return v, d.mix(d.even(0, 70), d.decades(-4, 2.8), (abs(v) + 1) * d.even(0.7, 1.4))


def gamma_point(d):
    a = d.mix(d.decades(-10, 0), d.decades(-1, 4))
    return a, d.mix(d.decades(-8, 2.8), abs(a + d.even(-10, 10) * a**0.5))


def gamma_level(d):
    return d.decades(-2, 4), d.unit()


def beta_shapes(d):
    return tuple(d.mix(d.decades(-6, 1), d.decades(-1, 3.3)) for _ in range(2))


def beta_point(d):
    a, b = beta_shapes(d)
    spread = np.minimum(2, np.sqrt(1 / a + 1 / b))
    return a, b, d.mix(d.even(0, 1), sc.expit(np.log(a / b) + d.even(-8, 8) * spread))


def gauss_point(d, size=5):
    a, b, c = (d.mix(d.even(-size, size), d.whole(-2 * size, 2 * size) / 2) for _ in range(3))
    z = d.mix(d.even(-1, 1), 1 - d.decades(-10, 0), -d.decades(0, 6))
    return a, b, np.where((c <= 0) & (c == np.round(c)), 1 - c, c), z


def exact_gammainc(a, x):
    return x**a * mp.exp(-x) / mp.gamma(a + 1) * mp.hyp1f1(1, a + 1, x, maxterms=10**7)


def exact_gammaincc(a, x):
    lower = exact_gammainc(a, x)
    return 1 - lower if 1 - lower > 1e-15 else mp.gammainc(a, x, regularized=True)


def exact_betainc(a, b, x):
    if x * (b + 1) > (1 - x) * (a + 1):
        return 1 - exact_betainc(b, a, 1 - x)
    return x**a * (1 - x) ** b / (a * mp.beta(a, b)) * mp.hyp2f1(a + b, 1, a + 1, x)


def exact_owens_t(h, a):
    knots = [t for t in (0, 1 / abs(h), 4 / abs(h), 1, 30) if t < abs(a)]
    area = mp.quad(lambda t: mp.exp(-((h * t) ** 2) / 2) / (1 + t * t), [*sorted(knots), abs(a)])
    return mp.sign(a) * mp.exp(-h * h / 2) * area / (2 * mp.pi)


def exact_log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def inverse(function, guess):
    """Polish SciPy's root of `function` in its last argument by secant steps."""

    def exact(*args):
        *shapes, level = args
        x = mp.mpf(guess(*map(float, args)))
        if abs(x) < 1e-300 or x == 1:
            return x
        for _ in range(3):
            here, step = function(*shapes, x), x * mp.mpf(10) ** -25
            x += (level - here) * step / (here - function(*shapes, x - step))
        return x

    return exact


def precisely(function):
    """mpmath stops a Bessel series too early at large orders, unless it has digits to spare."""

    def exact(v, x):
        with mp.extradps(int(abs(v))):
            return function(v, x)

    return exact


class Case(NamedTuple):
    sample: Callable
    scipy: Callable
    exact: Callable


@precisely
def besseli(v, x):
    """A whole order's sign changes nothing, and mpmath 1.3 fails on some negative ones."""
    return mp.besseli(abs(v) if mp.isint(v) else v, x)


besselj, besselk = map(precisely, (mp.besselj, mp.besselk))

CASES = {
    "expit": Case(line, sc.expit, mp.sigmoid),
    "softplus": Case(line, sc.softplus, lambda x: mp.log1p(mp.exp(x))),
    "log1mexp": Case(
        lambda d: (-half_line(d)[0],),
        lambda x: np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
        lambda x: mp.log1p(-mp.exp(x)),
    ),
    "gamma": Case(line, sc.gamma, mp.gamma),
    "gammaln": Case(line, sc.gammaln, lambda x: mp.loggamma(x).real),
    "digamma": Case(line, sc.digamma, mp.digamma),
    "trigamma": Case(line, lambda x: sc.polygamma(1, x), lambda x: mp.polygamma(1, x)),
    "polygamma": Case(lambda d: (d.whole(0, 9), *line(d)), sc.polygamma, mp.polygamma),
    "zeta": Case(lambda d: (1 + d.decades(-3, 1.5), d.decades(-3, 2)), sc.zeta, mp.zeta),
    "erf": Case(line, sc.erf, mp.erf),
    "erfc": Case(line, sc.erfc, mp.erfc),
    "erfcx": Case(line, sc.erfcx, lambda x: mp.exp(x * x) * mp.erfc(x)),
    "erfinv": Case(lambda d: (d.mix(d.unit(), -d.unit()),), sc.erfinv, mp.erfinv),
    "erfcinv": Case(lambda d: (2 * d.unit(),), sc.erfcinv, inverse(mp.erfc, sc.erfcinv)),
    "log_ndtr": Case(line, sc.log_ndtr, exact_log_ndtr),
    "ndtri_exp": Case(
        lambda d: (-d.mix(d.decades(-30, 8), d.even(0, 100)),),
        sc.ndtri_exp,
        inverse(exact_log_ndtr, sc.ndtri_exp),
    ),
    "owens_t": Case(lambda d: (*line(d), d.signed(-4, 3)), sc.owens_t, exact_owens_t),
    "gammainc": Case(gamma_point, sc.gammainc, exact_gammainc),
    "gammaincc": Case(gamma_point, sc.gammaincc, exact_gammaincc),
    "gammaincinv": Case(gamma_level, sc.gammaincinv, inverse(exact_gammainc, sc.gammaincinv)),
    "gammainccinv": Case(gamma_level, sc.gammainccinv, inverse(exact_gammaincc, sc.gammainccinv)),
    "betainc": Case(beta_point, sc.betainc, exact_betainc),
    "betaincinv": Case(
        lambda d: (d.decades(-1.5, 3), d.decades(-1.5, 3), d.unit(-30)),
        sc.betaincinv,
        inverse(exact_betainc, sc.betaincinv),
    ),
    "hyp2f1": Case(gauss_point, sc.hyp2f1, lambda *args: mp.hyp2f1(*args, zeroprec=400)),
    "j0": Case(line, sc.j0, mp.j0),
    "j1": Case(line, sc.j1, mp.j1),
    "y0": Case(half_line, sc.y0, lambda x: mp.bessely(0, x)),
    "y1": Case(half_line, sc.y1, lambda x: mp.bessely(1, x)),
    "jv": Case(order_and_point, sc.jv, besselj),
    "i0": Case(line, sc.i0, lambda x: mp.besseli(0, x)),
    "i1": Case(line, sc.i1, lambda x: mp.besseli(1, x)),
    "i0e": Case(line, sc.i0e, lambda x: mp.besseli(0, x) * mp.exp(-abs(x))),
    "i1e": Case(line, sc.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x))),
    "iv": Case(order_and_point, sc.iv, besseli),
    "ive": Case(order_and_point, sc.ive, lambda v, x: besseli(v, x) * mp.exp(-x)),
    "k0": Case(half_line, sc.k0, lambda x: mp.besselk(0, x)),
    "k1": Case(half_line, sc.k1, lambda x: mp.besselk(1, x)),
    "k0e": Case(half_line, sc.k0e, lambda x: mp.besselk(0, x) * mp.exp(x)),
    "k1e": Case(half_line, sc.k1e, lambda x: mp.besselk(1, x) * mp.exp(x)),
    "kv": Case(order_and_point, sc.kv, besselk),
    "kve": Case(order_and_point, sc.kve, lambda v, x: besselk(v, x) * mp.exp(x)),
    "airy_ai": Case(line, lambda x: sc.airy(x)[0], mp.airyai),
}


def exactly(name, *args):
    """The function by mpmath at each point, rounded to float64."""
    with mp.workdps(60):
        points = ([mp.mpf(float(x)) for x in point] for point in zip(*args))
        return np.array([float(CASES[name].exact(*point)) for point in points])


def exact_slope(name, index, *args):
    """The derivative in one argument, by a central difference in mpmath."""

    def slope(point):
        step = mp.mpf(10) ** -20 * (abs(point[index]) or 1)
        above, below = (
            CASES[name].exact(*point[:index], point[index] + shift, *point[index + 1 :])
            for shift in (step, -step)
        )
        return float((above - below) / (2 * step))

    with mp.workdps(70):
        return np.array([slope([mp.mpf(float(x)) for x in point]) for point in zip(*args)])


def as_float32(args):
    """Rounded samples, without the subnormal numbers that XLA takes for zero."""
    return [np.where(abs(arg) < 1e-37, 0, arg).astype("float32") for arg in args]


def relative_error(actual, expected):
    """Elementwise; zero where both are the same infinity, both NaN, or both about to underflow."""
    limits = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        actual, expected = np.asarray(actual, float), np.asarray(expected, float)
        expected = np.where(abs(expected) > limits.max, expected * np.inf, expected)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        same |= abs(actual - expected) < 1e3 * limits.tiny
        return np.where(same, 0, np.nan_to_num(abs(actual / expected - 1), nan=np.inf))
