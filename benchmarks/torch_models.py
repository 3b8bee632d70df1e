"""Inference on real models: jaxlinker beside eager PyTorch and torch.compile.

    python benchmarks/torch_models.py [--device cuda] [--random-weights] [--only NAME] [--wider]

Times are medians of interleaved calls in one process. Memory is measured in a fresh process for
each model and runner, all with the same libraries loaded. On the CPU "peak" is the resident set
over the whole run, loading and compiling included, and "calls" is its peak during the calls, once
only the runner holds the weights. On a GPU both are the allocator's peak.
"""

import argparse
import ctypes
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# JAX would otherwise take three quarters of the GPU that it shares with PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import torch
import transformers as hf

import jaxlinker.torch

MINILM = (
    "AutoModel",
    "sentence-transformers/all-MiniLM-L6-v2",
    hf.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    ),
)
GPT2 = "AutoModelForCausalLM", "distilbert/distilgpt2", hf.GPT2Config(n_layer=6)
RESNET = "AutoModelForImageClassification", "microsoft/resnet-50", hf.ResNetConfig(num_labels=1000)
WORKLOADS = {
    "minilm 1x128": (MINILM, (1, 128)),
    "minilm 8x128": (MINILM, (8, 128)),
    "distilgpt2 1x64": (GPT2, (1, 64)),
    "resnet50 1x224": (RESNET, (1, 3, 224, 224)),
}
# No tuning was developed on these.
WIDER = {
    f"{label} {'x'.join(map(str, shape[:: len(shape) - 1]))}": (("AutoModel", name, config), shape)
    for label, name, config, shape in [
        ("roberta", "FacebookAI/roberta-base", hf.RobertaConfig(), (1, 128)),
        ("mpnet", "sentence-transformers/all-mpnet-base-v2", hf.MPNetConfig(), (8, 64)),
        ("vit", "google/vit-base-patch16-224", hf.ViTConfig(), (1, 3, 224, 224)),
        ("dinov2", "facebook/dinov2-small", hf.Dinov2Config(), (4, 3, 224, 224)),
    ]
}
RUNNERS: dict[str, Callable[..., Any]] = {
    "eager": lambda module, args: module,
    "torch.compile": lambda module, args: torch.compile(module, dynamic=False),
    "jaxlinker": jaxlinker.torch.compile,
}


class FirstOutput(torch.nn.Module):
    """A model as a function of its inputs, which returns the logits or the hidden states."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if mask is None:
            return self.model(x)[0]
        return self.model(x, attention_mask=mask, use_cache=False)[0]


def build(label: str, options: argparse.Namespace) -> tuple[torch.nn.Module, tuple[Any, ...]]:
    (kind, name, config), shape = (WORKLOADS | WIDER)[label]
    torch.manual_seed(0)
    if options.random_weights:
        model = getattr(hf, kind).from_config(config)
    else:
        model = getattr(hf, kind).from_pretrained(name, dtype=torch.float32)
    if len(shape) == 2:
        visible = torch.arange(shape[1]) < shape[1] * 3 // 4
        args = [torch.randint(1000, 20000, shape), visible.long().repeat(shape[0], 1)]
    else:
        args = [torch.randn(shape)]
    return FirstOutput(model).eval().to(options.device), tuple(x.to(options.device) for x in args)


def call(runner: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    with torch.no_grad():
        result = jax.block_until_ready(runner(*args))
    if args[0].is_cuda:
        torch.cuda.synchronize()
    return result


def compare_times(label: str, options: argparse.Namespace) -> dict[str, float]:
    """Print a row for each runner, and return their speeds over eager PyTorch's."""
    clock = time.process_time if options.cpu_time else time.perf_counter
    module, args = build(label, options)
    expected = call(module, args).cpu().numpy()
    runners, first, errors = {}, {}, {}
    for name in options.runners:
        start = clock()
        runners[name] = RUNNERS[name](module, args)
        result = call(runners[name], args)
        first[name] = clock() - start
        found = np.asarray(result.cpu() if isinstance(result, torch.Tensor) else result)
        errors[name] = np.abs(found - expected).max() / np.abs(expected).max()
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(options.rounds):
        for name, runner in runners.items():
            start = clock()
            call(runner, args)
            samples[name].append(clock() - start)
    medians = {name: statistics.median(values) for name, values in samples.items()}
    speeds = {name: medians["eager"] / median for name, median in medians.items()}
    for name in runners:
        print(
            f"{label:16} {name:14} {1e3 * medians[name]:8.2f} ms  {speeds[name]:5.2f}x eager speed"
            f"  first call {first[name]:5.1f} s  relative error {errors[name]:.0e}",
            flush=True,
        )
    return speeds


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_memory(label: str, name: str, options: argparse.Namespace) -> dict[str, int]:
    """Return this process's peaks in bytes, for one runner."""
    jax.block_until_ready(jax.numpy.zeros(1) + 1)
    module, args = build(label, options)
    runner = RUNNERS[name](module, args)
    del module
    gc.collect()
    call(runner, args)
    if options.device == "cuda":
        on_gpu = torch.cuda.max_memory_allocated()
        if name == "jaxlinker":
            on_gpu = jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
        return {"peak": on_gpu, "calls": on_gpu}
    peak = resident("VmHWM")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts a new high-water mark.
    for _ in range(3):
        call(runner, args)
    return {"peak": max(peak, resident("VmHWM")), "calls": resident("VmHWM")}


def compare_memory(label: str, options: argparse.Namespace) -> None:
    found = {}
    for name in options.runners:
        command = [sys.executable, *sys.argv, "--child", label, name]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout
        found[name] = json.loads(output.splitlines()[-1])
        columns = (
            f"{kind} {size / 2**20:6.0f} MiB {size / found['eager'][kind]:5.2f}x eager"
            for kind, size in found[name].items()
        )
        print(f"{label:16} {name:14} {'   '.join(columns)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--only", default="", help="a part of the models' names")
    parser.add_argument("--wider", action="store_true", help="four other models instead")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    skippable = ["time", "memory", "torch.compile"]
    parser.add_argument("--skip", nargs="+", choices=skippable, default=[])
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.runners = [name for name in RUNNERS if name not in options.skip]
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if options.child:
        print(json.dumps(measure_memory(*options.child, options)))
        return
    print(f"torch {torch.__version__} on {options.device}, jax {jax.__version__} on", end=" ")
    print(jax.devices()[0].device_kind, flush=True)
    labels = [label for label in (WIDER if options.wider else WORKLOADS) if options.only in label]
    if "time" not in options.skip:
        rows = [compare_times(label, options) for label in labels]
        for name in options.runners[1:]:
            mean = statistics.geometric_mean(row[name] for row in rows)
            print(f"{'geometric mean':16} {name:14} {mean:18.2f}x eager speed")
    if "memory" not in options.skip:
        for label in labels:
            compare_memory(label, options)


if __name__ == "__main__":
    main()
