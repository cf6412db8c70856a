"""`longdoc check`, as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from processes import LOOPBACK, free_port

from longdoc_fastai.cli.app import main
from longdoc_fastai.jobs.checking import compare_methods

CHECK = "-m", "longdoc_fastai.cli", "check", "--device"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")


def run_offline(*arguments, **environment):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("empty").resolve())}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | offline | environment, capture_output=True, text=True)


def assert_all_passed(run):
    assert run.returncode == 0 and run.stdout.count("PASS") == 8, run.stdout + run.stderr
    assert run.stdout.count(f"torch {torch.__version__}") == 1 and "2 ranks on cpu" in run.stdout


def test_the_gpu_check_passes_nothing_without_a_gpu():
    run = run_offline(*CHECK, "cuda")
    assert run.returncode != 0 and "No CUDA GPU" in run.stderr and "PASS" not in run.stdout


@linux_only
@pytest.mark.slow
def test_the_gpu_check_works_on_a_cpu():
    assert_all_passed(run_offline(*CHECK, "cpu"))


@linux_only
@pytest.mark.slow
def test_under_accelerate_launch():
    launch = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {free_port()}"
    command = f"{launch} --main_process_ip 127.0.0.1 -m longdoc_fastai.cli check"
    assert_all_passed(run_offline(*command.split(), ACCELERATE_USE_CPU="true", **LOOPBACK))


@pytest.mark.slow
def test_a_failure_is_shown_with_its_figure_and_in_the_exit_code(monkeypatch):
    monkeypatch.setattr("longdoc_fastai.model.two_passes.set_random_state", lambda *_: None)
    monkeypatch.setattr("longdoc_fastai.jobs.checking._launch_ranks", lambda _: "left out")
    monkeypatch.setattr("longdoc_fastai.jobs.checking.SelfTest.recovery", lambda _: "left out")
    result = CliRunner().invoke(main, ["check", "--device", "cpu"])
    assert result.exit_code == 1 and "dropout replays   FAIL  ValueError: off by" in result.stdout
    assert "exact gradients   PASS" in result.stdout


def test_a_card_without_kernels_is_named_before_anything_runs_on_it(monkeypatch):
    v100 = {"is_available": True, "get_device_capability": (7, 0), "get_device_name": "Tesla V100"}
    for name, value in (v100 | {"get_arch_list": ["sm_75", "sm_80"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    result = CliRunner().invoke(main, ["check"])
    assert result.exit_code == 1 and "Tesla V100: This torch has no kernels" in result.stderr
    assert "pip install torch==2.7.1" in result.stderr and "Python 3." in result.stdout


def test_the_bench_has_a_row_for_each_method(arch, monkeypatch):
    monkeypatch.setattr(
        "longdoc_fastai.jobs.checking.run_in_a_fresh_process", lambda trial: trial.run()
    )  # as in a sweep
    rows = [line.split() for line in list(compare_methods(arch, torch.device("cpu"), [300]))[2:]]
    assert [row[1] for row in rows] == ["ours", "ours,", "plain", "layer"]
    assert all(int(figure.replace(",", "")) > 0 for row in rows for figure in row[-2:])
