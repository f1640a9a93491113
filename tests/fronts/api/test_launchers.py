"""The example under each launcher's variables, and the library as the loader sees it."""

import os
import re
import shutil
import subprocess

import pytest

from harness.paths import LIBRARY, ROOT, TEST_BIN

EXAMPLE = TEST_BIN / "c_api_example"
EXPECTED = [f"rank {rank} of 3 heard from {(rank + 2) % 3}, and the average is 1 10" for rank in range(3)]


@pytest.fixture
def job(start_program):
    """Runs three ranks on two nodes, and gives what each printed."""

    def call(rank_variable, **variables):
        ranks = [
            start_program(EXAMPLE, HUSHRING_HOSTID=rank // 2, **variables, **{rank_variable: rank}) for rank in range(3)
        ]
        return [rank.communicate(timeout=100)[0].strip() for rank in ranks]

    return call


def test_torchrun_comes_before_slurm(job, port):
    outer = {"SLURM_PROCID": 0, "SLURM_NTASKS": 1}
    assert job("RANK", WORLD_SIZE=3, MASTER_ADDR="localhost", MASTER_PORT=port - 2, **outer) == EXPECTED


def test_srun(job):
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "127.0.0.[1-2,7],127.0.1.1"}
    assert job("SLURM_PROCID", SLURM_NTASKS=3, **step) == EXPECTED


def test_two_slurm_jobs_with_one_key_do_not_join(start_program, port):
    shared = {"SLURM_STEP_ID": 0, "SLURM_NTASKS": 2, "HUSHRING_RENDEZVOUS": f"127.0.0.1:{port}", "HUSHRING_TIMEOUT": 2}
    ranks = [start_program(EXAMPLE, SLURM_JOB_ID=41 + rank, SLURM_PROCID=rank, **shared) for rank in range(2)]
    for rank in ranks:
        error = rank.communicate(timeout=60)[0].splitlines()[-1]
        assert rank.returncode == 1 and '"41"' in error and '"42"' in error and "HUSHRING_JOB" in error


def test_mpirun_in_a_slurm_job(job):
    outer = {"SLURM_JOB_ID": os.getpid(), "SLURM_JOB_NODELIST": "127.0.0.[1-2]", "SLURM_PROCID": 0, "SLURM_NTASKS": 2}
    assert job("OMPI_COMM_WORLD_RANK", OMPI_COMM_WORLD_SIZE=3, OMPI_COMM_WORLD_LOCAL_SIZE=2, **outer) == EXPECTED


def test_mpich_with_an_address(job, port):
    assert job("PMI_RANK", PMI_SIZE=3, HUSHRING_RENDEZVOUS=f"127.0.0.1:{port}") == EXPECTED


@pytest.mark.skipif(not shutil.which("orterun"), reason="Open MPI 4 is not installed (openmpi-bin)")
def test_real_mpirun(start_program, tmp_path):
    switches = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    mpirun = start_program("orterun", *switches, "--mca", "plm", "isolated", "-n", "3", EXAMPLE, HOME=tmp_path)
    assert sorted(mpirun.communicate(timeout=100)[0].splitlines()) == EXPECTED
    assert mpirun.returncode == 0


def test_what_a_launcher_left_out_is_named(start_program):
    for variables, phrase in [
        ({}, "no rank was given"),
        ({"RANK": "first", "WORLD_SIZE": 2}, 'RANK is "first"'),
        ({"RANK": 2, "WORLD_SIZE": 2}, "rank 2 of 2"),
        ({"PMI_RANK": 0, "PMI_SIZE": 2}, "set HUSHRING_RENDEZVOUS"),
        ({"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 65535}, "MASTER_PORT"),
    ]:
        process = start_program(EXAMPLE, **variables)
        assert phrase in process.communicate(timeout=60)[0]
        assert process.returncode == 1


def test_the_library_exports_the_headers_functions_and_no_more():
    header = (ROOT / "include/hushring/hushring.h").read_text()
    declared = set(re.findall(r"^\w.* (hushring_\w+)\(", header, re.MULTILINE))
    symbols = subprocess.check_output(["nm", "-DP", "--defined-only", LIBRARY], text=True)
    assert set(re.findall(r"^\w[\w.]*", symbols, re.MULTILINE)) == declared | {
        "HUSHRING_0.1",
        "hushring_private_stats2",
    }
    dynamic = subprocess.check_output(["readelf", "-d", LIBRARY], text=True)
    assert not re.search(r"NEEDED.*\[lib(cu|nv|nccl)", dynamic)
