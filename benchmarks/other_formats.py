"""How much of ContractNLI's 61 agreements is read: as they are, as LibreOffice saves them, and as scans."""

import argparse
import os
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import pypdfium2
from common import read_set
from PIL import Image

from longdoc_fastai import read_document
from longdoc_fastai.io import scans as ocr


def triples(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return set(zip(words, words[1:], words[2:], strict=False))


def kept(files: list[Path], texts: list[str]) -> str:
    shares = [
        len(triples(read_document(file)) & triples(text)) / len(triples(text))
        for file, text in zip(files, texts, strict=True)
    ]
    return f"{np.mean(shares):.2%} of the word triples of {len(files)} files; at least {min(shares):.1%}"


def saved_as(files: list[Path], form: str, folder: Path) -> list[Path]:
    command = ["soffice", f"-env:UserInstallation={(folder / 'profile').as_uri()}", "--headless"]
    command += ["--infilter=HTML (StarWriter)", "--convert-to", form, "--outdir", str(folder)]
    subprocess.run([*command, *files], check=True, capture_output=True)
    return [folder / f"{file.stem}.{form}" for file in files]


def scanned(file: Path, folder: Path, rng: np.random.Generator) -> Path:
    """At 200 dpi, up to a degree askew, and with noise."""
    pages = []
    for page in pypdfium2.PdfDocument(file):
        picture = page.render(200 / 72, grayscale=True).to_pil()
        pixels = np.asarray(picture.rotate(rng.uniform(-1, 1), Image.Resampling.BICUBIC, fillcolor=255))
        pages.append(Image.fromarray((pixels + rng.normal(0, 12, pixels.shape)).clip(0, 255).astype(np.uint8)))
    pages[0].save(folder / file.name, save_all=True, append_images=pages[1:], resolution=200)
    return folder / file.name


def report_scans(files: list[Path], folder: Path, model: Path) -> None:
    from longdoc_fastai import load_longdoc

    rng = np.random.default_rng(0)
    scans = [scanned(file, folder, rng) for file in files]
    os.environ["LONGDOC_OCR_CACHE"], ocr.n_processes = str(folder / "cache"), lambda: 1
    for name in ("first", "second"):
        start = process_time()
        n_pages = sum(len(read_document(scan).ocr_pages) for scan in scans)
        print(f"The {name} reading of {n_pages} pages: {(process_time() - start) / n_pages:.2f} CPU seconds a page")
    print("scans:", kept(scans, list(map(read_document, files))))
    learn = load_longdoc(model)
    with learn.no_bar():
        original, found = (learn.predict_df(some).filter(like="prediction_") for some in (files, scans))
        passages = learn.evidence_df(files).merge(learn.evidence_df(scans), on=["document", "label"])
    is_same = [
        bool(triples(one) & triples(other)) for one, other in zip(passages.passage_x, passages.passage_y, strict=True)
    ]
    print(f"{(original == found).to_numpy().mean():.1%} of {original.size} answers are the same")
    print(f"{(passages.page_x == passages.page_y).mean():.1%} of {len(passages)} passages are on the same page")
    print(f"{(passages.page_x == passages.page_y)[is_same].mean():.1%} of the {sum(is_same)} that share wording")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=Path, help="from accuracy.py --save: scan ten PDFs, and compare its answers")
    arguments = parser.parse_args()
    rows = read_set(arguments.data, "contractnli").query("split == 'dev'")
    official = {arguments.data / "contractnli_files" / row.file: row.text for row in rows.itertuples()}
    with TemporaryDirectory() as name:
        if arguments.model:
            report_scans(sorted(file for file in official if file.suffix == ".pdf")[:10], Path(name), arguments.model)
        else:
            print("originals:", kept(list(official), list(official.values())))
            pages = [file for file in official if file.suffix.startswith(".htm")]
            for form in ("docx", "doc", "rtf", "odt"):
                print(f"{form}:", kept(saved_as(pages, form, Path(name)), [official[file] for file in pages]))
