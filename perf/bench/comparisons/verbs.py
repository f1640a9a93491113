"""What a 512 KiB message costs on the device engine over verbs. All are counts, on softgpu and a mock NIC."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench.harness import KIB, Bench
from bench.results import Row, Target

ORDER = 85
HOST = Row("Bytes through host memory, GPU staging, 512 KiB messages", "payload", Target("at most", 0.02), "KiB")
PROXY = "Instructions on NCCL's proxy thread to {} a 512 KiB record over verbs, {}"
# The budget is for a full link, on which NCCL keeps 8 in flight.
SEND, RECEIVE = (Row(PROXY.format(verb, "8 in flight"), target=Target("at most", 5000)) for verb in ("send", "receive"))
ROUND_TRIPS = Row("Round trips before a posted receive's data flows, verbs", target=Target("at most", 0))


def run(bench: Bench) -> Iterator[Row]:
    probe = bench.build / "perf/verbs"
    if not probe.exists():
        for row in HOST, SEND, RECEIVE, ROUND_TRIPS:
            yield replace(row, skipped="needs x86-64 and the headers of libibverbs")
        return
    with tempfile.TemporaryDirectory() as folder:
        stats = Path(folder) / "stats"
        # With the multiprocessors of an H100 a record becomes as many jobs as there.
        words = [
            bench.build / "tests/bin/on-gpu",
            "--sms",
            132,
            "--",
            probe,
            bench.build / "tests/lib/libmock-verbs.so",
        ]
        variables = {"ON_GPU": "softgpu", "HUSHRING_STATS_FILE": str(stats)}
        counts = json.loads(bench.execute(*words, variables=variables).stdout)
        counters = json.loads(stats.read_text())
    stream, alone = counts["stream"], counts["alone"]
    if counters["helper_bytes"] or stream["host_bytes"] + stream["device_bytes"] < stream["payload_bytes"]:
        raise RuntimeError("workers and the mock NIC did not carry all of the payload")
    yield replace(HOST, ours=[stream["host_bytes"] / KIB], theirs=[stream["payload_bytes"] / KIB])
    yield replace(SEND, ours=[stream["sender_instructions"]])
    yield replace(RECEIVE, ours=[stream["receiver_instructions"]])
    yield Row(PROXY.format("send", "alone"), ours=[alone["sender_instructions"]])
    yield Row(PROXY.format("receive", "alone"), ours=[alone["receiver_instructions"]])
    yield replace(ROUND_TRIPS, ours=[max(stream["round_trips"], alone["round_trips"])])
