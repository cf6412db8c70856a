"""Time and memory of making loaders for newsgroups20 and ten times as much, with an empty and a full token cache."""

import argparse
import json
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil
from common import TINY_BERT, in_fresh_process, read_set


def own_mb() -> float:
    """Resident memory without mapped files, which the system can drop at any time (Linux)."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 2**20


def measure(data: str, copies: int, cache: str) -> dict[str, float]:
    import pandas as pd

    from longdoc_fastai import ChunkedTextDataLoaders

    posts = read_set(Path(data), "newsgroups20")[["text", "label"]]
    df = pd.concat((posts.assign(text=f"{copy} " + posts.text) for copy in range(copies)), ignore_index=True)
    ChunkedTextDataLoaders.from_df(posts[::20], valid_pct=0, arch=TINY_BERT, token_cache=False)  # for its imports
    samples, done = [own_mb()], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(own_mb())

    threading.Thread(target=watch).start()
    start = perf_counter()
    try:
        ChunkedTextDataLoaders.from_df(df, seed=0, arch=TINY_BERT, token_cache=cache).one_batch()
    finally:
        done.set()
    return {"rows": len(df), "seconds": perf_counter() - start, "added": max(samples) - samples[0]}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="the folder that holds newsgroups20.jsonl.gz")
parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
args = parser.parse_args()
if args.case:
    print(json.dumps(measure(**args.case)))
else:
    print("| Documents | Cache | Seconds | Peak MB beyond the table |\n|---|---|---|---|")
    for copies in (1, 10):
        with TemporaryDirectory() as cache:
            for state in ("empty", "full"):
                found = in_fresh_process(__file__, data=args.data, copies=copies, cache=cache)
                print(f"| {found['rows']:,} | {state} | {found['seconds']:.1f} | {found['added']:.0f} |", flush=True)
