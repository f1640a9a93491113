"""The stats files of jobs on the C API."""

import json
import os
import signal
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.evidence import report, summaries
from harness.namespaces import require_namespaces
from harness.node import join_all, together
from harness.paths import HUSHRING
from harness.waiting import wait_for

NUMBERS = bytes(40_000)


@pytest.fixture
def rank(rank):
    return partial(rank, HUSHRING_SUMMARY=None)


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def test_a_file_names_its_job_rank_and_peers(rank):
    ranks = [rank(HUSHRING_JOB='job "7"') for _ in range(2)]
    join_all(ranks)
    together(ranks, "allreduce", lambda _: (NUMBERS, "ring"))
    files = [each.stats() for each in ranks]
    version = subprocess.check_output([HUSHRING, "--version"], text=True).split()[1]
    for number, (stats, other) in enumerate(zip(files, reversed(files), strict=True)):
        expected = {"version": version, "host": socket.gethostname(), "pid": ranks[number].process.pid}
        expected |= {"job": 'job "7"', "rank": number, "ranks": 2, "guard": "absent", "uncovered": [], "exited": True}
        assert {name: stats[name] for name in expected} == expected
        assert time.time() - 300 < stats["started"] <= stats["time"] <= time.time()
        [peer], [mirror] = stats["peers"], other["peers"]
        assert (peer["name"], peer["transport"]) == (f"{other['host'][:44]} pid {other['pid']}", "tcp")
        # The ranks also trade a few messages of their own, and the last may find its receiver gone.
        assert len(NUMBERS) <= mirror["received_bytes"] <= peer["sent_bytes"] < len(NUMBERS) + 4096
    line = f"cipher aes128-gcm, engine host, transport tcp, guard absent, key fingerprint {files[0]['key_fingerprint']}"
    assert [summaries(each.log()) for each in ranks] == [[line], []]
    assert report(*(each.stats_file for each in ranks))["ok"]


def test_the_summary_comes_once_and_can_be_turned_off(rank):
    loud, quiet = rank(), rank(HUSHRING_SUMMARY=" Off ")
    for each in (loud, quiet) * 2:
        join_all([each])
    assert [len(summaries(each.log())) for each in (loud, quiet)] == [1, 0]


def test_a_file_outlives_signals_and_rests_without_traffic(rank):
    ranks, idle = [rank() for _ in range(2)], rank()
    join_all([idle])
    join_all(ranks)
    together(ranks, "allreduce", lambda _: (NUMBERS, "ring"))
    for each in ranks:
        assert wait_for(lambda each=each: read(each.stats_file).get("sealed_bytes_host", 0) >= len(NUMBERS), 30)
        caught = int(Path(f"/proc/{each.process.pid}/status").read_text().split("SigCgt:")[1].split()[0], 16)
        assert not caught >> (signal.SIGTERM - 1) & 1
    rested, busy = os.stat(idle.stats_file), os.stat(ranks[0].stats_file)
    together(ranks, "allreduce", lambda _: (NUMBERS, "ring"))
    for each in ranks:
        assert wait_for(lambda each=each: read(each.stats_file)["sealed_bytes_host"] >= 2 * len(NUMBERS), 30)
    # A new file has taken the old one's place, so no reader saw a part.
    assert os.stat(ranks[0].stats_file).st_ino != busy.st_ino
    assert os.stat(idle.stats_file).st_mtime_ns == rested.st_mtime_ns

    for each, ending in zip(ranks, (signal.SIGTERM, signal.SIGKILL), strict=True):
        each.kill_or_stop(ending)
        assert not read(each.stats_file)["exited"]
    found = report(*(each.stats_file for each in ranks))
    assert found["ok"] and found["notes"][0].startswith("ranks 0-1: killed or still running")


def test_prometheus_reads_a_prom_file_whose_names_stay_text(rank, tmp_path):
    require_namespaces()
    host = 'a"b\\c\n{d}\x1b,e="'
    rename = ["unshare", "--uts", "sh", "-c", 'printf %s "$0" >/proc/sys/kernel/hostname && exec "$@"']
    files = [tmp_path / f"{number}.prom" for number in range(2)]
    ranks = [
        rank(HUSHRING_STATS_FILE=files[0], HUSHRING_JOB=host),
        rank(HUSHRING_STATS_FILE=files[1], HUSHRING_JOB=host, within=[*rename, host.replace("\n", "\t")]),
    ]
    join_all(ranks)
    together(ranks, "allreduce", lambda _: (NUMBERS, "ring"))
    for each in ranks:
        each.exit()
    samples = [
        sample
        for file in files
        for family in text_string_to_metric_families(file.read_text())
        for sample in family.samples
    ]
    # node_exporter refuses a time stamp, and a series that two files share.
    assert len({(sample.name, *sorted(sample.labels.items())) for sample in samples}) == len(samples)
    assert all(sample.timestamp is None for sample in samples)
    first = {sample.name: sample for sample in samples if sample.labels["rank"] == "0"}
    shown = 'a"b\\c?{d}?,e="'
    assert first["hushring_peer_sent_bytes_total"].labels["peer"] == f"{shown} pid {ranks[1].process.pid}"
    assert (
        first["hushring_peer_sent_bytes_total"].value >= first["hushring_sealed_bytes_host_total"].value >= len(NUMBERS)
    )
    assert {"job_name": shown, "engine": "host", "ranks": "2"}.items() <= first["hushring_info"].labels.items()
    assert report(*files)["ok"]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"RANK": 3, "WORLD_SIZE": 8, "SLURM_PROCID": 0, "SLURM_NTASKS": 2}, (3, 8)),
        ({"SLURM_PROCID": 1, "SLURM_NTASKS": 2}, (1, 2)),
        ({"RANK": "many", "WORLD_SIZE": 8}, (0, 1)),
    ],
)
def test_the_launcher_places_a_process_unless_a_communicator_is_larger(rank, variables, place):
    alone = rank(**variables)
    join_all([alone])
    stats = alone.stats()
    assert (stats["rank"], stats["ranks"]) == place and bool(summaries(alone.log())) == (place[0] == 0)
