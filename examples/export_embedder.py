"""Export a sentence embedder for `serve.py`, which needs no PyTorch.

python examples/export_embedder.py FOLDER [--model NAME]
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import jaxlinker.torch


class Embedder(torch.nn.Module):
    """The mean of an encoder's outputs over each sentence, scaled to length 1."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return torch.nn.functional.normalize(mean, dim=-1)


def export(encoder: Any, tokenizer: Any, folder: Path) -> None:
    """Write model.jlx, for any number of sentences of any length, and tokenizer.json."""
    tokens = tokenizer(["An example.", "And a longer example."], padding=True, return_tensors="pt")
    example, axes = (tokens.input_ids, tokens.attention_mask), {0: "batch", 1: "length"}
    f = jaxlinker.torch.compile(Embedder(encoder).eval(), example)
    folder.mkdir(parents=True, exist_ok=True)
    f.export(folder / "model.jlx", *example, symbolic_axes={0: axes, 1: axes})

    plain = tokenizer.backend_tokenizer
    plain.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    plain.enable_truncation(min(tokenizer.model_max_length, encoder.config.max_position_embeddings))
    plain.save(str(folder / "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    options = parser.parse_args()
    encoder = transformers.AutoModel.from_pretrained(options.model, dtype=torch.float32)
    export(encoder, transformers.AutoTokenizer.from_pretrained(options.model), options.folder)


if __name__ == "__main__":
    main()
