"""What the benchmarks share: the data sets, and measuring in a fresh process."""

import json
import resource
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def read_set(folder: Path, name: str) -> pd.DataFrame:
    """A benchmark set, with the columns `text`, `label` (cuad: `labels`) and `split`."""
    df = pd.read_json(folder / f"{name}.jsonl.gz", lines=True)
    labels = df.filter(["text", "label", "labels", "answers"]).map(str)
    return df[~df.text.duplicated() | labels.duplicated()]  # contractnli and cuad each have a text with two answers


def text_of(n_tokens: int) -> str:
    """A text of exactly that many tokens, for any English tokenizer."""
    words = ["the", "court", "will", "now", "hear", "this", "case"]
    return " ".join(words[i % len(words)] for i in range(n_tokens))


def peak_mb() -> float:
    """The most resident memory that this process has had (Linux)."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(world: int) -> list[str]:
    """The start of a command that runs a script on `world` ranks, which meet on 127.0.0.1."""
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world}", *address]


def in_fresh_process(script: str, **case: Any) -> Any:
    """Run `script --case JSON`, and return the JSON on the last line of its output."""
    output = subprocess.run([sys.executable, script, "--case", json.dumps(case)], stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout.splitlines()[-1])
