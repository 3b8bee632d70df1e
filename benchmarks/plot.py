"""Draw a plot of the performance page, from the --json of another benchmark.

python benchmarks/plot.py FILE... docs/images/NAME.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import LogLocator

PER_DRAW = "for each effective draw, ms"
# For each label, a table and its peer. Those that the file has are drawn.
SERIES = {
    "Effective draws a second, over nutpie's diagonal adaptation": (PER_DRAW, "diagonal"),
    "Effective draws a second, over PyMC's default": (PER_DRAW, "default"),
    "A whole pm.sample with empty caches, over PyMC's default": ("cold, s", "default"),
    "The same with warm caches": ("warm, s", "default"),
    "Sampler step, over the stock backend": ("sampler, us", "stock"),
    "Call from Python, over the stock backend": ("call, us", "stock"),
    "Call from Python, over Numba": ("call, us", "numba"),
}


def main(*files: str) -> None:
    *sources, target = files
    series = {}
    for source in sources:
        tables = json.loads(Path(source).read_text())["tables"]
        for label, (title, peer) in SERIES.items():
            rows = [(m, row) for m, row in tables.get(title, {}).items() if peer in row]
            if rows:
                series[label] = {model: row[peer] / row["jaxlinker"] for model, row in rows}
    models = list(dict.fromkeys(model for speedups in series.values() for model in speedups))
    bars = {model: [label for label in series if model in series[label]] for model in models}
    inches = 0.12 + 0.1 * max(map(len, bars.values()))
    figure, axes = plt.subplots(figsize=(8, 1.2 + inches * len(models)), layout="constrained")
    for label, speedups in series.items():
        heights = np.array([0.8 / len(bars[model]) for model in speedups])
        places = np.array([bars[model].index(label) + 0.5 for model in speedups])
        centres = np.array(list(map(models.index, speedups))) - 0.4 + heights * places
        lengths = np.array(list(speedups.values())) - 1
        axes.barh(centres, lengths, 0.92 * heights, left=1, label=label)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.set_yticks(range(len(models)), models)
    axes.set_ylim(len(models) - 0.4, -0.6)
    axes.set_xlabel("jaxlinker's speed-up")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.legend(loc="outside upper center", frameon=False)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
