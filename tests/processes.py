"""Runs a function in real processes that meet on 127.0.0.1, as a launcher would start them."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

TIMEOUT = 120
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}

# The server imports the libraries once and has never started a thread, so forking from it is quick and safe.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preloaded"])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Outcome:
    exit_code: int
    output: str
    result: object


def _rank_main(function, args, environment, folder, stem):
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    with open(f"{stem}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        Path(f"{stem}.pkl").write_bytes(pickle.dumps(function(*args)))
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def start_ranks(world, function, *args):
    """The `Outcome` of each rank. Nobody stops the others when one fails, so they must end by themselves."""
    job = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world)}
    environments = [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)] or [{}]
    with tempfile.TemporaryDirectory() as scratch:
        stems = [f"{scratch}/{rank}" for rank in range(len(environments))]
        processes = [
            _context.Process(target=_rank_main, args=(function, args, environment, os.getcwd(), stem))
            for environment, stem in zip(environments, stems, strict=True)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + TIMEOUT
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        outputs = [Path(f"{stem}.log").read_text() for stem in stems]
        assert not hung, "A rank hung.\n" + "\n".join(outputs)
        return [
            Outcome(
                process.exitcode, output, None if process.exitcode else pickle.loads(Path(f"{stem}.pkl").read_bytes())
            )
            for process, output, stem in zip(processes, outputs, stems, strict=True)
        ]


def run_ranks(world, function, *args):
    """What `function(*args)` returns on each rank. A `world` of 0 is one process with no launcher."""
    outcomes = start_ranks(world, function, *args)
    assert not any(outcome.exit_code for outcome in outcomes), "\n".join(outcome.output for outcome in outcomes)
    return [outcome.result for outcome in outcomes]


def world_size():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def assert_same_as_one_process(world, function, *args):
    """Compare `function(n_ranks, *args)` on each rank with what it returns in this process."""
    expected, results = function(1, *args), run_ranks(world, function, world, *args)
    for found in results:
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-6)
        assert torch.equal(found["weights"], results[0]["weights"]), "the ranks have drifted apart"
    return expected
