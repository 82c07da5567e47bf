"""Time a frozen encoder against stock `transformers`, from strings to float16 states in host memory.

    python -m benchmarks.encoder_speed CORPORA [--corpus mr] [--encoder FacebookAI/roberta-base]

The baseline encodes length-sorted batches, with the batch size that is fastest on a subsample. It runs at
this library's depth and with all layers. Texts that exceed one window are excluded, so that both sides
encode the same subwords. Only this library also tokenizes into words and pools the subword states.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks.corpora import read_corpus
from pyg_textgnn.pretrained.encoder import Encoder
from pyg_textgnn.text import Tokenizer

BATCH_SIZES = (4, 16, 32, 64)


@torch.inference_mode()
def encode_with_transformers(
    model: Any, tokenizer: Any, batch_size: int, texts: list[str]
) -> list[np.ndarray]:
    """Return the last hidden states of each length-sorted batch."""
    ids = sorted(tokenizer(texts).input_ids, key=len)
    batches = (
        tokenizer.pad({"input_ids": ids[start : start + batch_size]}, return_tensors="pt")
        for start in range(0, len(ids), batch_size)
    )
    return [model(**batch).last_hidden_state.half().numpy() for batch in batches]


def measure_seconds(function: Callable[[list[str]], object], texts: list[str]) -> float:
    """Time one call: CPU time with one thread, which other processes disturb less, and else wall time."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    function(texts)
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--corpus", default="mr")
    parser.add_argument("--encoder", default="FacebookAI/roberta-base")
    parser.add_argument("--documents", type=int, default=512)
    parser.add_argument("--precision", choices=("auto", "fp32"), default="auto", help="of this library")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch-size", type=int, help="the baseline's batch size (default: the fastest)")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    encoder = Encoder(args.encoder, layers="auto")
    encoder.allows_int16 = args.precision == "auto"
    tokenizer = AutoTokenizer.from_pretrained(args.encoder)
    texts = list(read_corpus(args.corpora, args.corpus).train.texts)
    random.Random(0).shuffle(texts)
    texts = [text for text in texts if len(tokenizer.tokenize(text)) <= encoder.window_size][: args.documents]

    depth = encoder.model.config.num_hidden_layers
    options = {"dtype": torch.float32}
    truncated = AutoModel.from_pretrained(args.encoder, num_hidden_layers=depth, **options).eval()
    full = AutoModel.from_pretrained(args.encoder, **options).eval()
    # Consecutive lengths, so that the subsample has as little padding as the complete run.
    subsample = sorted(texts, key=lambda text: len(tokenizer.tokenize(text)))[len(texts) // 2 :][:128]
    batch_size = args.batch_size or min(
        BATCH_SIZES,
        key=lambda size: measure_seconds(
            partial(encode_with_transformers, truncated, tokenizer, size), subsample
        ),
    )
    functions: dict[str, Callable[[list[str]], object]] = {
        f"pyg_textgnn, {depth} layers": lambda texts: encoder.compute_states(Tokenizer().encode(texts)),
        f"transformers, {depth} layers": partial(encode_with_transformers, truncated, tokenizer, batch_size),
        "transformers, all layers": partial(encode_with_transformers, full, tokenizer, batch_size),
    }
    for function in functions.values():
        function(texts[:4])  # Warm-up.
    rounds = [
        [measure_seconds(function, texts) for function in functions.values()] for _ in range(args.rounds)
    ]

    print(f"{args.encoder}, {len(texts)} documents of {args.corpus}, baseline batch size {batch_size}")
    seconds = np.median(rounds, axis=0)
    for name, value in zip(functions, seconds, strict=True):
        print(f"{name:<28}{len(texts) / value:8.1f} documents/s{value / seconds[0]:8.2f}x pyg_textgnn's time")


if __name__ == "__main__":
    main()
