"""`hushring report` on made-up jobs. test_stats.py and test_nccl.py give it real files."""

import json
import random
import subprocess

import pytest

from harness.evidence import report
from harness.paths import HUSHRING

NOW = 1_800_000_000


def stats(rank, ranks, /, **changes):
    peers = [
        {"name": f"node{peer // 8} pid {100 + peer}", "transport": "tcp", "sent_bytes": 10**10, "sending_seconds": 2.0}
        for peer in {(rank + 1) % ranks, (rank - 1) % ranks} - {rank}
    ]
    own = {"version": "0.2.0", "time": NOW, "started": NOW - 600, "exited": True, "host": f"node{rank // 8}"}
    own |= {"pid": 100 + rank, "job": "7", "rank": rank, "ranks": ranks, "more_ranks": [], "cipher": "aes128-gcm"}
    own |= {"engine": "device", "transport": "tcp", "key_fingerprint": "ab" * 8, "guard": "on", "uncovered": []}
    return own | {"auth_failures": 0, "peers": peers} | changes


@pytest.fixture
def write(tmp_path):
    def call(name, contents):
        path = tmp_path / f"{name}.json"
        path.write_bytes(contents if isinstance(contents, bytes) else json.dumps(contents).encode())
        return path

    return call


@pytest.fixture
def job(write):
    return [write(rank, stats(rank, 4)) for rank in range(4)]


def text(*paths):
    result = subprocess.run([HUSHRING, "report", *paths], capture_output=True, text=True, timeout=120)
    return result.returncode, result.stdout


def test_a_whole_job_is_sealed(job, write, tmp_path):
    write("agent", stats(0, 1, rank=None, ranks=None, pid=1, engine="guard", peers=[]))
    status, output = text(tmp_path, job[0])
    assert status == 0 and output.endswith("\nEvery rank is here, and was sealed.\n")
    assert output.startswith(f'Job "7", key fingerprint {"ab" * 8}: 4 of 4 ranks\n')
    rows = [line.split() for line in output.splitlines()[3:5]]
    assert rows[0] == ["device", "tcp", "aes128-gcm", "on", "0.2.0", "80.0", "GB", "0", "B", "ranks", "0-3"]
    assert rows[1][-3:] == ["1", "other", "process"]


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_missing_ranks_are_named(write, seed):
    chance = random.Random(seed)
    missing = set(chance.sample(range(30), chance.randrange(1, 20)))
    found = report(*(write(rank, stats(rank, 30)) for rank in set(range(30)) - missing))
    [detail] = (problem["detail"] for problem in found["problems"] if problem["kind"] == "missing_ranks")
    runs = [list(map(int, run.split("-"))) for run in detail.split(maxsplit=6)[6].split(", ")]
    assert {rank for run in runs for rank in range(run[0], run[-1] + 1)} == missing
    assert not found["ok"] and found["ranks_found"] == 30 - len(missing)


OTHER_JOBS = {
    "name": ({"job": "8"}, 'named "8"'),
    "key": ({"key_fingerprint": "cd" * 8}, "fingerprint is cdcd"),
    "size": ({"ranks": 16}, "has 16 ranks"),
    "earlier run": ({"started": NOW - 9000, "time": NOW - 8000}, "7400 s before this run began"),
}


@pytest.mark.parametrize(("changes", "cause"), OTHER_JOBS.values(), ids=OTHER_JOBS)
def test_a_file_from_another_job_is_named_and_fills_no_gap(job, write, changes, cause):
    other = write("other", stats(3, 4, pid=9, **changes))
    problems = report(other, *job[:3])["problems"]
    assert (problems[0]["kind"], problems[0]["file"]) == ("other_job", str(other)) and cause in problems[0]["detail"]
    assert problems[1]["detail"] == "there is no file of rank 3"


def test_a_file_of_a_run_just_before_fills_no_gap(job, write):
    [problem] = report(*job[:3], write("stale", stats(3, 4, pid=9)))["problems"]
    assert problem["detail"] == "there is no file of its peer node0 pid 103"


BROKEN = {
    "empty": (b"", "not JSON"),
    "cut": (json.dumps(stats(0, 4)).encode()[:100], "not JSON"),
    "a key": (b"c2VjcmV0c2VjcmV0c2VjcmV0c2VjcmV0c2VjcmV0c2U=\n", "not JSON"),
    "a list": (b"[1]", 'no valid "host"'),
    "deep": (b"[" * 100_000 + b"]" * 100_000, 'no valid "host"'),
    "another exporter's": (b"# HELP up 1\n", "not one of Hushring's"),
    "of the first release": ({"engine": "host", "wire_bytes_sent": 1}, "0.1.0"),
    "a rank too high": (stats(0, 4, rank=4), "impossible rank"),
    "a negative rank": (stats(0, 4, rank=-1), 'no valid "rank"'),
    "no list of what is in clear": (stats(0, 4, uncovered=None), 'no valid "uncovered"'),
    "a number for a name": (stats(0, 4, uncovered=[1]), "wrong kind"),
}


@pytest.mark.parametrize(("contents", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_is_named(job, write, contents, cause):
    found = report(*job, broken := write("broken", contents))
    [problem] = found["problems"]
    assert (problem["kind"], problem["file"], found["ranks_found"]) == ("broken_file", str(broken), 4)
    assert cause in problem["detail"] and "c2Vj" not in problem["detail"]


def test_nothing_to_read_proves_nothing(tmp_path):
    assert not report(tmp_path)["ok"]
    assert "cannot be opened: No such file" in report(tmp_path / "*.json")["problems"][0]["detail"]
    assert text()[0] == 2


def test_what_was_left_in_clear_is_named_as_text(job, write):
    write(1, stats(1, 4, uncovered=["libevil\x1b[2J\n.so", "NVSHMEM"]))
    write(2, stats(2, 4, uncovered=["NVSHMEM"]))
    status, output = text(*job)
    assert status == 1 and "NOT SEALED" in output and "\x1b" not in output
    found = {entry["what"]: entry["ranks"] for entry in report(*job)["in_clear"]}
    assert found == {"NVSHMEM": [1, 2], "libevil?[2J?.so": [1]}


def test_a_rank_that_failed_to_start_is_named(job, write):
    write(1, stats(1, 4, engine="none", key_fingerprint="none", error="no key"))
    assert report(*job)["problems"] == [{"kind": "failed", "file": str(job[1]), "detail": "set-up failed: no key"}]


def test_a_rank_that_was_killed_as_it_started_proves_nothing(job, write):
    write(1, stats(1, 4, engine="none", exited=False))
    assert [problem["file"] for problem in report(*job)["problems"]] == [str(job[1])]


def test_a_slow_peer_is_named_and_is_no_failure(job, write):
    for rank in (1, 3):
        slowed = stats(rank, 4)
        next(peer for peer in slowed["peers"] if peer["name"].endswith("102"))["sending_seconds"] = 20
        write(rank, slowed)
    found = report(*job)
    assert found["ok"] and found["median_bytes_per_second"] == 5e9
    assert [(peer["ranks"], peer["bytes_per_second"]) for peer in found["slow_peers"]] == [([2], 5e8)]
    assert "node0 pid 102  500.0 MB/s  5.0 GB/s  40.0 s" in text(*job)[1]


def test_ten_thousand_files_give_a_short_report(write):
    status, output = text(*(write(rank, stats(rank, 10_000)) for rank in range(10_000)))
    assert status == 0 and "10000 of 10000 ranks" in output and len(output.splitlines()) < 10
