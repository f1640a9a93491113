"""The plugin beside plain TCP across a link that tbf holds to 10 Gbit/s."""

from collections.abc import Iterator

from bench.harness import KIB, MIB, Bench
from bench.results import Curve, Row, Target

ORDER = 30
CONTENDERS = ["hushring", "tcp"]
GIGABITS = 10


def run(bench: Bench) -> Iterator[Row]:
    row = Row("Stream of 512 KiB messages, 10 Gbit/s link", "plain TCP", Target("at least", 0.97), "GB/s")
    yield bench.probe("stream", CONTENDERS, [512 * KIB], GIGABITS).fill(row, "tcp")
    row = Row("Ping-pong at 4 MiB, 10 Gbit/s link", "plain TCP", Target("at most", 1.05), "us")
    yield bench.probe("pingpong", CONTENDERS, [4 * MIB], GIGABITS).fill(row, "tcp")
    bench.sweep(Curve("link", "Stream across a 10 Gbit/s link", "GB/s"), "stream", [*CONTENDERS, "tls"], GIGABITS)
