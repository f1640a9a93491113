"""HEAR's host passes beside AES-CTR, of which masking needs two streams and unmasking one."""

from collections.abc import Iterator
from dataclasses import replace

from bench.harness import MIB, Bench
from bench.results import Row, Target

ORDER = 15
PEERS = {"ipsec-mb": "ipsec-mb's AES-CTR", "mask-int32": "int32 mask"}
ROWS = (
    ("int32 mask, unverified", "mask-int32", "ipsec-mb", 0.3),
    ("int32 unmask, unverified", "unmask-int32", "ipsec-mb", 0.5),
    ("float32 exponents, convert and mask, unverified", "mask-float32", "mask-int32", 0.5),
    ("float32 shared exponents, convert and mask, unverified", "mask-float32-shared", "mask-int32", 0.5),
    ("float32 exponents, convert and mask, verified", "mask-float32-verified", "mask-int32", None),
    ("float32 unmask and convert, verified", "unmask-float32-verified", "mask-int32", None),
)


def run(bench: Bench) -> Iterator[Row]:
    found = bench.probe("mask", ["ipsec-mb", *(contender for _, contender, _, _ in ROWS)], [MIB])
    for what, ours, peer, least in ROWS:
        row = Row(f"Host {what}, 1 MiB, one core", PEERS[peer], Target("at least", least) if least else None, "GB/s")
        if found.skipped:
            yield replace(row, skipped=found.skipped)
        else:
            yield replace(row, ours=found.samples[str(MIB)][ours], theirs=found.samples[str(MIB)][peer])
