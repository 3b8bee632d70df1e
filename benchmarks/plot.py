"""Draw the plot of the performance page from the tables of ``pymc_models.py --json FILE``.

python benchmarks/plot.py FILE docs/images/speed.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

SERIES = {
    "Sampler step, over the stock backend": ("sampler, us", "stock"),
    "Call from Python, over the stock backend": ("call, us", "stock"),
    "Call from Python, over Numba": ("call, us", "numba"),
}


def main(source: str, target: str) -> None:
    tables = json.loads(Path(source).read_text())["tables"]
    models = list(tables["sampler, us"])
    figure, axes = plt.subplots(figsize=(8, 6), layout="constrained")
    for i, (label, (table, peer)) in enumerate(SERIES.items()):
        speedups = np.array(
            [tables[table][m][peer] / tables[table][m]["jaxlinker"] for m in models]
        )
        axes.barh(np.arange(len(models)) + 0.27 * (i - 1), speedups - 1, 0.25, left=1, label=label)
    ticks = [0.5, 1, 2, 5, 10, 20]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(models)), models)
    axes.set_xlabel("jaxlinker's speed-up, log density and gradient")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", frameon=False)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
