"""Fine-tune a PyTorch module with Optax, and copy the result back.

python examples/finetune.py
"""

from typing import Any

import jax
import optax
import torch
from torch import nn

import jaxlinker.torch


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return points on two interleaved spirals, and the spiral that each is on."""
    labels, radius = torch.randint(2, (count,)), 0.2 + torch.rand(count)
    angle = 5 * radius + torch.pi * labels
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    return points + 0.03 * torch.randn(count, 2), labels


def accuracy(module: nn.Module, points: torch.Tensor, labels: torch.Tensor) -> float:
    return (module.eval()(points).argmax(1) == labels).float().mean().item()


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

    f = jaxlinker.torch.compile(module.train(), (spirals(128)[0],))
    # The rest of the state is batch-norm statistics and the key for dropout.
    rest = f.state
    weights = {name: rest.pop(name) for name, _ in module.named_parameters()}
    optimizer = optax.adam(1e-2)

    def loss(weights: Any, rest: Any, points: Any, labels: Any) -> tuple[jax.Array, Any]:
        logits, state = f.apply(weights | rest, points)
        value = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return value, {name: state[name] for name in rest}

    @jax.jit
    def step(weights: Any, rest: Any, moments: Any, *batch: Any) -> tuple[Any, ...]:
        (value, rest), gradients = jax.value_and_grad(loss, has_aux=True)(weights, rest, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(weights, updates), rest, moments, value

    moments = optimizer.init(weights)
    for number in range(201):
        points, labels = spirals(128)
        weights, rest, moments, value = step(weights, rest, moments, points.numpy(), labels.numpy())
        if number % 50 == 0:
            print(f"step {number:3}  loss {value:.3f}")

    state = weights | rest
    module.load_state_dict({name: torch.from_dlpack(state[name]) for name in module.state_dict()})
    after = accuracy(module, *held_out)
    print(f"accuracy in PyTorch: {before:.0%} before, {after:.0%} after")
    return before, after


if __name__ == "__main__":
    main()
