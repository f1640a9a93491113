"""HEAR's allreduce: its speed beside Open MPI's unencrypted one, and exact counts of the bytes that it sends."""

import json
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.harness import MIB, Bench, Measurement
from bench.results import Row, Target
from bench.two_nodes import Nodes

ORDER = 44
NODES, SIZE = 8, 4 * MIB  # the largest call that NCCL makes from its own buffers
TYPES = {"fp32": 7, "bf16": 9}
FRONTS = {"api": "C API", "api-shared": "C API, shared exponents", "collnet": "CollNet"}
RINGS = (("api", "fp32", 1.3), ("api-shared", "fp32", 1.05), ("collnet", "fp32", 1.3), ("collnet", "bf16", 1.55))


def sent(bench: Bench, front: str, element: str, counter: str, **settings: str) -> list[float]:
    """What a node sends for one allreduce, in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        stats = Path(folder) / "stats.json"
        variables = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "hushring", "NCCL_COLLNET_ENABLE": "1"}
        settings = {"engine": "host", "stats_file": str(stats), "aggregator": ""} | settings
        variables |= {f"HUSHRING_{name.upper()}": value for name, value in settings.items()}
        bench.execute(bench.build / "perf/wire_bytes", front, NODES, TYPES[element], SIZE, variables=variables)
        counters = json.loads(stats.read_text())
    if counters["masked_bytes"] != (NODES * SIZE if settings["allreduce"] == "hear" else 0):
        raise RuntimeError(f"with {settings}, {counters['masked_bytes']} bytes were masked")
    return [counters[counter] / NODES / MIB]


def masked(bench: Bench, front: str, element: str, **settings: str) -> list[float]:
    return sent(bench, front, element, "wire_bytes_sent", allreduce="hear", verify="on", **settings)


@contextmanager
def aggregator(bench: Bench) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [str(bench.build / "bin/hushring"), "aggregate", "--listen", address]
    with subprocess.Popen(command, env={}, stderr=subprocess.DEVNULL) as server:
        try:
            yield address
        finally:
            server.terminate()


def rates(times: Measurement, size: int) -> Measurement:
    samples = {
        key: {name: [size / 1e3 / each for each in rounds] for name, rounds in contenders.items()}
        for key, contenders in times.samples.items()
    }
    return Measurement(samples, times.skipped)


def run(bench: Bench) -> Iterator[Row]:
    nodes = Nodes(bench, 0, 1, "int32", {"HUSHRING_ALLREDUCE": "hear", "HUSHRING_VERIFY": "off"})
    times = nodes.allreduce(["hushring", "mpi"], [16 * MIB], bench.rounds, bench.seconds / 2)
    row = Row(
        f"Masked int32 allreduce of 16 MiB, unverified, {nodes}", "Open MPI, in clear", Target("at least", 0.9), "GB/s"
    )
    yield rates(times, 16 * MIB).fill(row, "mpi")

    # The payload of a sealed ring is what a plain one sends.
    ring = sent(bench, "api", "fp32", "sealed_bytes_host", allreduce="gcm", algo="ring")
    for front, element, bound in RINGS:
        what = f"Bytes sent, masked {element} ring of {NODES} nodes, {FRONTS[front]}"
        yield Row(what, "plain ring", Target("at most", bound), "MiB", masked(bench, front, element, algo="ring"), ring)
    with aggregator(bench) as address:
        for front, bound in (("api", 0.85), ("api-shared", 0.6), ("collnet", 0.85)):
            what = f"Bytes sent, masked fp32 of {NODES} nodes with an aggregator, {FRONTS[front]}"
            ours = masked(bench, front, "fp32", algo="auto", aggregator=address)
            yield Row(what, "plain ring", Target("at most", bound), "MiB", ours, ring)
