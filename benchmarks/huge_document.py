"""A training step and a prediction on one very long document, with tiny BERT, each case in a fresh process."""

import argparse
import json
from time import perf_counter

from common import TINY_BERT, in_fresh_process, peak_mb, text_of


def measure(n_tokens: int, spaces: bool) -> dict[str, float]:
    import pandas as pd

    from longdoc_fastai import ChunkedTextDataLoaders, longdoc_learner

    def run(text: str) -> int:
        df = pd.DataFrame({"text": ["a", text], "label": ["a", "b"]})
        options = {"valid_pct": 0, "bs": 1, "shuffle": False, "token_cache": False}
        learn = longdoc_learner(ChunkedTextDataLoaders.from_df(df, arch=TINY_BERT, **options))
        with learn.no_bar(), learn.no_logging():
            learn.fit(1)
            return learn.predict_df(text).n_tokens.item()

    run("a")  # the imports that come with the first use are no part of the time
    text, start = text_of(n_tokens) if spaces else "東京都中区" * (n_tokens // 5), perf_counter()
    assert run(text) == n_tokens
    return {"seconds": perf_counter() - start, "peak": peak_mb()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
if case := parser.parse_args().case:
    print(json.dumps(measure(**case)))
else:
    print("| Tokens | Spaces | Seconds | Peak MB |\n|---|---|---|---|")
    for n_tokens, spaces in ((100_000, True), (100_000, False), (1_000_000, True)):
        found = in_fresh_process(__file__, n_tokens=n_tokens, spaces=spaces)
        print(
            f"| {n_tokens:,} | {'yes' if spaces else 'no'} | {found['seconds']:.1f} | {found['peak']:,.0f} |",
            flush=True,
        )
