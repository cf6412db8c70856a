"""`longdoc check` on a CUDA GPU, with `--bench`. `--device cpu` tries the checks alone; `--arch` names the encoder."""

import sys

from longdoc_fastai.cli.app import main

on_cpu = "cpu" in sys.argv or "--device=cpu" in sys.argv
main(["check", "--device", "cuda", *sys.argv[1:], *["--bench"] * (not on_cpu)], prog_name="longdoc")
