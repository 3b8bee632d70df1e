"""The functions whose pickles are kept here. Run this under a release to write that release's.

    python tests/released/functions.py RELEASE native|pytensor|torch

Never write a file again: a new release adds others.
"""

import gzip
import io
import pickle
import re
import sys
from pathlib import Path

import numpy as np

import jaxlinker as jl

X = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)
V = np.linspace(-2, 2, 20)


class RowCache:
    __module__ = "tests.released.functions"  # Also when this runs as a script.

    def __init__(self):
        self.rows = X


def native():
    """Return functions by name, each with arguments."""
    x, n, calls = jl.tensor("x", "float32", (None, 3)), jl.scalar("n", "int64"), jl.shared(0, "c")
    total = jl.scan(lambda carry, row: (carry + row, carry), x[0], x)[0]
    outputs = {"eye": x @ jl.eye(n, dtype="float32"), "rest": [x[x > 0], jl.stack([total, x[1]])]}
    padded = jl.function([x], jl.tanh(x).sum(0))
    for rows in range(2, 7):
        padded(np.resize(X, (rows, 3)))
    loaded = jl.load(Path(__file__).parents[1] / "linker/export/format1.jlx")
    return {
        "function": (jl.function([x, n], outputs, updates={calls: calls + 1}), (X, 3)),
        "padded": (padded, (X[:3],)),
        "loaded": (loaded, (X.astype("float64"), 1, 2)),
    }


def pytensor():
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    import jaxlinker.pytensor

    v, i = pt.tensor("v", shape=(20,)), pt.lscalar("i")
    count, rng = pytensor.shared(np.zeros(3), "count"), pytensor.shared(np.random.default_rng(0))
    following, draw = pt.random.normal(rng=rng).owner.outputs
    cov = pt.exp(-((v[:, None] - v) ** 2)) + np.eye(20)
    terms = [
        (pt.softplus(v) + pt.sigmoid(v)).sum(),
        pt.logsumexp(v),
        pt.switch(v > 0, pt.log(v), 0).sum(),
        v[i : i + 3].sum(),
        pm.logp(pm.MvNormal.dist(0, cov), V),
    ]
    outputs = [*terms, pt.grad(terms[2], v), draw]
    options = {"updates": {count: count + 1, rng: following}}
    made = {
        "link": jaxlinker.pytensor.link([v, i], outputs, **options),
        "function": pytensor.function([v, i], outputs, mode="JAXLINKER", **options),
    }
    for function in made.values():
        function(V, 0)  # So that the generator is one that a call has made.
    return {name: (function, (V, 2)) for name, function in made.items()} | _pymc()


def _pymc():
    """A log density whose terms each get an Op from the tunings, and a function that draws."""
    import pymc as pm
    import pytensor.tensor as pt
    from pymc.pytensorf import compile, join_nonshared_inputs

    rows = np.arange(300)
    with pm.Model() as model:
        users, items = pm.Normal("users", shape=(20, 2)), pm.Normal("items", shape=(17, 2))
        scale, means = pm.HalfNormal("scale"), pm.Normal("means", shape=2)
        scores = (users[rows % 20] * items[rows % 17]).sum(1)
        pm.Bernoulli("liked", logit_p=scores, observed=rows % 3 == 0)
        pm.Normal("height", means[rows % 2], scale, observed=np.cos(rows))
        mixture = pm.NormalMixture("mixture", [0.3, 0.7], means, scale, observed=np.sin(rows))
        cov = pt.exp(-((V[:, None] - V) ** 2) / scale) + np.eye(20)
        curve = pm.MvNormal("curve", np.zeros(20), cov, observed=np.sin(V))
    # PyTensor cannot pickle the gradients of the last two, whose Ops then hold closures.
    logps = [model.logp(), model.logp(model.basic_RVs[:-2])]
    (logp, part), flat = join_nonshared_inputs(model.initial_point(), logps, model.value_vars)
    density = compile([flat], [logp, pt.grad(part, flat)], mode="JAXLINKER")
    draws = compile([], [scale, mixture[:5], curve], mode="JAXLINKER", random_seed=0)
    return {"density": (density, (np.linspace(-1, 1, 77),)), "draws": (draws, ())}


def torch():
    import torch
    from torch import nn

    import jaxlinker.torch

    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout(), nn.GELU())
    images, convolutions = np.ones((1, 16, 4, 4), "float32"), nn.Conv2d(16, 16, 3)
    rows = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(nn.Flatten(0), (torch.tensor(X),), dynamic_shapes=rows)
    layers = nn.Sequential(nn.Linear(3, 2), nn.Softmax(0))
    resized = jaxlinker.torch.compile(layers, (np.resize(X, (2, 2, 3)),))
    for length in range(3, 7):
        resized(np.resize(X, (length, 2, 3)))
    return {
        "a new size in a range": (resized, (np.resize(X, (9, 2, 3)),)),
        "a new axis that varies": (resized, (np.resize(X, (5, 4, 3)),)),
        "cache": (jaxlinker.torch.compile(nn.Identity(), (RowCache(),)), (RowCache(),)),
        "module": (jaxlinker.torch.compile(dense, (X,)), (X[:3],)),
        "convolutions": (jaxlinker.torch.compile(convolutions, (images,)), (images,)),
        "program": (jaxlinker.torch.compile(program), (X[:2],)),
        "function": (jaxlinker.torch.compile(torch.as_strided, (X, (2,), (3,))), (X, (2,), (3,))),
    }


def results(function, arguments):
    """Return what two calls give, which shows how the state moves on."""
    import jax

    return [[np.array(y) for y in jax.tree.leaves(function(*arguments))] for _ in range(2)]


class WithoutFolders(pickle._Pickler):
    """Nodes remember the lines that built them. The folders of those are no one's business."""

    def save(self, value, *rest):
        is_path = isinstance(value, str) and value.startswith("/")
        super().save(re.sub(r"^\S*/", "", value) if is_path else value, *rest)


def dumps(function):
    WithoutFolders(file := io.BytesIO()).dump(function)
    return file.getvalue()


if __name__ == "__main__":
    release, kind = sys.argv[1:]
    sys.modules[RowCache.__module__] = sys.modules[__name__]
    cases = {
        name: (dumps(function), arguments, results(function, arguments))
        for name, (function, arguments) in globals()[kind]().items()
    }
    with gzip.open(Path(__file__).with_name(f"{release}-{kind}.pickle.gz"), "xb") as file:
        pickle.dump(cases, file)
