"""Gathers what a GPU image with no network lacks: our wheel, fastai's, and tiny BERT. `make bundle` runs this.

The image is taken to have Python 3.12 on x86-64 Linux, torch, torchvision, transformers, accelerate, and the usual
scientific packages: pandas, pyarrow, matplotlib, scikit-learn, SciPy, click, cloudpickle, psutil and requests.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[1]
LIMIT = 50_000_000
# fastai also asks for spaCy, which only its own tokenizer imports. This fastprogress needs no web framework.
WHEELS = ["fastai", "fastcore", "fasttransform", "fastdownload", "fastprogress", "plum-dispatch", "beartype"]
WHEELS += ["selectolax", "chardet", "openpyxl", "et_xmlfile", "platformdirs", "pypdfium2", "imagesize", "lxml", "loky"]
WHEELS += ["xlsxwriter"]
PLATFORMS = ["manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"]


def gather(folder: Path) -> None:
    wheels = folder / "wheels"
    shutil.rmtree(wheels, ignore_errors=True)
    target = ["--python-version=3.12", "--only-binary=:all:", *(f"--platform={name}" for name in PLATFORMS)]
    download = ["download", "--no-deps", "-c", ROOT / "constraints-oldest.txt", *target, "-d", wheels, *WHEELS]
    for command in (download, ["wheel", "--no-deps", "-w", wheels, ROOT]):
        subprocess.run([sys.executable, "-m", "pip", "-qq", *map(str, command)], check=True)
    files = ["config.json", "model.safetensors", "vocab.txt"]
    snapshot_download("google/bert_uncased_L-2_H-128_A-2", local_dir=folder / "tiny-bert", allow_patterns=files)
    shutil.rmtree(folder / "tiny-bert" / ".cache", ignore_errors=True)


if __name__ == "__main__":
    gather(bundle := Path(sys.argv[1]))
    size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    print(
        f"{bundle} holds {size / 1e6:.1f} MB. Install it with: pip install --no-index --no-deps {bundle}/wheels/*.whl"
    )
    if size > LIMIT:
        sys.exit(f"That is more than {LIMIT / 1e6:.0f} MB.")
