"""Small messages through the plugin on loopback, beside plain TCP that spins."""

from collections.abc import Iterator

from bench.harness import Bench
from bench.results import Curve, Row, Target

ORDER = 40


def run(bench: Bench) -> Iterator[Row]:
    row = Row("Ping-pong at 64 B, loopback", "plain TCP", Target("at most", 1.25), "us")
    yield bench.probe("pingpong", ["hushring", "tcp"], [64]).fill(row, "tcp")
    bench.sweep(Curve("pingpong", "Half a round trip on loopback", "us"), "pingpong", ["hushring", "tcp", "tls"])
