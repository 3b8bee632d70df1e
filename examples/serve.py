"""Embed sentences with what `export_embedder.py` wrote. It needs jaxlinker[export] and tokenizers.

Each line of the input is a JSON list of sentences, and is answered by a list of their vectors:

echo '["A cat sleeps.", "It rains."]' | python examples/serve.py FOLDER
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import jaxlinker as jl


def embedder(folder: Path) -> Callable[[list[str]], np.ndarray]:
    """Return a function that gives a row for each sentence."""
    model = jl.load(folder / "model.jlx")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def embed(sentences: list[str]) -> np.ndarray:
        tokens = tokenizer.encode_batch(sentences)
        return np.asarray(model([x.ids for x in tokens], [x.attention_mask for x in tokens]))

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    embed = embedder(parser.parse_args().folder)
    for line in sys.stdin:
        sentences = json.loads(line)
        print(json.dumps(embed(sentences).tolist() if sentences else []), flush=True)


if __name__ == "__main__":
    main()
