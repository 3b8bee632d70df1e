"""Training steps: jaxlinker beside eager PyTorch and torch.compile.

    python benchmarks/torch_training.py [--wider] [--only NAME] [--batch 32] [--skip-compile]

A step is the forward pass in training mode, the cross entropy, its gradient and an update by SGD.
jaxlinker's is ``jax.jit`` around ``jax.grad`` of ``f.apply``, and the backend's is PyTorch's own
loop on a compiled module. Times are medians of interleaved steps in one process. Each follows an
untimed step of the same runner, as in a real loop, so that no other's threads are still spinning.
The error is that of the loss after two updates, relative to eager's. It is not small with dropout,
whose draws differ, or in a deep network of batch norms, which magnifies rounding.

``--wider`` takes Hugging Face's architectures with random weights, at a quarter of the batch.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import jaxlinker.torch

RATE, CLASSES = 0.01, 10
Step = Callable[[], float]


def layer(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def classifier(width: int, *body: nn.Module) -> nn.Module:
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def cnn(batch: int) -> tuple[nn.Module, torch.Tensor]:
    body = [layer(3, 32, 3), layer(32, 32, 3), nn.MaxPool2d(2), layer(32, 64, 3)]
    body += [layer(64, 128, 3, 2), layer(128, 128, 3)]
    return classifier(128, *body), torch.randn(batch, 3, 32, 32)


def depthwise_cnn(batch: int) -> tuple[nn.Module, torch.Tensor]:
    body = [layer(3, 32, 3)]
    for inputs, outputs, stride in [(32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)]:
        body += [layer(inputs, inputs, 3, stride, groups=inputs), layer(inputs, outputs, 1)]
    return classifier(128, *body), torch.randn(batch, 3, 32, 32)


def transformer(batch: int) -> tuple[nn.Module, torch.Tensor]:
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2)]
    head = nn.Flatten(), nn.Linear(64 * 128, CLASSES)
    return nn.Sequential(nn.Embedding(1000, 128), *blocks, *head), torch.randint(1000, (batch, 64))


MODELS = {"cnn": cnn, "depthwise": depthwise_cnn, "transformer": transformer}


def pictures(config: Any, batch: int) -> tuple[nn.Module, torch.Tensor]:
    model = hf.AutoModelForImageClassification.from_config(config(num_labels=CLASSES))
    return model.train(), torch.randn(batch // 4, 3, 128, 128)


def minilm(batch: int) -> tuple[nn.Module, torch.Tensor]:
    widths = {"hidden_size": 384, "intermediate_size": 1536}
    config = hf.BertConfig(num_hidden_layers=6, num_labels=CLASSES, **widths)
    return hf.BertForSequenceClassification(config).train(), torch.randint(1000, (batch // 4, 128))


WIDER = {
    "resnet50": partial(pictures, hf.ResNetConfig),
    "mobilenet_v2": partial(pictures, hf.MobileNetV2Config),
    "convnext_tiny": partial(pictures, hf.ConvNextConfig),
    "minilm": minilm,
}


class Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        output = self.model(x)
        return F.cross_entropy(getattr(output, "logits", output), labels)


def torch_step(module: Any, args: tuple[torch.Tensor, ...]) -> Step:
    optimizer = torch.optim.SGD(module.parameters(), RATE)

    def step() -> float:
        optimizer.zero_grad()
        loss = module(*args)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def jax_step(module: nn.Module, args: tuple[torch.Tensor, ...]) -> Step:
    f = jaxlinker.torch.compile(module, args)
    state, names = dict(f.state), [name for name, _ in module.named_parameters()]

    @jax.jit
    def update(state: dict[str, Any], *data: Any) -> tuple[Any, dict[str, Any]]:
        gradient = jax.value_and_grad(lambda moving: f.apply(state | moving, *data), has_aux=True)
        (loss, new), slopes = gradient({name: state[name] for name in names})
        return loss, new | {name: state[name] - RATE * slopes[name] for name in names}

    def step() -> float:
        nonlocal state
        loss, state = jax.block_until_ready(update(state, *(x.numpy() for x in args)))
        return float(loss)

    return step


RUNNERS: dict[str, Callable[..., Step]] = {
    "eager": torch_step,
    "torch.compile": lambda module, args: torch_step(torch.compile(module, dynamic=False), args),
    "backend": lambda module, args: torch_step(torch.compile(module, backend="jaxlinker"), args),
    "jaxlinker": jax_step,
}


def compare(label: str, runners: list[str], options: argparse.Namespace) -> dict[str, float]:
    """Print a row for each runner, and return their speeds over eager PyTorch's."""
    clock = time.process_time if options.cpu_time else time.perf_counter
    torch.manual_seed(0)
    torch.compiler.reset()
    model, x = (MODELS | WIDER)[label](options.batch)
    args = x, torch.randint(CLASSES, (len(x),))
    steps, first, losses = {}, {}, {}
    for name in runners:
        start = clock()
        steps[name] = RUNNERS[name](Loss(copy.deepcopy(model)), args)
        steps[name]()
        first[name] = clock() - start
        losses[name] = [steps[name](), steps[name]()][-1]
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(options.rounds):
        for name, step in steps.items():
            step()
            start = clock()
            step()
            samples[name].append(clock() - start)
    medians = {name: statistics.median(values) for name, values in samples.items()}
    speeds = {name: medians["eager"] / median for name, median in medians.items()}
    for name in runners:
        error = abs(losses[name] / losses["eager"] - 1)
        print(
            f"{label:14} {name:14} {1e3 * medians[name]:8.1f} ms  {speeds[name]:5.2f}x eager speed"
            f"  first step {first[name]:5.1f} s  error {error:.0e}",
            flush=True,
        )
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=[*MODELS, *WIDER])
    parser.add_argument("--wider", action="store_true")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--skip-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    runners = [name for name in RUNNERS if name != "torch.compile" or not options.skip_compile]
    print(f"torch {torch.__version__}, jax {jax.__version__}, {torch.get_num_threads()} threads")
    labels = options.only or (WIDER if options.wider else MODELS)
    rows = [compare(label, runners, options) for label in labels]
    for name in runners[1:]:
        mean = statistics.geometric_mean(row[name] for row in rows)
        print(f"{'geometric mean':14} {name:14} {mean:18.2f}x eager speed")


if __name__ == "__main__":
    main()
