"""Peak process memory of full fine-tuning steps with Adam in fp32, each case in a fresh process."""

import argparse
import json
import tempfile
import time
from typing import Any

from common import TINY_BERT, in_fresh_process, peak_mb, text_of

BERT = "google-bert/bert-base-uncased"
CASES: dict[str, list[dict[str, Any]]] = {
    "length": [
        {"arch": TINY_BERT, "n_tokens": 510 * n_chunks, "chunk_len": 512, "token_budget": 1024}
        for n_chunks in (8, 400, 2000)
    ],
    "base": [
        {"arch": BERT, "n_tokens": 510 * 100, "chunk_len": 512},
        {"arch": BERT, "n_tokens": 240, "chunk_len": 512, "bs": 100},
        {"arch": "longformer", "n_tokens": 16_000, "chunk_len": 4096},
        {"arch": "longformer", "n_tokens": 16_000, "chunk_len": 4096, "checkpoint_layers": True},
    ],
    "lora": [
        {"arch": BERT, "n_tokens": 126 * 100, "chunk_len": 128, "token_budget": 1024, "lora": lora}
        for lora in (None, 8)
    ],
}


def save_random_longformer(folder: str) -> None:
    """The size and settings of allenai/longformer-base-4096."""
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    config = AutoConfig.for_model("longformer", vocab_size=50265, max_position_embeddings=4098, type_vocab_size=1)
    AutoModel.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder)


def measure(arch: str, n_tokens: int, chunk_len: int, bs: int = 1, **options: Any) -> dict[str, float]:
    """Two steps, because Adam has its state only from the second on. The first is on short documents."""
    import pandas as pd

    from longdoc_fastai import ChunkedTextDataLoaders, longdoc_learner

    df = pd.DataFrame({"text": ["a"] * bs + [text_of(n_tokens)] * bs, "label": ["a", "b"] * bs, "is_valid": False})
    dls = ChunkedTextDataLoaders.from_df(df, valid_col="is_valid", arch=arch, chunk_len=chunk_len, bs=bs, shuffle=False)
    learn, start = longdoc_learner(dls, **options), time.perf_counter()
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    return {"peak_mb": round(peak_mb()), "budget": learn.token_budget, "seconds": round(time.perf_counter() - start)}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("group", nargs="?", choices=CASES, default="length")
parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
args = parser.parse_args()
if args.case and "folder" in args.case:
    print(json.dumps(save_random_longformer(**args.case)))
elif args.case:
    print(json.dumps(measure(**args.case)))
else:
    first_peak = None
    with tempfile.TemporaryDirectory() as longformer:
        if args.group == "base":
            in_fresh_process(__file__, folder=longformer)  # a child's peak starts at its parent's size
        for case in CASES[args.group]:
            result = in_fresh_process(__file__, **case | ({"arch": longformer} if case["arch"] == "longformer" else {}))
            first_peak = first_peak or result["peak_mb"]
            print(case, result, f"{result['peak_mb'] / first_peak:.2f} times the first", flush=True)
