"""Training tokens a second on two ranks of one thread against one rank of one thread, at the same global batch."""

import argparse
import json
import os
import random
import subprocess
import time
from statistics import median

from common import MINILM, text_of, torchrun

GLOBAL_BS = {"uneven": 16, "single": 1}


def lengths(work: str) -> list[int]:
    """32 documents with a log-normal spread of lengths, or the same long one twice."""
    rng = random.Random(0)
    return [round(rng.lognormvariate(6, 1)) for _ in range(32)] if work == "uneven" else [12_000] * 2


def tokens_a_second(work: str) -> None:
    import pandas as pd

    from longdoc_fastai import ChunkedTextDataLoaders, longdoc_learner, num_distrib, rank_distrib, set_seed

    set_seed(0)
    n_tokens, split_docs = lengths(work), work == "single"
    df = pd.DataFrame({"text": map(text_of, n_tokens), "label": ["a", "b"] * (len(n_tokens) // 2), "is_valid": False})
    bs = GLOBAL_BS[work] // (1 if split_docs else num_distrib())
    learn = longdoc_learner(ChunkedTextDataLoaders.from_df(df, valid_col="is_valid", arch=MINILM, bs=bs))
    with learn.distrib_ctx(split_docs=split_docs), learn.no_bar(), learn.no_logging():
        assert (learn.ranks.world if learn.ranks else 1) == num_distrib()
        start = time.perf_counter()
        learn.fit(1)
        seconds = time.perf_counter() - start
    if rank_distrib() == 0:
        print(json.dumps(sum(n_tokens) / seconds))


def launch(work: str, world: int) -> float:
    command = [*torchrun(world), __file__, "--work", work]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--work", choices=GLOBAL_BS, help=argparse.SUPPRESS)
args = parser.parse_args()
if args.work:
    tokens_a_second(args.work)
else:
    for work in GLOBAL_BS:
        print(f"{work}: documents of {min(lengths(work)):,} to {max(lengths(work)):,} tokens")
        ratios = []
        for _ in range(args.rounds):
            one, two = launch(work, 1), launch(work, 2)
            ratios.append(two / one)
            print(f"  one rank {one:,.0f}, two ranks {two:,.0f}: {two / one:.2f}", flush=True)
        print(f"  median {median(ratios):.2f}")
