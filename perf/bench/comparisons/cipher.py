"""The host engine beside the library that it calls."""

from collections.abc import Iterator

from bench.harness import KIB, Bench
from bench.results import Row, Target

ORDER = 10


def run(bench: Bench) -> Iterator[Row]:
    # Opening also copies the verified plaintext out.
    for operation, least in ("seal", 0.85), ("open", 0.7):
        row = Row(f"Host {operation} with framing, 512 KiB, one core", "ipsec-mb", Target("at least", least), "GB/s")
        yield bench.probe(operation, ["hushring", "ipsec-mb"], [512 * KIB]).fill(row, "ipsec-mb")
