"""What `learn.plan()` and `max_memory` promise, against an epoch on film reviews in another, fresh process."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from common import MINILM, TINY_BERT, in_fresh_process, peak_mb, read_set

# For each encoder, the reviews to train on and a `max_memory` that holds its automatic budget down.
ENCODERS = {TINY_BERT: (160, "1300MB"), MINILM: (32, "2GB"), "distilbert/distilbert-base-uncased": (12, "3200MB")}


def run(data: str, arch: str, action: str, **options: Any) -> dict[str, float]:
    from longdoc_fastai import ChunkedTextDataLoaders, longdoc_learner, set_seed

    set_seed(0)
    reviews = read_set(Path(data), "polarity").sample(ENCODERS[arch][0] * 5 // 4, random_state=0)
    learn = longdoc_learner(ChunkedTextDataLoaders.from_df(reviews, arch=arch, seed=0, bs=4), **options)
    start = time.perf_counter()
    if action == "plan":
        plan = learn.plan()
        return {"mb": plan.peak_mb, "seconds": plan.epoch_seconds, "took": time.perf_counter() - start}
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    return {"mb": peak_mb(), "seconds": time.perf_counter() - start, "budget": learn.token_budget}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="the folder that holds polarity.jsonl.gz")
parser.add_argument("--archs", nargs="+", choices=ENCODERS, default=list(ENCODERS))
parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
args = parser.parse_args()
if args.case:
    print(json.dumps(run(**args.case)))
elif not args.data:
    parser.error("the data folder is required")
else:
    for arch in args.archs:
        case, max_memory = {"data": args.data, "arch": arch}, ENCODERS[arch][1]
        for budget in (512, 2048):
            plan, fit = (in_fresh_process(__file__, **case, action=a, token_budget=budget) for a in ("plan", "fit"))
            errors = (f"{plan[k]:,.0f} for {fit[k]:,.0f} {k} ({plan[k] / fit[k] - 1:+.0%})" for k in ("mb", "seconds"))
            print(f"{arch}, budget {budget}: {', '.join(errors)}; planning took {plan['took']:.0f} s", flush=True)
        fit = in_fresh_process(__file__, **case, action="fit", max_memory=max_memory)
        print(f"{arch}, max_memory {max_memory}: budget {fit['budget']}, peak {fit['mb']:,.0f} MB", flush=True)
