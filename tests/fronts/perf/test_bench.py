"""That the benchmarks run, and the targets that are exact counts. No time is judged here."""

import json
import sys

import pytest
from programs import run

from bench.comparisons.long_link import distant_nodes
from bench.comparisons.proxy_calls import ITERATIONS, calls_during_transfers
from bench.comparisons.selection import FORCED
from bench.comparisons.selection import rows as selection_rows
from bench.harness import MIB, Bench, Measurement
from bench.results import Results, Row, Target
from bench.two_nodes import require_fair_paths
from harness.paths import BUILD, ROOT


def bench(folder, *words, status=0):
    command = [sys.executable, "-B", "-m", "bench", "--build", BUILD, "--output", folder, *words]
    assert run(*command, PYTHONPATH=str(ROOT / "perf")).returncode == status
    return json.loads((folder / "results.json").read_text())["rows"]


def test_the_timed_comparisons_give_a_table_and_a_page(tmp_path):
    rows = bench(tmp_path, "cipher", "stream", "link", "latency", "--rounds=1", "--seconds=0.001", "--no-curves")
    assert len(rows) == 7
    assert all(row["skipped"] or row["figure"] == row["ours"][0] / row["theirs"][0] > 0 for row in rows)
    assert (tmp_path / "targets.png").read_bytes().startswith(b"\x89PNG")

    page = tmp_path / "page.md"
    page.write_text("before\n<!-- figures -->\nstale\n<!-- end of figures -->\nafter\n")
    bench(tmp_path, "--publish", page)
    table = (tmp_path / "results.md").read_text()
    assert page.read_text() == f"before\n<!-- figures -->\n{table}\n<!-- end of figures -->\nafter\n"
    if reasons := {row["skipped"] for row in rows} - {""}:
        pytest.skip("; ".join(reasons))


def test_the_network_comparisons_run(tmp_path):
    rows = bench(tmp_path, "networks", "--rounds=1", "--seconds=0.001")
    assert len(rows) == 2
    if reasons := {row["skipped"] for row in rows} - {""}:
        pytest.skip("; ".join(reasons))
    assert all(row["figure"] == row["ours"][0] / row["theirs"][0] > 0 for row in rows)


def test_the_mask_comparison_runs(tmp_path):
    rows = bench(tmp_path, "mask", "--rounds=1", "--seconds=0.001")
    assert len(rows) == 6
    if reasons := {row["skipped"] for row in rows} - {""}:
        pytest.skip("; ".join(reasons))
    assert all(row["figure"] == row["ours"][0] / row["theirs"][0] > 0 for row in rows)


def test_the_mpi_comparison_runs(tmp_path):
    rows = bench(tmp_path, "mpi", "--rounds=1", "--seconds=0.001")
    assert len(rows) == 3
    if reasons := {row["skipped"] for row in rows} - {""}:
        pytest.skip("; ".join(reasons))
    assert all(row["figure"] == row["ours"][0] / row["theirs"][0] > 0 for row in rows)


def test_the_allreduce_comparisons_run(tmp_path):
    rows = bench(tmp_path, "allreduce", "selection", "--rounds=1", "--seconds=0.001", "--no-curves")
    assert len(rows) == 14
    if reasons := {row["skipped"] for row in rows} - {""}:
        pytest.skip("; ".join(reasons))
    assert all(row["figure"] == row["ours"][0] / row["theirs"][0] > 0 for row in rows)


def test_masked_blocks_share_their_rounds_on_a_link_that_is_really_long(tmp_path):
    stats = tmp_path / "stats.json"
    nodes = distant_nodes(Bench(BUILD, 1, 0.001, False), HUSHRING_STATS_FILE=f"{stats}.%h", HUSHRING_VERIFY="off")
    nodes.element = "int32"
    if reason := nodes.allreduce(["ring"], [4 * MIB], 1, 0.001).skipped:
        pytest.skip(reason)
    counters = [json.loads(file.read_text()) for file in tmp_path.glob("stats.json.*")]
    assert len(counters) == 2
    for each in counters:  # one ring for all four blocks
        assert (
            each["masked_bytes"] == 4 * MIB * each["collectives"]
            and each["network_rounds"] == 2 * each["collectives"] > 0
        )


@pytest.mark.parametrize("sent", [{"link": 100, "loopback": 0}, {"link": MIB, "loopback": MIB}])
def test_traffic_that_avoids_the_link_or_shared_memory_is_refused(sent):
    require_fair_paths({str(MIB): {"mpi": {"link": MIB, "loopback": 100}}})
    with pytest.raises(RuntimeError, match="mpi took the wrong paths"):
        require_fair_paths({str(MIB): {"mpi": sent}})


def test_auto_is_judged_against_each_sizes_best_algorithm():
    slow = {name: [99.0] for name in FORCED}
    samples = {"16": slow | {"hushring": [2.0], "rd": [2.0]}, "64": slow | {"hushring": [16.0], "ring": [4.0]}}
    mean, worst = selection_rows("auto", Measurement(samples))
    assert mean.figures() == pytest.approx([2]) and worst.figures() == [4] and worst.what.endswith("64 B")


def test_a_broken_program_fails_the_run(tmp_path):
    [row] = bench(tmp_path, "latency", "--build", tmp_path, status=1)
    assert row["verdict"] == "FAILED" and "perf/probe" in row["failed"]


def test_verdicts_follow_the_median_of_the_ratios(tmp_path):
    def row(relation, bound):
        return Row("what", "peer", Target(relation, bound), "", [1, 8, 30], [2, 10, 10])

    rows = [
        row("at least", 0.8),
        row("at least", 0.81),
        row("at most", 0.8),
        row("at most", 0.79),
        Row("", skipped="!"),
    ]
    Results(rows=rows).save(tmp_path / "results.json")
    loaded = Results.load(tmp_path / "results.json").rows
    assert [row.verdict() for row in loaded] == ["met", "MISSED", "met", "MISSED", "skipped"]


def test_messages_allocate_nothing_and_connections_share_memory_and_threads(tmp_path):
    *counts, pinned = [row for row in bench(tmp_path, "footprint") if "CPU time" not in row["what"]]
    assert [row["verdict"] for row in counts] == ["met"] * 5
    assert 250 < pinned["figure"] <= 256  # MiB


def test_proxy_threads_make_no_cuda_call_during_transfers(tmp_path):
    in_transfers, for_a_collective = bench(tmp_path, "proxy_calls", "--check")
    assert in_transfers["ours"] == [0] and 0 < for_a_collective["ours"][0] <= 4


def test_a_record_over_verbs_keeps_to_its_counts(tmp_path):
    rows = bench(tmp_path, "verbs")
    if reason := rows[0]["skipped"]:
        pytest.skip(reason)
    host_bytes, *instructions, round_trips = rows
    assert host_bytes["verdict"] == round_trips["verdict"] == "met"
    assert all(1000 < row["ours"][0] < 10_000 for row in instructions)  # they vary with the CPU and its libraries


def test_a_call_on_a_proxy_thread_would_be_seen():
    def rank(pid, intruder):
        proxies = f"h:{pid}:{pid}1 [0] NCCL INFO [Proxy Service]\nh:{pid}:{pid}2 [0] NCCL INFO [Proxy Progress]\n"
        launches = [(pid, "cuLaunchKernelEx")] * (ITERATIONS + 1)
        calls = [(f"{pid}1", "cudaHostAlloc"), *launches, intruder, (pid, "cudaStreamQuery"), (f"{pid}1", "cudaFree")]
        return proxies + "".join(f"softgpu[{pid}]: thread {thread}: {name}\n" for thread, name in calls)

    assert calls_during_transfers(rank(7, (72, "cudaMemcpy")) + rank(8, (83, "cudaLaunchKernel"))) == ["cudaMemcpy"]
