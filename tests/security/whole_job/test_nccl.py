"""Real NCCL, with RAS on, by each of the three ways in."""

import sys

import pytest

from harness.environment import FULL
from harness.evidence import summaries
from harness.nccl_job import BY_HAND, NCCL_ERROR, RUN
from harness.paths import BUILD, ON_GPU, TEST_BIN, TEST_LIB

SIZE = 40_004
STEPS = ["create", f"marked:{SIZE}", "split:00", "marked:8", "destroy", "share:00", "marked:8", "destroy", "destroy"]
NCCL = {"NCCL_DEBUG": "WARN", "NCCL_IB_DISABLE": 1, "NCCL_PROTO": "Simple", "NCCL_MAX_NCHANNELS": 2}
ROOTS = {"unique id": {}, "NCCL_COMM_ID": {"NCCL_COMM_ID": "10.0.0.1:29400"}}
WRONG_RESULT = 1  # nccl_rank's status

# NCCL is loaded before the guard.
ENABLE = f"""
import ctypes, os, sys, hushring
rank = ctypes.CDLL({str(TEST_LIB / "libnccl_rank_module.so")!r})
hushring.enable()
sys.exit(rank.main(len(sys.argv), (ctypes.c_char_p * len(sys.argv))(*map(os.fsencode, sys.argv))))
"""
PROGRAM = [ON_GPU, "--", TEST_BIN / "nccl_rank"]
WAYS = {
    "command": ([*RUN, *PROGRAM], {}),
    "plugin": (PROGRAM, BY_HAND | {"NCCL_NET": None}),
    "enable": ([ON_GPU, "--", sys.executable, "-c", ENABLE], {"PYTHONPATH": BUILD / "python"}),
}
SAMPLE = [("command", "unique id"), ("plugin", "NCCL_COMM_ID"), ("enable", "unique id")]


@pytest.fixture
def nccl(job):
    def call(program, variables, steps=STEPS, **options):
        return job(lambda node: [*program, ".", node, 2, 0, *steps], **NCCL | variables, **options)

    return call


@pytest.fixture
def markers(job):
    return (
        lambda: {
            "payload": b"\x9eBar" * 4,  # as in operations.cc
            "magic": (job.folder / "id0").read_bytes()[:8],
            "RAS's magic": (0x564AB9F2FC4B9D6C).to_bytes(8, "little"),
            "handle": b"hushring\0\2\4\x0a\0\0",
        }
    )


@pytest.mark.parametrize("root", ROOTS if FULL else ["NCCL_COMM_ID"])
def test_nccl_shows_its_markers_without_hushring(nccl, markers, root):
    outcome = nccl(PROGRAM, {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"} | ROOTS[root])
    assert outcome.statuses == [0, 0] and outcome.shows(markers()) == {"payload", "magic", "RAS's magic"}


def test_nccl_shows_all_but_the_payload_without_the_guard(nccl, markers):
    outcome = nccl([*RUN, *PROGRAM], {"HUSHRING_GUARD": "off"})
    assert outcome.statuses == [0, 0] and outcome.shows(markers()) == {"magic", "RAS's magic", "handle"}


@pytest.mark.parametrize(("way", "root"), [(way, root) for way in WAYS for root in ROOTS] if FULL else SAMPLE)
def test_nccl_shows_nothing_by_any_way_in(nccl, markers, way, root):
    program, variables = WAYS[way]
    outcome = nccl(program, variables | ROOTS[root])
    assert outcome.statuses == [0, 0] and outcome.bytes() > 2 * SIZE
    assert not outcome.shows(markers()) and not outcome.open_ports()
    # softgpu has the loader's hook, of which enable() warns.
    warnings = int(way == "enable" and "running on softgpu" in outcome.logs[0])
    assert [log.count("libsoftgpu.so hides from the guard") for log in outcome.logs] == [warnings] * 2
    assert [log.count("hushring:") - warnings for log in outcome.logs] == [len(summaries(outcome.logs[0])), 0] == [1, 0]


def test_ranks_that_came_in_by_different_ways_work_together(job):
    def command(node):
        program, variables = WAYS[("plugin", "enable")[node]]
        assignments = [f"{name}={value}" for name, value in variables.items() if value]
        return ["env", *assignments, *program, ".", node, 2, 0, "create", f"marked:{SIZE}", "destroy"]

    outcome = job(command, **NCCL)
    assert outcome.statuses == [0, 0] and not outcome.open_ports()


def test_two_slurm_jobs_with_one_key_do_not_meet(job):
    def command(node):
        return ["env", f"SLURM_JOB_ID={41 + node}", "SLURM_STEP_ID=0", *RUN, *PROGRAM, ".", node, 2, 0, "create"]

    outcome = job(command, **NCCL)
    assert outcome.statuses[1] == NCCL_ERROR
    assert all(word in outcome.logs[1] for word in ('"41"', '"42"', "HUSHRING_JOB"))


def test_swapped_handles_end_in_an_error(nccl):
    """The link swaps the handles of one sender's two channels. With the guard it swaps the bytes in their place."""
    steps, channels = ["create", "allgather:400000"], {"NCCL_MIN_NCHANNELS": 2}
    crossed = nccl([*RUN, *PROGRAM], channels | {"HUSHRING_GUARD": "off"}, steps, swap="handles")
    assert crossed.swapped and WRONG_RESULT in crossed.statuses and "hushring: error" not in "".join(crossed.logs)

    stopped = nccl([*RUN, *PROGRAM], channels, steps, swap=crossed.swapped)
    assert stopped.swapped and NCCL_ERROR in stopped.statuses and WRONG_RESULT not in stopped.statuses
    assert "failed authentication" in stopped.logs[0] and "passed allgather" not in "".join(stopped.logs)
