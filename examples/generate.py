"""Generate text with a Hugging Face model, with the whole decoding loop in one XLA program.

python examples/generate.py "The capital of France is" [--model NAME] [--temperature 0.8]
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
import transformers

import jaxlinker.torch


def decoder(model: Any, room: int, count: int) -> Callable[..., jax.Array]:
    """Return a function that continues prompts of up to `room` tokens by `count` more."""
    empty = transformers.StaticCache(model.config, max_cache_len=room + count)
    options = {"past_key_values": empty, "logits_to_keep": 1}
    f = jaxlinker.torch.compile(model.eval(), (torch.zeros(1, 1, dtype=torch.int64),), options)
    state = f.state  # Read once: on a CPU, this copies the weights that are stored transposed.

    @jax.jit
    def loop(state: Any, first: Any, key: jax.Array, temperature: float) -> jax.Array:
        def choose(output: Any, key: jax.Array) -> jax.Array:
            return jax.lax.cond(
                temperature > 0,
                lambda: jax.random.categorical(key, output.logits / temperature),
                lambda: output.logits.argmax(-1),
            )

        def step(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            token, cache = carry
            output, _ = f.apply(state, token, past_key_values=cache, logits_to_keep=1)
            token = choose(output, key)
            return (token, output.past_key_values), token[:, 0]

        keys = jax.random.split(key, count)
        token = choose(first, keys[0])
        _, rest = jax.lax.scan(step, (token, first.past_key_values), keys[1:])
        return jnp.concatenate([token, rest.T], axis=1)

    def generate(prompts: torch.Tensor, temperature: float = 0.0, seed: int = 0) -> jax.Array:
        if prompts.shape[1] > room:  # Inside the loop, nothing would notice a full cache.
            raise ValueError(f"the prompt has {prompts.shape[1]} tokens, and room is for {room}")
        return loop(state, f(prompts, **options), jax.random.key(seed), temperature)

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    tokens = decoder(model, prompt.shape[1], options.tokens)(prompt, options.temperature)
    print(options.prompt + tokenizer.decode(tokens[0].tolist()))


if __name__ == "__main__":
    main()
