"""The torch.distributed backend beside Gloo, which sends in clear."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from bench.harness import MIB, Bench, Measurement, Unavailable
from bench.results import Row, Target
from bench.two_nodes import Nodes

ORDER = 48
ROOT = Path(__file__).parents[3]
PYTHON = ROOT / ".deps/torch/bin/python"


def measure(nodes: Nodes, what: str, size: int, variables: Mapping[str, str] | None = None) -> Measurement:
    if not PYTHON.exists():
        return Measurement(skipped="needs PyTorch: run scripts/setup-torch.sh")
    build = nodes.bench.build
    program = [
        *("env", f"PYTHONPATH={build}/python", f"PYTHONPYCACHEPREFIX={build}/tests/torch/pycache"),
        *(f"{name}={value}" for name, value in (variables or {}).items()),
        *(PYTHON, ROOT / "perf/bench/probes/torch_pair.py"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        try:
            findings = json.loads(nodes.launch(*program, what, size, nodes.bench.rounds, f"{folder}/store"))
        except Unavailable as reason:
            return Measurement(skipped=str(reason))
    nodes.bench.results.facts |= findings["facts"]
    return Measurement(findings["samples"])


def run(bench: Bench) -> Iterator[Row]:
    nodes = Nodes(bench, 0, 1)
    row = Row(f"PyTorch allreduce of 25 MiB, {nodes}", "Gloo, in clear", Target("at most", 0.8), "ms")
    yield measure(nodes, "allreduce", 25 * MIB).fill(row, "gloo")
    nodes = Nodes(bench, 10, 1)
    row = Row(f"DDP step with 100 MB of gradients, {nodes}", "Gloo, in clear", Target("at most", 1.03), "ms")
    yield measure(nodes, "ddp", 100_000_000).fill(row, "gloo")
