"""Greedy decoding: jaxlinker beside eager ``generate`` and ``generate`` with torch.compile.

    python -m benchmarks.torch_generation [--only NAME] [--tokens 30] [--skip-compile]
    python -m benchmarks.torch_generation --shapes [--only t5] [--tokens 30] [--skip-compile]

"backend" is ``generate`` with a static cache and the torch.compile backend, and "loop" is
examples/generate.py. Times are medians of interleaved generations in one process, with the prompt.
Every runner must give eager's tokens.

``--shapes`` gives ``generate``, with its growing cache, one new batch shape after another. It times
the first and the second run of each, and counts XLA's compilations.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.monitoring
import numpy as np
import torch
import transformers as hf

from examples.generate import decoder

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SEQUENCE_TO_SEQUENCE = {"t5": "google-t5/t5-small"}
SHAPES = [(4, 12), (3, 19), (5, 9), (2, 27), (8, 15), (4, 40), (6, 22)]
PROMPT = "The quickest way to run a graph is"
Runner = Callable[[torch.Tensor], Any]


def generating(model: Any, count: int, backend: str | None = None, static: bool = True) -> Runner:
    settings: dict[str, Any] = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    if backend is not None:
        model, settings["cache_implementation"] = copy.copy(model), "static" if static else None
        model.forward = torch.compile(model.forward, backend=backend)
    generate = partial(model.generate, do_sample=False, **settings)
    return lambda prompt: generate(prompt, attention_mask=torch.ones_like(prompt))[:, -count:]


RUNNERS: dict[str, Callable[[Any, int], Runner]] = {
    "eager": generating,
    "torch.compile": partial(generating, backend="inductor"),
    "backend": partial(generating, backend="jaxlinker"),
    "loop": lambda model, count: decoder(model, 16, count),
}


def load(label: str) -> Any:
    kind = hf.AutoModelForCausalLM if label in MODELS else hf.AutoModelForSeq2SeqLM
    return kind.from_pretrained((MODELS | SEQUENCE_TO_SEQUENCE)[label], dtype=torch.float32).eval()


def compare_shapes(label: str, backends: list[str], count: int) -> None:
    model, events = load(label), []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    eager = generating(model, count)
    for backend in backends:
        torch.compiler.reset()
        torch.manual_seed(0)
        compiled = generating(model, count, backend, static=False)
        for shape in SHAPES:
            prompt, seconds, tokens = torch.randint(3, 1000, shape), [], []
            events.clear()
            for run in (compiled, compiled, eager):
                start = time.perf_counter()
                tokens.append(run(prompt))
                seconds.append(time.perf_counter() - start)
            np.testing.assert_array_equal(tokens[0], tokens[2], err_msg=backend)
            print(
                f"{label:11} {backend:10} {shape!s:8} first {seconds[0]:5.1f} s"
                f"  then {seconds[2] / seconds[1]:5.2f}x eager speed"
                f"  {sum('backend_compile' in name for name in events):3} XLA compilations",
                flush=True,
            )


def compare(label: str, names: list[str], count: int, rounds: int) -> None:
    torch.compiler.reset()
    model = load(label)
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
    parser.add_argument("--only", nargs="+", choices=[*MODELS, *SEQUENCE_TO_SEQUENCE])
    parser.add_argument("--shapes", action="store_true", help="new batch shapes, one by one")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--skip-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    if options.shapes:
        backends = ["jaxlinker"] if options.skip_compile else ["jaxlinker", "inductor"]
        for label in options.only or SEQUENCE_TO_SEQUENCE:
            compare_shapes(label, backends, options.tokens)
        return
    if set(options.only or ()) - MODELS.keys():
        parser.error(f"{', '.join(SEQUENCE_TO_SEQUENCE)} needs --shapes")
    names = [name for name in RUNNERS if name != "torch.compile" or not options.skip_compile]
    for label in options.only or MODELS:
        compare(label, names, options.tokens, options.rounds)


if __name__ == "__main__":
    main()
