"""What the plugin allocates, pins and spends. All but the idle CPU time are exact counts."""

import json
from collections.abc import Iterator

from bench.harness import MIB, Bench
from bench.results import Row, Target

ORDER = 70
TWICE = Target("at most", 2)
# With helpers, whatever this machine would choose.
VARIABLES = {"HUSHRING_THREADS": "3"}


def run(bench: Bench) -> Iterator[Row]:
    for engine, launcher in ("host", []), ("device", [bench.build / "tests/bin/on-gpu", "--"]):
        found = json.loads(bench.execute(*launcher, bench.build / "perf/footprint", engine, variables=VARIABLES).stdout)
        few, many, allocations = found["8"], found["256"], found["allocations"]
        if not allocations["while_setting_up"]:
            raise RuntimeError("the counter of allocations does not see the plugin's")
        each = allocations["in_steady_state"] / allocations["messages"]
        yield Row(f"Heap allocations per message, {engine} engine", target=Target("at most", 0), ours=[each])
        what = f"Threads for 256 connections, {engine} engine"
        yield Row(what, "8 connections", TWICE, "", [many["threads"]], [few["threads"]])
        if engine == "host":
            yield Row(
                "Idle CPU time, 256 connections", "", Target("at most", 0.5), "% of a core", [found["idle_percent"]]
            )
            continue
        if few["pinned_bytes"] < 16 * MIB:
            raise RuntimeError("the count of pinned memory has missed the staging")
        pinned = [many["pinned_bytes"] / MIB]
        yield Row(
            "Pinned memory for 256 connections", "8 connections", TWICE, "MiB", pinned, [few["pinned_bytes"] / MIB]
        )
        yield Row("Pinned memory for a GPU, by default", "", Target("at most", 256), "MiB", pinned)
