"""Embedding padded batches with MiniLM: in a first process, after a restart, and once warm.

Each process runs the batches twice. The first pass includes `compile`, and the second is warm.
The peers run in the same way, each with a disk cache of its own that starts empty.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch
from transformers import AutoModel

import jaxlinker.torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WAYS = ["eager", "jaxlinker", "jaxlinker, declared axes", "torch.compile"]


def batches(seed: int) -> Iterator[dict[str, torch.Tensor]]:
    """Return 31 batches of up to 8 sentences, each padded to its longest."""
    generator = torch.Generator().manual_seed(seed)
    lengths = (torch.randn(244, generator=generator) * 0.5 + 2.5).exp().long().clamp(4, 256)
    for part in lengths.split(8):
        mask = (torch.arange(part.max()) < part[:, None]).long()
        ids = torch.randint(1000, 30000, mask.shape, generator=generator) * mask
        yield {"input_ids": ids, "attention_mask": mask}


def passes(way: str, seed: int) -> list[list[float]]:
    """Return the processor time and the wall time of each pass."""
    model, data = AutoModel.from_pretrained(MODEL).eval(), list(batches(seed))
    axes = dict.fromkeys(data[0], {0: "batch", 1: "length"}) if "declared" in way else None
    function, times = None, []
    for _ in range(2):
        started = time.process_time(), time.perf_counter()
        if function is None and way.startswith("jaxlinker"):
            options = {"symbolic_axes": axes} if axes else {}
            function = jaxlinker.torch.compile(model, (), data[0], **options)
        elif function is None:
            function = model if way == "eager" else torch.compile(model)
        with torch.no_grad():
            for batch in data:
                function(**batch)
        times.append([time.process_time() - started[0], time.perf_counter() - started[1]])
    return times


def in_new_process(way: str, seed: int, folder: str) -> list[list[float]]:
    caches = {
        "JAXLINKER_CACHE_DIR": f"{folder}/ours",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/theirs",
    }
    command = [sys.executable, __file__, "--child", way, "--seed", str(seed)]
    printed = subprocess.check_output(command, env=os.environ | caches, text=True)
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(passes(options.child, options.seed)))
        return
    print("Seconds of processor time (wall time)")
    print("| | First process | Restart | Restart, other sentences | Warm | Restart over warm |")
    for way in options.ways:
        with tempfile.TemporaryDirectory() as folder:
            seeds = options.seed, options.seed, options.seed + 1
            first, again, other = [in_new_process(way, seed, folder) for seed in seeds]
        cells = [f"{a:.1f} ({b:.1f})" for a, b in (first[0], again[0], other[0], again[1])]
        print(f"| {way} | {' | '.join(cells)} | {again[0][0] / again[1][0]:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
