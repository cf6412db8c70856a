"""An ONNX export against its learner: the answers, a new process, a huge document, and the server."""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import pandas as pd
import psutil
from common import MINILM, free_port, in_fresh_process, peak_mb, read_set, text_of


def export(data: str, model: str | None, folder: str) -> None:
    """Write the model, its float export and its int8 export into `folder`."""
    from longdoc_fastai import ChunkedTextDataLoaders, load_longdoc, longdoc_learner, set_seed

    reviews = read_set(Path(data), "polarity").query("split != 'test'")
    if model:
        learn = load_longdoc(model)
    else:
        set_seed(0)
        learn = longdoc_learner(ChunkedTextDataLoaders.from_df(reviews, valid_col="split", arch=MINILM))
        learn.fine_tune(0)
    learn.save_pretrained(f"{folder}/torch")
    learn.export_onnx(f"{folder}/float")
    learn.export_onnx(f"{folder}/int8", int8=True, texts=reviews.text[:5])


def open_model(folder: str) -> Any:
    import longdoc_fastai

    return (longdoc_fastai.load_longdoc if folder.endswith("torch") else longdoc_fastai.Predictor)(folder)


def answers(data: str, folder: str, words: bool = True) -> list[float]:
    model = open_model(folder)
    if not words:
        (model.model if folder.endswith("torch") else model.pipeline.backend).blend = None
    return model.predict_df(read_set(Path(data), "polarity").query("split == 'test'").text).p_pos.tolist()


def one_answer(folder: str, n_tokens: int) -> float:
    open_model(folder).predict_df([text_of(n_tokens)])
    return peak_mb()


def run(step: Any, **arguments: Any) -> Any:
    return in_fresh_process(__file__, step=step.__name__, **arguments)


def report_answers(data: str, folder: str) -> None:
    truth = read_set(Path(data), "polarity").query("split == 'test'").label.to_numpy() == "pos"
    for words, kinds in ((True, ("torch", "float", "int8")), (False, ("torch", "int8"))):
        found = pd.DataFrame({kind: run(answers, data=data, folder=f"{folder}/{kind}", words=words) for kind in kinds})
        for kind, given in (found > 0.5).items():
            gap, same = (found[kind] - found.torch).abs().max(), (given == (found.torch > 0.5)).mean()
            name = f"{kind}, {'the blend' if words else 'the encoder alone'}"
            print(f"{name}: accuracy {(given == truth).mean():.2%}, same labels {same:.2%}, largest gap {gap:.1e}")


def report_processes(folder: str) -> None:
    for kind, n_tokens in [*((kind, 800) for kind in ("torch", "float", "int8") * 3), ("int8", 1_000_000)]:
        start = time.perf_counter()
        peak = run(one_answer, folder=f"{folder}/{kind}", n_tokens=n_tokens)
        print(f"{kind}, a new process, {n_tokens:,} tokens: {time.perf_counter() - start:.2f} s, {peak:.0f} MB")


def report_server(data: str, folder: str) -> None:
    texts, port = read_set(Path(data), "polarity").query("split == 'test'").text[:100].tolist(), free_port()
    predictor, client = open_model(folder), httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)

    def rate(call: Any, items: list[Any], n_threads: int = 8) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(n_threads) as pool:
            list(pool.map(call, items))
        return len(items) / (time.perf_counter() - start)

    def post(text: str) -> None:
        client.post("/predict", json={"texts": [text]}, timeout=60).raise_for_status()

    command = [sys.executable, "-m", "longdoc_fastai.cli", "serve", folder, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    post(texts[0])
                    break
                time.sleep(0.1)
            rates = rate(predictor.predict_df, [texts], 1) * len(texts), rate(predictor.predict_df, texts)
            print("Reviews a second: one call {:.1f}, 8 threads {:.1f}, ".format(*rates), end="")
            print(f"8 clients {rate(post, texts):.1f}")
            for done in range(2000, 10_001, 2000):
                per_second = rate(post, [text[:200] for text in texts] * 20)
                memory = psutil.Process(server.pid).memory_info().rss / 2**20
                print(f"{done:,} short requests without an error: {per_second:.0f} a second, {memory:.0f} MB")
        finally:
            server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="the folder that holds polarity.jsonl.gz")
    parser.add_argument("--model", help="a saved polarity model; by default frozen MiniLM is trained first")
    parser.add_argument("--only", nargs="+", default=["answers", "processes", "server"])
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print("\n" + json.dumps(globals()[args.case.pop("step")](**args.case)))
        sys.exit()
    with TemporaryDirectory() as scratch:
        run(export, data=args.data, model=args.model, folder=scratch)
        if "processes" in args.only:  # first, since a child's peak starts at its parent's size
            report_processes(scratch)
        if "answers" in args.only:
            report_answers(args.data, scratch)
        if "server" in args.only:
            report_server(args.data, f"{scratch}/int8")
