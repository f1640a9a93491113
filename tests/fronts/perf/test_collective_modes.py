import json

import pytest
from programs import run, run_together
from test_hushring_perf import FEW, SMALL_POOL, counters, rows

from harness.keys import new_key
from harness.paths import HUSHRING, ON_GPU, PERF
from harness.processes import free_port

TUNE = [HUSHRING, "tune", "--collectives", "--quick"]


@pytest.mark.parametrize(
    ("mode", "columns", "factor"),
    [
        ("allreduce", ["600004", "150001", "float", "sum", "-1"], 10 / 6),
        ("reduce_scatter", ["600000", "25000", "float", "sum", "-1"], 5 / 6),
        ("allgather", ["600000", "25000", "float", "none", "-1"], 5 / 6),
        ("broadcast", ["600004", "150001", "float", "none", "4"], 1),
    ],
)
def test_collectives_have_the_counts_and_bus_factors_of_nccl_tests(mode, columns, factor, tmp_path):
    options = ["--nodes", 3, "--ranks-per-node", 2, "-b", 4, "-e", 600_004, "-i", 600_000, "-r", 4]
    table = rows(run(PERF, mode, *options, *FEW, "-J", tmp_path / "out.json", **SMALL_POOL))
    assert table[1][:5] == columns
    assert [(row[8], row[12]) for row in table] == [("0", "0")] * 2
    figures = json.loads((tmp_path / "out.json").read_text())["results"][1]["in_place"]
    assert figures["bus_bw"] == pytest.approx(factor * figures["alg_bw"])


def test_a_barrier_is_one_row(tmp_path):
    [row] = rows(run(PERF, "barrier", "-n", 5, "-w", 1, HUSHRING_STATS_FILE=f"{tmp_path}/%p.stats"))
    assert row[0] == "0" and float(row[5]) > 0
    assert [rank["collectives"] for rank in counters(tmp_path)] == [7, 7]


def sealed(folder, *options, **variables):
    """What each of 2 nodes of 2 ranks seals in one allreduce of 64 KiB for each column."""
    words = ["allreduce", "--ranks-per-node", 2, "-e", "64K", "-c", 0, *FEW, *options]
    rows(run(PERF, *words, HUSHRING_STATS_FILE=f"{folder}/%p.stats", **variables))
    return sorted(rank["sealed_bytes_host"] >> 10 for rank in counters(folder))


def test_each_column_runs_its_own_algorithm(tmp_path):
    assert sealed(tmp_path, "--algo", "sl-rd,ml-rd,rd") == [96, 96, 160, 160]


def test_all_algorithms_stand_side_by_side():
    [row] = rows(run(PERF, "allreduce", "--algo", "all", "--nodes", 3, "-e", 1000, "-d", "half", "-o", "avg", *FEW))
    assert row[8::4] == ["0"] * 11


def test_collectives_take_device_buffers(tmp_path):
    stats = {"HUSHRING_STATS_FILE": f"{tmp_path}/%p.stats"}
    [row] = rows(run(ON_GPU, "--", PERF, "reduce_scatter", "--device", "-e", 4000, *FEW, **stats, **SMALL_POOL))
    assert row[8] == row[12] == "0"
    assert [rank["sealed_bytes_device"] for rank in counters(tmp_path)] == [4 * 2000] * 2


def test_tune_adds_to_a_profile_and_auto_follows_it(tmp_path):
    base, file = tmp_path / "base.json", tmp_path / "profile.json"
    kept = {"nodes": 9, "ranks": 9, "bytes": 16, "algorithm": "ring"}
    stale = kept | {"nodes": 2, "ranks": 4, "bytes": 77}
    base.write_text(json.dumps({"version": 1, "socket_gb_per_s": 7, "best_allreduces": [kept, stale]}))
    result = run(*TUNE, "--ranks-per-node", 2, "-o", file, HUSHRING_PROFILE=str(base))
    assert result.returncode == 0 and result.stdout.count("predicted us") == 1
    profile = json.loads(file.read_text())
    assert profile["socket_gb_per_s"] == 7 and profile["link"]["gb_per_s"] > 0
    assert profile["rank"]["copy_gb_per_s"] != 8 and profile["rank"]["reduce_gb_per_s"] != 8
    assert [(row["peers"], row["bytes"]) for row in profile["exchanges"]] == [(1, 16), (1, 1024), (1, 65536)]
    best = profile["best_allreduces"]
    assert [(row["ranks"], row["bytes"]) for row in best] == [(9, 16), (4, 16), (4, 1024), (4, 65536)]

    best[-1] = stale | {"bytes": 65536}  # the ring, which the model would not choose
    file.write_text(json.dumps(profile))
    assert sealed(tmp_path, HUSHRING_PROFILE=str(file)) == [0, 0, 192, 192]


def test_tune_runs_as_the_ranks_of_a_job_and_only_the_first_writes(tmp_path):
    job = {"WORLD_SIZE": "3", "HUSHRING_RENDEZVOUS": f"127.0.0.1:{free_port()}", "HUSHRING_KEY": new_key()}
    ranks = run_together(*(([*TUNE, "-o", tmp_path / r], job | {"RANK": r, "HUSHRING_HOSTID": r}) for r in "012"))
    assert [(rank.returncode, bool(rank.stdout)) for rank in ranks] == [(0, True), (0, False), (0, False)]
    [file] = tmp_path.iterdir()
    assert {row["peers"] for row in json.loads(file.read_text())["exchanges"]} == {1, 2}


def test_tune_takes_device_buffers(tmp_path):
    stats = {"HUSHRING_STATS_FILE": f"{tmp_path}/%p.stats"}
    result = run(ON_GPU, "--", *TUNE, "--device", "-o", tmp_path / "profile.json", **stats, **SMALL_POOL)
    assert result.returncode == 0
    assert [rank["sealed_bytes_device"] > rank["sealed_bytes_host"] for rank in counters(tmp_path)] == [True, True]
