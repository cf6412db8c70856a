"""What one epoch of the encoder does to the README's example, before and after the head is recentred."""

import argparse

from common import TINY_BERT

from longdoc_fastai import Callback, ChunkedTextDataLoaders, accuracy, longdoc_learner, set_seed
from longdoc_fastai.demo import load_addresses


def report(seed: int, max_chunks: int | None) -> None:
    set_seed(seed)
    options = {"valid_col": "is_valid", "arch": TINY_BERT, "bs": 4, "max_chunks": max_chunks, "keep": "spread"}
    learn, ends = longdoc_learner(ChunkedTextDataLoaders.from_df(load_addresses(), **options), metrics=accuracy), []
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(1, keep_better=False, cbs=Callback(after_fit=lambda self: ends.append(self.final_record[-1])))
    recentred, _, blend = learn.blend_report.accuracy
    print(
        f"seed {seed}: frozen {ends[0]:.1%}, trained {ends[1]:.1%}, recentred {recentred:.1%}, blend {blend:.1%}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--max-chunks", type=int, help="read only so many chunks, spread over each address")
    options = parser.parse_args()
    for seed in options.seeds:
        report(seed, options.max_chunks)
