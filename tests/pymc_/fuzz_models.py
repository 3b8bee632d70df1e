"""Compare jaxlinker with PyTensor's Python mode on random PyMC models with hard data and points.

Each model has 256 to 3000 rows, so that the tunings of sums and exponentials apply. Its log density
and gradient come from the mode "JAXLINKER", from PyMC's ``get_jaxified_logp``, and from one
`Posterior` as the JAX samplers and nutpie call it, with its data as constants and as arguments.
They must agree with one of two references (the Python linker without rewrites, and with them)
wherever the first gives a finite value or a log density of minus infinity. Other results are
excused if the references are about as far from each other, or if rounding or a kink explains them.
Excuses are counted, and too many are a fault. A seed is one model. To try many::

    python -m tests.pymc_.fuzz_models --seed 100 --count 60
"""

import argparse
import sys
import warnings
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph import Constant, clone_replace
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import graph_inputs

import jaxlinker.pytensor
from jaxlinker.pymc.calls import posterior_of
from jaxlinker.pymc.engines.jax_nuts import JaxEngine
from jaxlinker.pymc.engines.nutpie.adapter import Adapter, RunState
from jaxlinker.pymc.engines.nutpie.code import Code
from jaxlinker.pymc.graphs import ModelGraph

QUERY = RewriteDatabaseQuery(["fast_run"], exclude=["cxx_only", "fusion", "BlasOpt"])
REWRITTEN = Mode("py", QUERY)
TOLERANCE = {"float64": 1e-6, "float32": 5e-3}
# The shares of results that may be excused: of one model, and of a run of 50 or more.
MAX_EXCUSED, MAX_EXCUSED_IN_ALL = 0.25, 0.03


def pick(rng, *options):
    return options[rng.integers(len(options))]


def real(values):
    return np.asarray(values, pytensor.config.floatX)


def covariate(rng, rows, notes):
    """Return a column of data."""
    kind = pick(rng, "plain", "ties", "zeros", "binary", "years", "tiny", "spread", "constant")
    notes.append(kind)
    x = rng.normal(size=rows)
    columns = {
        "plain": x,
        "ties": np.round(x),
        "zeros": x * (rng.random(rows) < 0.1),
        "binary": x > 0,
        "years": 2000 + np.round(5 * x),
        "tiny": x * 1e-12,
        "spread": x * 10 ** rng.uniform(-6, 2, rows),
        "constant": np.ones(rows),
    }
    return real(columns[kind])


def predictor(rng, rows, notes):
    """Return a linear predictor. Its intercept is named "a", and some groups have no rows."""
    kind = pick(rng, "slope", "matrix", "groups", "slopes", "crossed")
    notes.append(kind)
    eta = pm.Normal("a", 0, 10)
    if kind == "slope":
        return eta + pm.Normal("b") * covariate(rng, rows, notes)
    if kind == "matrix":
        design = np.stack([covariate(rng, rows, notes) for _ in range(3)], axis=1)
        return eta + pt.dot(design, pm.Normal("b", shape=3))
    size = pick(rng, 3, 12, 60)
    group = rng.choice(rng.permutation(size)[: max(2, 2 * size // 3)], rows)
    eta = eta + (pm.HalfNormal("tau") * pm.Normal("z", shape=size))[group]
    if kind == "slopes":
        return eta + pm.Normal("b", shape=size)[group] * covariate(rng, rows, notes)
    return eta + pm.Normal("w", shape=4)[rng.integers(-2, 3, rows)] if kind == "crossed" else eta


def outcome(rng, rows, notes):
    """Return real observations."""
    kind = pick(rng, "plain", "ties", "offset", "tiny", "outliers", "zeros")
    notes.append(f"y:{kind}")
    y = rng.normal(size=rows)
    outliers = np.where(rng.random(rows) < 0.01, 1e8, 1) * y
    columns = {"ties": np.round(y), "offset": 1e6 + y, "tiny": 1e-9 * y, "outliers": outliers}
    return real((columns | {"plain": y, "zeros": y * (y > 0)})[kind])


def counts(rng, rows):
    return rng.poisson(pick(rng, 0.05, 3, 1e6), rows) * (rng.random(rows) < 0.7)


def gaussian(rng, rows, eta, notes):
    kind = pick(rng, "scalar", "known", "groups", "log-linear")
    notes.append(f"sigma:{kind}")
    if kind == "known":
        sigma = real(10 ** rng.uniform(-pick(rng, 1, 6), pick(rng, 1, 6), rows))
        return pm.Normal("y", eta, sigma, observed=real(sigma * rng.normal(size=rows)))
    if kind == "groups":
        sigma = pm.HalfNormal("s", shape=5)[rng.integers(4, size=rows)]
    elif kind == "log-linear":
        sigma = pt.exp(pm.Normal("s") * covariate(rng, rows, notes))
    else:
        sigma = pm.HalfNormal("s")
    return pm.Normal("y", eta, sigma, observed=outcome(rng, rows, notes))


def robust(rng, rows, eta, notes):
    y, scale = outcome(rng, rows, notes), pm.HalfNormal("s")
    kind = pick(rng, "StudentT", "Laplace", "Cauchy", "Logistic", "Gumbel", "SkewNormal")
    notes.append(kind)
    if kind == "StudentT":
        return pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), mu=eta, sigma=scale, observed=y)
    if kind == "SkewNormal":
        return pm.SkewNormal("y", alpha=pm.Normal("skew"), mu=eta, sigma=scale, observed=y)
    return getattr(pm, kind)("y", eta, scale, observed=y)


def binary(rng, rows, eta, notes):
    kind = pick(rng, "logit", "probit", "cloglog", "binomial", "beta-binomial")
    notes.append(kind)
    trials = rng.integers(0, 9, rows) if "binomial" in kind else np.ones(rows, int)
    y = rng.binomial(trials, pick(rng, 0, 0.02, 0.5, 1))
    if kind == "binomial":
        return pm.Binomial("y", trials, logit_p=eta, observed=y)
    if kind == "beta-binomial":
        p, kappa = pt.sigmoid(eta), pm.HalfNormal("s", 10)
        return pm.BetaBinomial("y", n=trials, alpha=p * kappa, beta=(1 - p) * kappa, observed=y)
    links = {"logit": pt.sigmoid(eta), "probit": pm.math.invprobit(eta)}
    return pm.Bernoulli("y", links.get(kind, 1 - pt.exp(-pt.exp(eta))), observed=y)


def counted(rng, rows, eta, notes):
    kind = pick(rng, "Poisson", "exposure", "NegativeBinomial", "inflated", "hurdle", "softplus")
    notes.append(kind)
    y, mu = counts(rng, rows), pt.softplus(eta) if kind == "softplus" else pt.exp(eta)
    if kind == "exposure":
        mu = mu * real(np.where(y == 0, rng.integers(2, size=rows), 3))
    if kind == "NegativeBinomial":
        return pm.NegativeBinomial("y", mu=mu, alpha=pm.HalfNormal("s", 10), observed=y)
    if kind in ("inflated", "hurdle"):
        family = pm.ZeroInflatedPoisson if kind == "inflated" else pm.HurdlePoisson
        return family("y", psi=pm.Beta("psi", 2, 2), mu=mu, observed=y)
    return pm.Poisson("y", mu, observed=y)


def positive(rng, rows, eta, notes):
    kind = pick(rng, "Gamma", "LogNormal", "Weibull", "Exponential", "Beta", "Pareto")
    notes.append(kind)
    y, shape = abs(outcome(rng, rows, notes)) + real(1e-20), pm.HalfNormal("s", 3)
    if kind == "Beta":
        p, y = pt.sigmoid(eta), real(np.clip(y / (1 + y), 1e-20, 1 - 1e-6))
        return pm.Beta("y", p * shape, (1 - p) * shape, observed=y)
    arguments = {
        "Gamma": (shape, shape / pt.exp(eta)),
        "LogNormal": (eta, shape),
        "Weibull": (shape, pt.exp(eta)),
        "Exponential": (pt.exp(-eta),),
        "Pareto": (shape, pt.exp(eta)),
    }
    return getattr(pm, kind)("y", *arguments[kind], observed=y)


def ordinal(rng, rows, eta, notes):
    y = rng.choice([0, 1, 3], rows)
    kind = pick(rng, "OrderedLogistic", "OrderedProbit", "softmax")
    notes.append(kind)
    if kind == "softmax":
        logits = eta[:, None] * real([0, 1, -1, 0.5]) + pm.Normal("c", shape=4)
        return pm.Categorical("y", logit_p=logits, observed=y)
    cuts = pt.cumsum(pm.HalfNormal("gaps", shape=3)) - 1
    return getattr(pm, kind)("y", eta=eta, cutpoints=cuts, observed=y, compute_p=False)


def mixture(rng, rows, eta, notes):
    weights = pick(rng, None, None, real([0.5, 0, 0.5]))
    notes.append("free weights" if weights is None else "a zero weight")
    weights = pm.Dirichlet("p", real(np.ones(3))) if weights is None else weights
    means = eta[:, None] + pm.Normal("c", shape=3)
    if rng.random() < 0.4:
        return pm.Mixture("y", weights, pm.Poisson.dist(pt.exp(means)), observed=counts(rng, rows))
    parts = pm.Normal.dist(means, pm.HalfNormal("s", shape=3))
    return pm.Mixture("y", weights, parts, observed=outcome(rng, rows, notes))


def censored(rng, rows, eta, notes):
    kind, scale = pick(rng, "Normal", "Logistic", "Weibull", "Exponential"), pm.HalfNormal("s")
    wrapper = pick(rng, pm.Censored, pm.Censored, pm.Truncated)
    notes += [wrapper.__name__, kind]
    arguments = {"Weibull": (scale, pt.exp(eta)), "Exponential": (pt.exp(-eta),)}
    latent = getattr(pm, kind).dist(*arguments.get(kind, (eta, scale)))
    lower = pick(rng, None, 0.25)
    upper = pick(rng, 2.0, real(rng.choice([1, 2, np.inf], rows)))
    y = real(np.clip(rng.exponential(size=rows) + 1e-3, lower, upper))
    return wrapper("y", latent, lower=lower, upper=upper, observed=y)


def series(rng, rows, eta, notes):
    kind, y = pick(rng, "AR", "walk", "GARCH", "volatility"), outcome(rng, rows, notes)
    notes.append(kind)
    scale, start = pm.HalfNormal("s"), pm.Normal.dist(0, 10)
    if kind == "AR":
        rho = pm.Uniform("rho", -1, 1, shape=3)
        return pm.AR("y", rho, sigma=scale, constant=True, init_dist=start, observed=y)
    if kind == "GARCH":
        alpha, beta = pm.Uniform("alpha"), pm.Uniform("beta")
        return pm.GARCH11("y", scale, alpha, beta * (1 - alpha), real(1), observed=y)
    walk = pm.GaussianRandomWalk("walk", sigma=scale, init_dist=start, shape=rows)
    if kind == "walk":
        return pm.Normal("y", eta + walk, pm.HalfNormal("noise"), observed=y)
    return pm.StudentT("y", nu=5, mu=eta, sigma=pt.exp(walk), observed=y)


NOT_FINITE = np.nan, np.inf


def filled(rng, data, seen, notes, *more):
    """Return data with a filler in the rows that are not seen."""
    filler = pick(rng, 0, -999, *[1e20, 1e30] * (pytensor.config.floatX == "float64"), *more)
    notes.append(f"filler:{filler}")
    return real(np.where(seen, data, filler))


def weighted(rng, rows, eta, notes):
    """A likelihood with weights, which are zero or tiny where the data hold a filler."""
    seen, spread = rng.random(rows) < pick(rng, 0.1, 0.95), rng.uniform(-1, 1, rows)
    weights = {
        "binary": seen,
        "counts": seen * rng.integers(1, 9, rows),
        "tiny": np.where(seen, 1, pick(rng, 1e-30, 1e-300)),
        "huge": 1e12 * seen,
        "spread": seen * 10 ** (6 * spread),
        "signed": seen * (spread + 0.7),
    }
    kind = pick(rng, *weights)
    form = pick(rng, "Normal", "Normal", "residuals", "scaled", "StudentT", "Poisson")
    notes += [f"weights:{kind}", form]
    w, scale = real(weights[kind]), pm.HalfNormal("s")
    y = counts(rng, rows) if form == "Poisson" else outcome(rng, rows, notes)
    y = filled(rng, y, seen, notes)
    if form == "Poisson":
        return pm.Potential("y", w * (y * eta - scale * pt.exp(eta)))
    if rng.random() < 0.5:
        eta = eta + pm.Normal("c") * filled(rng, rng.normal(size=rows), seen, notes)
    terms = {
        "Normal": lambda: w * pm.logp(pm.Normal.dist(eta, scale), y),
        "residuals": lambda: -(w * (y - eta)) * (y - eta) / scale,
        "scaled": lambda: pm.logp(pm.Normal.dist(0, scale), w * (y - eta)),
        "StudentT": lambda: w * pm.logp(pm.StudentT.dist(4, mu=eta, sigma=scale), y),
    }
    return pm.Potential("y", terms[form]())


def masked(rng, rows, eta, notes):
    """A likelihood written by hand, with a switch that hides the rows where it has no value."""
    kind, scale = pick(rng, "missing", "LogNormal", "Gamma"), pm.HalfNormal("s")
    notes.append(kind)
    y, seen = abs(outcome(rng, rows, notes)) + real(1e-20), rng.random(rows) < 0.8
    if kind == "missing":
        density = pm.logp(pm.Normal.dist(eta, scale), filled(rng, y, seen, notes, *NOT_FINITE))
    else:
        arguments = (eta, scale) if kind == "LogNormal" else (scale, pt.exp(-eta))
        density = pm.logp(getattr(pm, kind).dist(*arguments), y * seen)
    return pm.Potential("y", pt.switch(seen, density, 0))


FAMILIES = (
    gaussian,
    masked,
    robust,
    binary,
    counted,
    positive,
    ordinal,
    mixture,
    censored,
    series,
    weighted,
)


def hard_points(rng, model):
    """Yield named points on the unconstrained scale."""
    shapes = {name: value.shape for name, value in model.initial_point(0).items()}
    bounded = [name for name in shapes if name.endswith("__")]

    def point(scale, **fixed):
        drawn = {name: scale * rng.normal(size=shape) for name, shape in shapes.items()}
        return [real(np.full(shapes[name], fixed.get(name, drawn[name]))) for name in shapes]

    yield from ((f"spread {scale}", point(scale)) for scale in (0, 1e-3, 1, 5))
    for a in (8, -8, 40, -40, 800, -800, 1e6):
        yield f"a={a}", point(1e-3, a=a)
    for name in bounded:
        for value in (-30, -12, 12, 30):
            yield f"{name}={value}", point(1e-3, **{name: value})


def flat(value, gradients):
    return np.concatenate([np.ravel(part) for part in (value, *gradients)]).astype("float64")


def compiled(model, mode):
    """Return a function from a point to one vector: the log density, then its gradient."""
    outputs = [model.logp(), model.dlogp()]
    function = model.compile_fn(outputs, inputs=model.value_vars, mode=mode, point_fn=False)

    def evaluate(point):
        value, gradient = function(*point)
        return flat(value, [gradient])

    return evaluate


def second_opinion_of(model):
    """Like `compiled`, with the log density rewritten by itself, as it is for the samplers."""
    options = {"inputs": model.value_vars, "mode": REWRITTEN, "point_fn": False}
    value, gradient = (model.compile_fn(x, **options) for x in (model.logp(), model.dlogp()))
    return lambda point: flat(value(*point), [gradient(*point)])


def as_jax_samplers_do(posterior):
    """Differentiate the function that NumPyro and BlackJAX are given."""
    function = jax.jit(jax.value_and_grad(JaxEngine(posterior).logp()))
    return lambda point: flat(*function(point))


def as_pymc_links_it(model):
    """Differentiate the negated log density of ``get_jaxified_logp``, which is rewritten apart."""
    from pymc.sampling.jax import get_jaxified_logp  # Importing it turns 64 bits on.

    function = jax.jit(jax.value_and_grad(get_jaxified_logp(model, negative_logp=False)))
    return lambda point: -flat(*function(point))


@contextmanager
def as_nutpie_does(posterior):
    """Call the C function that ``pm.sample(backend="jaxlinker")`` hands to nutpie."""
    code, state = Code(posterior, posterior.logp_and_grad), RunState(posterior.layout.size)
    with closing(code.open(1, np.random.default_rng)) as function:
        adapter = Adapter("logp", function, state)

        def evaluate(point):
            _, value, gradient = adapter.logp(flat([], point))
            assert state.is_running, "a check has ended the run"
            return flat(value, [gradient])

        yield evaluate


def with_data_as_arguments(posterior):
    """Return the posterior that the model would have if each long array were a `pm.Data`."""
    constants = [v for v in graph_inputs(posterior.density.outputs) if isinstance(v, Constant)]
    long = [v for v in constants if isinstance(v.data, np.ndarray) and v.data.size >= 256]
    shared = {v: pytensor.shared(v.data, shape=v.type.shape) for v in long}
    density = ModelGraph(posterior.model, clone_replace(posterior.density.outputs, shared))
    data = {**posterior.data, **{v: v.get_value() for v in shared.values()}}
    options = replace(posterior.options, freeze=False)
    return replace(posterior, density=density, data=data, options=options)


def is_nan_in_python_too(posterior, path, point):
    """PyTensor folds constants, so data that are not can turn its own -inf into NaN."""
    graph = posterior.density
    python = pytensor.function(graph.variables, graph.outputs[0], mode="FAST_COMPILE")
    return np.isnan(path(point)[0]) and np.isnan(python(*point))


def agrees(found, expected, tolerance):
    """Compare by entry. A gradient's entries may also err by a small share of the largest."""
    size = np.where(np.isfinite(expected), abs(expected), 0)
    floor = np.r_[1, np.full(len(size) - 1, 1 + tolerance * size[1:].max())]
    return (found == expected) | (abs(found - expected) <= tolerance * (size + floor))


def noise(function, point, tolerance):
    """Return how far rounding, or a kink at the point, may move each entry.

    A tiny step shows the jump at a kink, on one side or the other. Terms that cancel may be rounded
    alike over such a step, so longer ones follow, of which a smooth function's slope is taken out.
    """
    rng, centre, found = np.random.default_rng(0), function(point), []
    for size in (tolerance**2, 7 * tolerance**2, *np.linspace(tolerance, tolerance**0.5 / 3, 12)):
        step = [size * rng.uniform(0.5, 1.5, np.shape(x)) for x in point]
        up, down = (
            function([real(x + sign * h) for x, h in zip(point, step)]) - centre for sign in (1, -1)
        )
        found += [up, down] if size < tolerance else [up + down]
    return np.max(np.abs(found), axis=0)


def fault(found, point, reference, second_opinion, tolerance, tally):
    """Describe the first wrong entry, or return None. `tally` counts the results and excuses."""
    plain = reference(point)
    counts = np.isfinite(plain) & np.isfinite(plain[0])
    counts[0] |= plain[0] == -np.inf
    tally["judged"] += bool(counts.any())
    wrong, excuses = counts & ~agrees(found, plain, tolerance), []
    if wrong.any():
        second = second_opinion()(point)
        wrong &= ~(agrees(found, second, tolerance) | (np.isnan(found) & np.isnan(second)))
    if wrong.any():
        # They may be as far from the truth as from each other, but not much further.
        near = abs(found - plain) <= 10 * abs(second - plain)
        excuses += ["references disagree"] * bool((wrong & near).any())
        wrong &= ~near
    if wrong.any():
        near = abs(found - plain) <= 4 * np.nan_to_num(
            noise(reference, point, tolerance), nan=np.inf
        )
        excuses += ["rounding or a kink"] * bool((wrong & near).any())
        wrong &= ~near
    tally.update(excuses[:1])
    if not wrong.any():
        return None
    i = wrong.argmax()
    return f"{f'gradient {i - 1}' if i else 'logp'} is {found[i]:.9g}, not {plain[i]:.9g}"


def excused(tally):
    """Return the share of the judged results that agree with neither reference, and pass."""
    return (tally.total() - tally["judged"]) / tally["judged"]


def check(seed):
    """Return a description of one model, its faults and its tally. Call `install` first."""
    dtype = "float32" if seed % 7 == 6 else "float64"
    with pytensor.config.change_flags(floatX=dtype), np.errstate(all="ignore"):
        return _check(seed, dtype)


def _check(seed, dtype):
    rng = np.random.default_rng(seed)
    rows, family = pick(rng, 256, 257, 600, 1000, 3000), FAMILIES[seed % len(FAMILIES)]
    rows = min(rows, 257) if family is series else rows  # The reference steps in Python.
    notes = [dtype, f"{rows} rows", family.__name__]
    with pm.Model() as model:
        family(rng, rows, predictor(rng, rows, notes), notes)
    plain, rewritten = compiled(model, "FAST_COMPILE"), cache(lambda: second_opinion_of(model))
    untuned = cache(lambda: compiled(model, get_mode("JAXLINKER").excluding("jaxlinker_tuning")))
    posterior = posterior_of(model, get_mode("JAXLINKER"))
    paths = {
        "mode": compiled(model, "JAXLINKER"),
        "the JAX samplers' path": as_jax_samplers_do(posterior),
        "get_jaxified_logp": as_pymc_links_it(model),
    }
    faults, tally = [], Counter()
    opened = with_data_as_arguments(posterior)
    with (
        as_nutpie_does(posterior) as paths["nutpie's path"],
        as_nutpie_does(opened) as paths["data as arguments"],
    ):
        for label, point in hard_points(rng, model):
            judge = (point, plain, rewritten, TOLERANCE[dtype])
            for name, path in paths.items():
                if found := fault(path(point), *judge, tally):
                    if name == "data as arguments" and is_nan_in_python_too(opened, path, point):
                        continue
                    if name == "mode":
                        also = fault(untuned()(point), *judge, Counter())
                        found += " (untuned too)" if also else " (tunings)"
                    faults.append(f"{name} at {label}: {found}")
    if not tally["judged"] or excused(tally) > MAX_EXCUSED:
        faults.append(f"too few results were judged without excuse: {dict(tally)}")
    return ", ".join(notes), faults, tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=60)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    jaxlinker.pytensor.install()
    passed, total = 0, Counter()
    for seed in range(options.seed, options.seed + options.count):
        try:
            description, faults, tally = check(seed)
            total += tally
            description += f" ({tally.total() - tally['judged']} of {tally['judged']} excused)"
        except Exception as error:
            description, faults = "raised", [f"{type(error).__name__}: {str(error)[:300]}"]
        passed += not faults
        heading = f"{'FAIL' if faults else 'ok'} seed {seed}: {description}"
        more = [f"and {len(faults) - 6} more"] * (len(faults) > 6)
        print(heading, *faults[:6], *more, sep="\n    ", flush=True)
    print(f"{passed}/{options.count}", dict(total))
    return passed != options.count or (passed >= 50 and excused(total) > MAX_EXCUSED_IN_ALL)


if __name__ == "__main__":
    sys.exit(main())
