"""Draw a plot of the performance page, from the --json of catalogue.py or pymc_models.py.

python benchmarks/plot.py FILE docs/images/NAME.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

# For each label, a table and its peer. Those that the file has are drawn.
SERIES = {
    "A whole pm.sample with empty caches, over PyMC's default": ("cold, s", "default"),
    "The same with warm caches": ("warm, s", "default"),
    "Sampler step, over the stock backend": ("sampler, us", "stock"),
    "Call from Python, over the stock backend": ("call, us", "stock"),
    "Call from Python, over Numba": ("call, us", "numba"),
}


def main(source: str, target: str) -> None:
    tables = json.loads(Path(source).read_text())["tables"]
    series = {label: (tables[t], peer) for label, (t, peer) in SERIES.items() if t in tables}
    models = list(next(iter(series.values()))[0])
    figure, axes = plt.subplots(figsize=(8, 1 + 0.42 * len(models)), layout="constrained")
    height = 0.8 / len(series)
    for i, (label, (table, peer)) in enumerate(series.items()):
        speedups = np.array([table[m][peer] / table[m]["jaxlinker"] for m in models])
        rows = np.arange(len(models)) + height * (i - (len(series) - 1) / 2)
        axes.barh(rows, speedups - 1, 0.92 * height, left=1, label=label)
    ticks = [0.5, 1, 2, 5, 10, 20]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(models)), models)
    axes.set_xlabel("jaxlinker's speed-up")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", frameon=False)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
