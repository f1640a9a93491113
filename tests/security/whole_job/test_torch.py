"""Jobs under torchrun."""

from pathlib import Path

import pytest

from harness.environment import FULL
from harness.evidence import report, summaries
from harness.link import ADDRESSES
from harness.nccl_job import RUN
from harness.paths import BUILD, ROOT

HERE = Path(__file__).parent
TORCHRUN = [ROOT / ".deps/torch/bin/python", "-m", "torch.distributed.run", "--nnodes=2"]
STORE_PORT = 29500
VARIABLES = {"PYTHONPATH": BUILD / "python", "OMP_NUM_THREADS": 1, "HUSHRING_STATS_FILE": "%p.json"}

MARKERS = {kind: f"{kind} marker".encode() for kind in ("tensor", "object", "point-to-point", "store", "checkpoint")}
MARKERS |= {"call": b"rpc marker", "reply": b"RPC MARKER", "rendezvous": b"rendezvous-marker"}


def elastic(job, *launcher):
    def command(node):
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=node0:{STORE_PORT}", "--rdzv-id=rendezvous-marker"]
        options = [f"--rdzv-conf=is_host={int(node == 0)}", f"--local-addr={ADDRESSES[node]}", "--max-restarts=3"]
        forked = [] if FULL else ["--run-path", "--start-method=fork"]  # which spares four imports of PyTorch
        return [*launcher, *TORCHRUN, *meeting, *options, *forked, HERE / "gloo_job.py"]

    # In a shared store PyTorch's Gloo finds the addresses of the attempt before, with Hushring or without.
    outcome = job(command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, **VARIABLES)
    assert outcome.statuses == [0, 0] and all("all done" in log for log in outcome.logs)
    assert (job.folder / "failed once").exists()
    return outcome


def test_a_job_shows_its_markers_without_hushring(job):
    assert elastic(job).shows(MARKERS) == MARKERS.keys()


def test_a_job_shows_nothing_under_the_command(job):
    outcome = elastic(job, *RUN)
    assert not outcome.shows(MARKERS) and not outcome.open_ports()
    assert all("engine guard, transport tcp, guard on" in line for line in summaries(outcome.logs[0]))
    assert summaries(outcome.logs[0]) and not summaries(outcome.logs[1])
    found = report(job.folder)
    assert (found["ranks_found"], found["in_clear"]) == (2, []) and found["groups"][0]["other_processes"] >= 2


@pytest.mark.parametrize("way", ["enable", "backend"] if FULL else ["backend"])
def test_under_a_plain_torchrun_only_the_agents_store_stays_open(job, way):
    def command(node):
        place = [f"--node-rank={node}", "--master-addr=node0", f"--master-port={STORE_PORT}"]
        return [*TORCHRUN, *place, f"--local-addr={ADDRESSES[node]}", HERE / "late_job.py", way]

    outcome = job(command, **VARIABLES)
    assert outcome.statuses == [0, 0] and outcome.open_ports() == {STORE_PORT}
    assert outcome.shows({kind: f"{kind} marker".encode() for kind in ("gloo", "child", "open")}) == {"open"}
    for log in outcome.logs:
        (warning,) = (line for line in log.splitlines() if line.startswith("hushring: warning"))
        assert f"the store at node0:{STORE_PORT} is held by torchrun's agent" in warning
    in_clear = {entry["what"]: entry["ranks"] for entry in report(job.folder)["in_clear"]}
    assert in_clear["PyTorch's store"] == [0, 1]
