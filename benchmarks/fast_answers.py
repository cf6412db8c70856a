"""A saved model's int8 export with and without `fast`, beside BELT; or many documents through `predict --fast`."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import pandas as pd
import psutil
from common import read_set, torchrun

COMMAND = ["-m", "longdoc_fastai.cli", "predict"]


def beside_belt(model: Path, test: pd.DataFrame, scratch: Path) -> None:
    """Loading is not timed. BELT and the full export read some of the documents, and rates are for characters."""
    from speed import belt_model

    from longdoc_fastai import Predictor, load_longdoc

    load_longdoc(model).export_onnx(scratch, int8=True, texts=test.text[:2])
    arch = json.loads((model / "longdoc.json").read_bytes())["settings"]["arch"]
    some, predictor = test.text.sample(frac=1, random_state=0), Predictor(scratch, threads=1)
    some = some[some.str.len().cumsum() < 150_000]
    cases = {
        "BELT": (belt_model(arch=arch).predict, some),
        "int8": (predictor.predict_df, some),
        "int8 and fast": (lambda texts: predictor.predict_df(texts, fast=True), test.text),
    }
    rates = {}
    for name, (predict, texts) in cases.items():
        start = perf_counter()
        answers = predict(texts.tolist())
        rates[name] = texts.str.len().sum() / (perf_counter() - start)
        print(f"{name}: {rates[name]:,.0f} characters a second, {rates[name] / rates['BELT']:.1f} times BELT's")
    print(predictor.in_mode(fast=True).shortcut.summary)
    if "prediction" in answers and "label" in test:
        print(f"With int8 and fast, the accuracy is {(answers.prediction == test.label.to_numpy()).mean():.2%}.")


def seconds_and_peak(command: list[str]) -> str:
    start, peak = perf_counter(), 0
    with psutil.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"}) as job:
        while True:
            try:
                peak = max(peak, *(one.memory_info().rss for one in [job, *job.children(recursive=True)]))
                assert job.wait(0.5) == 0, command
                return f"{perf_counter() - start:.1f} s, {peak / 2**20:.0f} MB in the largest process"
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                continue


def many_documents(model: Path, test: pd.DataFrame, scratch: Path, sizes: list[int], n_chars: int) -> None:
    for size, world in [*((size, 1) for size in sizes), (sizes[-1], 2)]:
        with (scratch / "many.jsonl").open("w") as file:
            for row in range(size):
                print(json.dumps({"text": f"{row} {test.text.iloc[row % len(test)][:n_chars]}"}), file=file)
        arguments = [str(model), str(scratch / "many.jsonl"), "--fast", "--out", str(scratch / f"{size}-{world}.csv")]
        found = seconds_and_peak([*(torchrun(world) if world > 1 else [sys.executable]), *COMMAND, *arguments])
        print(f"{size:,} documents, {world} rank(s): {found}", flush=True)
    one, two = (pd.read_csv(scratch / f"{sizes[-1]}-{world}.csv") for world in (1, 2))
    pd.testing.assert_frame_equal(one, two, atol=1e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data sets")
    parser.add_argument("name", help="of the set")
    parser.add_argument("model", type=Path, help="a saved model of that set")
    parser.add_argument("--many", type=int, nargs="+", help="numbers of documents, such as 10000 100000")
    parser.add_argument("--n-chars", type=int, default=2000, help="of each of those")
    options = parser.parse_args()
    test = read_set(options.folder, options.name).query("split == 'test'")
    with TemporaryDirectory() as scratch:
        if options.many:
            many_documents(options.model, test, Path(scratch), options.many, options.n_chars)
        else:
            beside_belt(options.model, test, Path(scratch))
