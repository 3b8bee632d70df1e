"""Greedy decoding: jaxlinker beside eager ``generate`` and ``generate`` with torch.compile.

    python -m benchmarks.torch_generation [--only NAME] [--tokens 30] [--skip-compile]

"backend" is ``generate`` with a static cache and the torch.compile backend, and "loop" is
examples/generate.py. Times are medians of interleaved generations in one process, with the prompt.
Every runner must give eager's tokens.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers as hf

from examples.generate import decoder

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT = "The quickest way to run a graph is"
Runner = Callable[[torch.Tensor], Any]


def generating(model: Any, count: int, backend: str | None = None) -> Runner:
    settings: dict[str, Any] = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    if backend is not None:
        model, settings["cache_implementation"] = copy.copy(model), "static"
        model.forward = torch.compile(model.forward, backend=backend)
    generate = partial(model.generate, do_sample=False, **settings)
    return lambda prompt: generate(prompt, attention_mask=torch.ones_like(prompt))[:, -count:]


RUNNERS: dict[str, Callable[[Any, int], Runner]] = {
    "eager": generating,
    "torch.compile": partial(generating, backend="inductor"),
    "backend": partial(generating, backend="jaxlinker"),
    "loop": lambda model, count: decoder(model, 16, count),
}


def compare(label: str, names: list[str], count: int, rounds: int) -> None:
    torch.compiler.reset()
    model = hf.AutoModelForCausalLM.from_pretrained(MODELS[label], dtype=torch.float32).eval()
    prompt = hf.AutoTokenizer.from_pretrained(MODELS[label])(PROMPT, return_tensors="pt").input_ids
    runners, first, tokens = {}, {}, {}
    for name in names:
        start = time.perf_counter()
        runners[name] = RUNNERS[name](model, count)
        tokens[name] = np.asarray(runners[name](prompt))
        first[name] = time.perf_counter() - start
        np.testing.assert_array_equal(tokens[name], tokens["eager"], err_msg=name)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name, run in runners.items():
            start = time.perf_counter()
            np.asarray(run(prompt))
            samples[name].append(time.perf_counter() - start)
    rates = {name: count / statistics.median(times) for name, times in samples.items()}
    for name, rate in rates.items():
        print(
            f"{label:11} {name:14} {rate:6.1f} tokens/s  {rate / rates['eager']:5.2f}x eager speed"
            f"  first {first[name]:5.1f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--skip-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    names = [name for name in RUNNERS if name != "torch.compile" or not options.skip_compile]
    for label in options.only:
        compare(label, names, options.tokens, options.rounds)


if __name__ == "__main__":
    main()
