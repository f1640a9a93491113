"""Runs the programs that measure, for the comparisons."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.results import Curve, Results, Row, Samples

KIB, MIB = 1 << 10, 1 << 20
UNAVAILABLE = 77  # the status of a program that cannot run on this machine
TIME_LIMIT = 180  # seconds for one program


class Unavailable(Exception):
    """This machine cannot make the measurement."""


@dataclass
class Measurement:
    samples: dict[str, Samples] = field(default_factory=dict)  # by message size
    skipped: str = ""

    def at(self, size: int) -> "Measurement":
        return self if self.skipped else Measurement({str(size): self.samples[str(size)]})

    def fill(self, row: Row, peer: str) -> Row:
        """The row with the figures of the one size that was measured."""
        if self.skipped:
            return replace(row, skipped=self.skipped)
        (samples,) = self.samples.values()
        return replace(row, ours=samples["hushring"], theirs=samples[peer])


@dataclass
class Bench:
    build: Path
    rounds: int
    seconds: float  # for each contender in each round
    curves: bool
    results: Results = field(default_factory=Results)

    def execute(self, *command: object, variables: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
        words = [str(word) for word in command]
        environment = {**os.environ, **(variables or {})}
        done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT)
        if done.returncode == UNAVAILABLE:
            raise Unavailable(done.stderr.strip())
        if done.returncode:
            raise RuntimeError(f"`{' '.join(words)}` ended with status {done.returncode}: {done.stderr[-600:].strip()}")
        return done

    def probe(self, name: str, contenders: Sequence[str], sizes: Sequence[int], gigabits: int = 0) -> Measurement:
        # A curve shows a shape and decides nothing, so it takes less time.
        rounds, seconds = (self.rounds, self.seconds) if len(sizes) == 1 else (min(self.rounds, 5), self.seconds / 3)
        options = {"bytes": ",".join(map(str, sizes)), "rounds": rounds, "seconds": seconds, "gbit": gigabits}
        words = [name, *contenders, *(f"--{option}={value}" for option, value in options.items())]
        try:
            findings = json.loads(self.execute(self.build / "perf/probe", *words).stdout)
        except Unavailable as reason:
            return Measurement(skipped=str(reason))
        self.results.facts |= findings["facts"]
        return Measurement(findings["samples"])

    def sweep(self, curve: Curve, probe: str, contenders: Sequence[str], gigabits: int = 0) -> None:
        if self.curves and (found := self.probe(probe, contenders, [64 * 4**i for i in range(9)], gigabits).samples):
            self.results.curves.append(replace(curve, samples=found))
