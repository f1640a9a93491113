"""What a 512 KiB message costs on the device engine over verbs. All are exact counts, on softgpu and a mock NIC."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench.harness import KIB, Bench
from bench.results import Row, Target

ORDER = 85
HOST = Row("Bytes through host memory, GPU staging, 512 KiB messages", "payload", Target("at most", 0.02), "KiB")
PROXY = "Instructions on NCCL's proxy thread to {} a 512 KiB record over verbs"
SEND, RECEIVE = (Row(PROXY.format(verb), target=Target("at most", 5000)) for verb in ("send", "receive"))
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
        rounds = json.loads(bench.execute(*words, variables=variables).stdout)
        counters = json.loads(stats.read_text())
    if counters["helper_bytes"] or any(
        each["host_bytes"] + each["device_bytes"] < each["payload_bytes"] for each in rounds
    ):
        raise RuntimeError("workers and the mock NIC did not carry all of the payload")

    def column(name: str, unit: int = 1) -> list[float]:
        return [each[name] / unit for each in rounds]

    yield replace(HOST, ours=column("host_bytes", KIB), theirs=column("payload_bytes", KIB))
    yield replace(SEND, ours=column("sender_instructions"))
    yield replace(RECEIVE, ours=column("receiver_instructions"))
    yield replace(ROUND_TRIPS, ours=column("round_trips"))
