"""examples/train.py through the real launchers, on 127.0.0.1."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from helpers import make_df, save_small_encoder, weights
from nbclient import NotebookClient
from processes import LOOPBACK, free_port

from longdoc_fastai import load_learner

EXAMPLE = Path(__file__).parents[1] / "examples" / "train.py"
TOOLS = Path(sys.executable).parent
pytestmark = pytest.mark.slow
ENVIRONMENT = LOOPBACK | {"ACCELERATE_USE_CPU": "true"}


def run_together(*commands):
    """The exit code and output of each command, all of which must end within the time limit."""
    jobs = [
        subprocess.Popen(
            list(map(str, command)),
            env=os.environ | ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        for command in commands
    ]
    try:
        outputs = [job.communicate(timeout=240)[0] for job in jobs]
    finally:
        for job in jobs:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGTERM)
    return [(job.returncode, output) for job, output in zip(jobs, outputs, strict=True)]


def accelerate(port, *options):
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    return [TOOLS / "accelerate", "launch", "--multi_gpu", "--num_processes", 2, *address, *options]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The example's arguments, and the weights that plain `python` gives at a batch of 4."""
    folder = tmp_path_factory.mktemp("job")
    make_df(20, 6).to_csv(folder / "data.csv")
    arch = save_small_encoder(folder / "encoder", "bert", hidden_dropout_prob=0.0)
    arguments = [EXAMPLE, folder / "data.csv", "--arch", arch]
    [(code, output)] = run_together([sys.executable, *arguments, "--bs", 4, "--out", folder / "one.pkl"])
    assert code == 0 and "Trained on 1 rank" in output, output
    return arguments, weights(load_learner(folder / "one.pkl").model)


def assert_trained_like(expected, outcomes):
    output = "".join(output for _, output in outcomes)
    assert not any(code for code, _ in outcomes) and output.count("Trained on 2 rank") == 1, output
    torch.testing.assert_close(weights(load_learner("export.pkl").model), expected, atol=1e-5, rtol=0)


def test_accelerate_launch(job):
    arguments, expected = job
    assert_trained_like(expected, run_together([*accelerate(free_port()), *arguments, "--bs", 2]))


def test_two_machines(job):
    (arguments, expected), port = job, free_port()
    machines = [[*accelerate(port, "--num_machines", 2, "--machine_rank", i), *arguments, "--bs", 2] for i in (0, 1)]
    assert_trained_like(expected, run_together(*machines))


def test_torchrun(job):
    arguments, expected = job
    torchrun = [TOOLS / "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    assert_trained_like(expected, run_together([*torchrun, *arguments, "--bs", 4, "--split-docs"]))


def test_notebook_launcher_in_a_jupyter_kernel(job, monkeypatch):
    (_, table, _, arch), expected = job
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    cell = f"""
import runpy
from accelerate import notebook_launcher
train = runpy.run_path({str(EXAMPLE)!r})["train"]
def main():
    train({str(table)!r}, {arch!r}, "export.pkl", bs=2)
    import os; open("rank" + os.environ["RANK"], "w").write(os.environ["WORLD_SIZE"])
notebook_launcher(main, num_processes=2, master_addr="127.0.0.1", use_port="{free_port()}")
"""
    NotebookClient(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)]), timeout=240).execute()
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["2", "2"]
    torch.testing.assert_close(weights(load_learner("export.pkl").model), expected, atol=1e-5, rtol=0)


def test_the_launcher_shows_the_first_cause(arch):
    Path("fails.py").write_text(f"""
import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})
from helpers import make_learner
from longdoc_fastai import Callback, rank_distrib
learn = make_learner({arch!r})
with learn.distrib_ctx():  # a second context must be able to start a second group
    learn.fit(1)
with learn.distrib_ctx():
    assert learn.ranks.world == 2
    learn.fit(3, cbs=Callback(after_step=lambda _: 1 / (1 - rank_distrib())))
""")
    [(code, output)] = run_together([*accelerate(free_port()), "fails.py"])
    assert code != 0 and "Rank 1 failed" in output and "ZeroDivisionError" in output, output
    assert "Rank 0 failed" not in output
