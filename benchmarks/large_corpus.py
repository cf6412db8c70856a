"""What `fine_tune(0)` costs beside the encoder on many documents, which are posts of 20 Newsgroups joined at random."""

import argparse
import os
import resource
import shutil
import tempfile
import warnings
from pathlib import Path
from threading import Event, Thread
from time import monotonic, process_time

import numpy as np
import pandas as pd
from common import TINY_BERT, read_set
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer
from transformers import AutoTokenizer, BertConfig, BertModel

from longdoc_fastai import ChunkedTextDataLoaders, MicroF1, longdoc_learner, set_seed
from longdoc_fastai.learner.phases import EncoderScorer


def joined_posts(folder: Path, n_documents: int, n_labels: int) -> pd.DataFrame:
    """Six posts to a document, and a fifth for validation. Beyond 20 labels, each group's posts get several in turn."""
    posts = read_set(folder, "newsgroups20").sample(frac=1, random_state=0)
    texts, groups = posts.text.str[:6000].to_numpy(object), pd.factorize(posts.label)[0]
    names = (posts.label + "." + (np.arange(len(posts)) % ((n_labels - 1 - groups) // 20 + 1)).astype(str)).to_numpy()
    rng, n_valid, sides = np.random.default_rng(0), n_documents // 5, []
    for n, side in zip(
        (n_valid, n_documents - n_valid), np.split(np.arange(len(posts)), [len(posts) // 5]), strict=True
    ):
        sides += list(side[: 6 * n].reshape(n, 6) if 6 * n <= len(side) else rng.choice(side, (n, 6)))
    rows = [{"text": "\n\n".join(texts[some]), "label": sorted(set(names[some]))} for some in sides]
    return pd.DataFrame(rows).assign(is_valid=np.arange(n_documents) < n_valid)


def nearly_free_encoder(folder: str) -> str:
    AutoTokenizer.from_pretrained(TINY_BERT).save_pretrained(folder)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(**sizes)).save_pretrained(folder)
    return folder


def scikit_learns_seconds(train: pd.DataFrame) -> float:
    start, y = process_time(), MultiLabelBinarizer().fit_transform(train.label)
    features = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit_transform(train.text)
    OneVsRestClassifier(LogisticRegression(C=100, solver="liblinear")).fit(features, y)
    return process_time() - start


def timed_encoder(seconds: list[float]) -> None:
    vectors = EncoderScorer.vectors

    def timed(*given):
        start, found = process_time(), vectors(*given)
        seconds.append(process_time() - start)
        return found

    EncoderScorer.vectors = timed


def measure(df: pd.DataFrame, arch: str, time_limit: float | None) -> dict[str, float]:
    set_seed(0)
    learn = longdoc_learner(ChunkedTextDataLoaders.from_df(df, arch=arch, group_col=False), metrics=MicroF1())
    used, has_ended, of_encoder = [shutil.disk_usage(tempfile.gettempdir()).used], Event(), []

    def watch_disk() -> None:
        while not has_ended.wait(1):
            used.append(shutil.disk_usage(tempfile.gettempdir()).used)

    timed_encoder(of_encoder)
    Thread(target=watch_disk, daemon=True).start()
    began, start = monotonic(), process_time()
    with learn.no_bar():
        learn.fine_tune(None if time_limit else 0, time_limit=time_limit)
    has_ended.set()
    return {
        "tokens a document": learn.corpus.token_counts.mean(),
        "seconds": monotonic() - began,
        "CPU seconds beside the encoder's first pass": process_time() - start - sum(of_encoder),
        "micro-F1": 100 * learn.blend_report.micro_f1.blend,
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
        "MB of disk": (max(used) - used[0]) / 2**20,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    parser.add_argument("--documents", type=int, default=2800)
    parser.add_argument("--labels", type=int, default=20)
    parser.add_argument("--limits", type=float, nargs="+", default=[None], help="run with each time_limit")
    parser.add_argument("--rival", action="store_true", help="also time scikit-learn's TF-IDF and liblinear")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    table = joined_posts(options.folder, options.documents, options.labels)
    print(f"On {len(os.sched_getaffinity(0))} core(s)")
    with tempfile.TemporaryDirectory() as name:
        for limit in options.limits:
            found = measure(table, nearly_free_encoder(name), limit)
            print(f"time_limit={limit}:", {name: round(float(value), 1) for name, value in found.items()}, flush=True)
    if options.rival:
        print(f"scikit-learn: {scikit_learns_seconds(table[~table.is_valid]):.1f} CPU seconds")
