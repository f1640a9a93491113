"""A stream through the plugin on loopback, beside plain TCP and TLS."""

from collections.abc import Iterator

from bench.harness import KIB, Bench
from bench.results import Curve, Row, Target

ORDER = 20
CONTENDERS = ["hushring", "tcp", "tls"]


def run(bench: Bench) -> Iterator[Row]:
    what = "Stream of 512 KiB messages, loopback"
    measured = bench.probe("stream", CONTENDERS, [512 * KIB])
    yield measured.fill(Row(what, "plain TCP", Target("at least", 0.7), "GB/s"), "tcp")
    # Releases after 3.0 have AES-GCM for VAES.
    old = bench.results.facts.get("openssl", "").startswith("3.0.")
    yield measured.fill(Row(what, "TLS 1.3", Target("at least", 2 if old else 1.2), "GB/s"), "tls")
    bench.sweep(Curve("stream", "Stream on loopback", "GB/s"), "stream", CONTENDERS)
