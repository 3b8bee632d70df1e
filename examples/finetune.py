"""Fine-tune a PyTorch module with Optax, and copy the result back.

python examples/finetune.py
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
import torch
from torch import nn

import jaxlinker.torch

Batch = tuple[torch.Tensor, torch.Tensor]
State = dict[str, jax.Array]


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return points on two interleaved spirals, and the spiral that each is on."""
    labels, radius = torch.randint(2, (count,)), 0.2 + torch.rand(count)
    angle = 5 * radius + torch.pi * labels
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    return points + 0.03 * torch.randn(count, 2), labels


def accuracy(module: nn.Module, points: torch.Tensor, labels: torch.Tensor) -> float:
    return (module.eval()(points).argmax(1) == labels).float().mean().item()


def finetune(
    module: nn.Module, batches: Sequence[Batch], loss: Callable[..., jax.Array], rate: float
) -> None:
    """Train a module in JAX. `loss` takes the module's results for a batch, and the labels."""
    f = jaxlinker.torch.compile(module.train(), (batches[0][0],))
    # The buffers are what a call changes: batch-norm statistics, and the key for dropout.
    weights, frozen, buffers = jaxlinker.torch.split_state(module, f.state)
    optimizer = optax.adam(rate)

    def objective(weights: State, frozen: State, buffers: State, x: Any, labels: Any) -> Any:
        results, state = f.apply(weights | frozen | buffers, x)
        return loss(results, labels), {name: state[name] for name in buffers}

    @jax.jit
    def step(weights: State, frozen: State, buffers: State, moments: Any, *batch: Any) -> Any:
        differentiate = jax.value_and_grad(objective, has_aux=True)
        (value, buffers), gradients = differentiate(weights, frozen, buffers, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(weights, updates), buffers, moments, value

    moments = optimizer.init(weights)
    for number, (x, labels) in enumerate(batches):
        batch = x.numpy(), labels.numpy()
        weights, buffers, moments, value = step(weights, frozen, buffers, moments, *batch)
        if number % 50 == 0:
            print(f"step {number:3}  loss {value:.3f}")

    jaxlinker.torch.write_state(module, weights | buffers)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main() -> tuple[float, float]:
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(2, 64),
        nn.BatchNorm1d(64),
        nn.ReLU(),
        nn.Dropout(0.05),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 2),
    )
    held_out = spirals(1000)
    before = accuracy(module, *held_out)
    finetune(module, [spirals(128) for _ in range(201)], cross_entropy, 1e-2)
    after = accuracy(module, *held_out)
    print(f"accuracy in PyTorch: {before:.0%} before, {after:.0%} after")
    return before, after


if __name__ == "__main__":
    main()
