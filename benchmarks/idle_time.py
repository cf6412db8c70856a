"""The share of time that ranks would wait for each other on cuad's contracts, from the index plan alone.

Work is counted in tokens, and a step lasts as long as its busiest rank.
"""

import argparse
import random
from pathlib import Path

from common import TINY_BERT, read_set

from longdoc_fastai.distributed.equalize import Deal, deal_rows, plan_steps
from longdoc_fastai.model.encoders import EncoderChunker

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds cuad.jsonl.gz")
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

chunker = EncoderChunker(TINY_BERT)
chunks = [chunker.chunk_lengths(chunker.cut(text)).tolist() for text in read_set(args.data, "cuad").text]
tokens = list(map(sum, chunks))


def busiest(deal: Deal, costs: list[int]) -> int:
    return max(sum(costs[row] for row in share) for share in deal.shares)


def idle_share(world: int, bs: int, method: str) -> float:
    rng, elapsed = random.Random(0), 0
    for _ in range(args.epochs):
        order = rng.sample(range(len(tokens)), len(tokens))
        for step in plan_steps(order, bs * world, world, costs=tokens if method == "balanced" else None):
            if method == "split_docs":
                lengths = [length for item in step.items for length in chunks[item]]
                elapsed += busiest(deal_rows(lengths, world), lengths)
            else:
                elapsed += busiest(step.deal, [tokens[item] for item in step.items])
    return 1 - sum(tokens) * args.epochs / (elapsed * world)


print("| Ranks | Global batch | Unbalanced | Balanced | `split_docs` |\n|---|---|---|---|---|")
for world in (8, 64):
    for bs in (1, 4, 8):
        shares = (f"{idle_share(world, bs, method):.1%}" for method in ("unbalanced", "balanced", "split_docs"))
        print(f"| {world} | {world * bs} | {' | '.join(shares)} |")
