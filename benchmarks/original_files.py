"""ContractNLI's 61 original files: their answers against the official texts', and the cost of reading and evidence."""

import argparse
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from common import in_fresh_process, peak_mb, read_set


def timed(work: Any, *arguments: Any) -> tuple[Any, float]:
    start = perf_counter()
    return work(*arguments), perf_counter() - start


def read_folder(folder: str) -> list[float]:
    from longdoc_fastai.io.documents import read_each

    texts = read_each(sorted(Path(folder).iterdir()))
    return [timed(lambda: sum(map(len, texts)))[1], peak_mb()]


def report_reading(files: list[Path]) -> None:
    for copies in (2, 20):
        with TemporaryDirectory() as folder:
            for number, file in enumerate(files * copies):
                shutil.copy(file, Path(folder, f"{number}{file.suffix}"))
            seconds, peak = in_fresh_process(__file__, folder=folder)
        print(f"{len(files) * copies:,} files: {seconds:.1f} s, {peak:.0f} MB")


def report_answers(model: Path, files: list[Path], dev: Any) -> None:
    from longdoc_fastai import load_longdoc

    learn = load_longdoc(model)
    with learn.no_bar():
        (official, predicting), originals = timed(learn.predict_df, dev.text.tolist()), learn.predict_df(files)
        print(f"evidence_df takes {timed(learn.evidence_df, dev.text.tolist())[1] / predicting:.2f} predictions")
    same = official.filter(like="prediction_") == originals.filter(like="prediction_")
    print(f"{same.to_numpy().mean():.2%} of {same.size:,} answers are the same; errors: {'error' in originals}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, nargs="?")
parser.add_argument("model", type=Path, nargs="?", help="from accuracy.py --save")
parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
args = parser.parse_args()
if args.case:
    print(json.dumps(read_folder(**args.case)))
else:
    rows = read_set(args.data, "contractnli").query("split == 'dev'")
    paths = [args.data / "contractnli_files" / name for name in rows.file]
    report_reading(paths)
    report_answers(args.model, paths, rows)
