"""Time `HAN` against a padded, packed `nn.GRU` implementation with the same weights and batches.

Each timing starts from token ids in CPU memory, so it includes padding or building the packing indices.

    python -m benchmarks.han_speed CORPORA [--corpus imdb] [--trainable]
"""

import argparse
import copy
import gzip
import json
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.padded_han import forward_padded
from pyg_textgnn.nn.han import HAN
from pyg_textgnn.nn.sentence_batch import SentenceBatch

Batch = tuple[Tensor, Tensor, Tensor]  # Token ids, sentence lengths, sentence counts.
Forward = Callable[[HAN, Tensor, Tensor, Tensor], Tensor]


def read_batches(path: Path, count: int, size: int) -> list[Batch]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in random.Random(0).sample(list(file), count * size)]
    ids: dict[str, int] = defaultdict(lambda: len(ids))
    documents = [
        [re.findall(r"\w+|\S", sentence) for sentence in re.split(r"(?<=[.!?])\s+", text.lower().strip())]
        for text in texts
    ]
    batches = []
    for start in range(0, len(documents), size):
        batch_documents = documents[start : start + size]
        sentences = [sentence for document in batch_documents for sentence in document]
        x = torch.tensor([ids[word] for sentence in sentences for word in sentence])
        batches.append(
            (x, torch.tensor(list(map(len, sentences))), torch.tensor(list(map(len, batch_documents))))
        )
    return batches


def forward_flat(model: HAN, x: Tensor, lengths: Tensor, counts: Tensor) -> Tensor:
    return model(SentenceBatch.build(x, lengths, counts))


IMPLEMENTATIONS: dict[str, Forward] = {
    "pyg_textgnn": forward_flat,
    "padded nn.GRU": forward_padded,
    **{
        f"padded nn.GRU, {n} sentences per call": partial(forward_padded, group_size=n) for n in (32, 64, 128)
    },
}


def make_step(forward: Forward, model: HAN, training: bool) -> Callable[[Batch], None]:
    model = copy.deepcopy(model).train(training)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(batch: Batch) -> None:
        with torch.inference_mode(not training):
            logits = forward(model, *batch)
        if training:
            optimizer.zero_grad()
            F.cross_entropy(logits, torch.arange(len(logits)) % 2).backward()
            optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", type=Path, help="a directory with CORPUS/train.jsonl.gz")
    parser.add_argument("--corpus", default="imdb")
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--trainable", action="store_true", help="train the embeddings too")
    args = parser.parse_args()

    batches = read_batches(args.corpora / args.corpus / "train.jsonl.gz", args.batches, args.batch_size)
    tokens = torch.cat([x for x, _, _ in batches])
    torch.manual_seed(0)
    embedding_weight = 0.4 * torch.randn(int(tokens.max()) + 1, 300)
    model = HAN(
        torch.nn.Embedding.from_pretrained(embedding_weight, freeze=not args.trainable), out_channels=2
    ).eval()
    with torch.inference_mode():
        for forward in IMPLEMENTATIONS.values():
            torch.testing.assert_close(forward(model, *batches[0]), forward_flat(model, *batches[0]))

    thread_count = torch.get_num_threads()
    clock = time.process_time if thread_count == 1 else time.perf_counter
    print(f"{args.corpus}: {len(tokens)} tokens, fp32, {thread_count} CPU threads; outputs agree")
    for name, training in (("training step", True), ("inference", False)):
        steps = [make_step(forward, model, training) for forward in IMPLEMENTATIONS.values()]
        seconds = [0.0] * len(steps)
        for step in steps:
            step(batches[0])  # Warm up.
        for batch in batches:
            for i, step in enumerate(steps):
                start = clock()
                step(batch)
                seconds[i] += clock() - start
        print(name)
        for implementation, total in zip(IMPLEMENTATIONS, seconds, strict=True):
            print(
                f"  {implementation:36}{len(tokens) / total:10,.0f} tokens/s{total / seconds[0]:7.2f}x time"
            )


if __name__ == "__main__":
    main()
