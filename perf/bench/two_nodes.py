"""Jobs on the two nodes that probes/two-nodes.sh makes."""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench.harness import MIB, Bench, Measurement, Unavailable

SCRIPT = Path(__file__).parent / "probes/two-nodes.sh"


def require_fair_paths(traffic: Mapping[str, Mapping[str, Mapping[str, float]]]) -> None:
    """By a node's byte counters, a whole vector crossed the link, and its own ranks did not talk by TCP."""
    for size, contenders in traffic.items():
        for name, sent in contenders.items():
            if int(size) >= MIB and (sent["link"] < 0.9 * int(size) or sent["loopback"] > 0.05 * int(size)):
                raise RuntimeError(f"for {size} bytes, {name} took the wrong paths: {sent}")


@dataclass
class Nodes:
    bench: Bench
    gigabits: int  # 0 is loopback
    ranks_per_node: int
    element: str = "float32"  # or int32
    settings: Mapping[str, str] = field(default_factory=dict)
    round_trip: int = 0  # milliseconds, in place of a limit on the rate

    def __str__(self) -> str:
        link = f"{self.gigabits} Gbit/s" if self.gigabits else "loopback"
        return f"2 nodes of {self.ranks_per_node}, " + (f"{self.round_trip} ms round trip" if self.round_trip else link)

    def launch(self, *command: object, profile: str = "") -> str:
        if not (self.bench.build / "perf/allreduce").exists():
            raise Unavailable("the build found no MPI")
        key = base64.b64encode(os.urandom(32)).decode()
        variables = {"HUSHRING_KEY": key, "HUSHRING_KEY_FILE": "", "HUSHRING_PROFILE": profile, **self.settings}
        link = f"{self.round_trip}ms" if self.round_trip else self.gigabits
        return self.bench.execute(SCRIPT, link, self.ranks_per_node, *command, variables=variables).stdout

    def allreduce(
        self, contenders: Sequence[str], sizes: Sequence[int], rounds: int, seconds: float, profile: str = ""
    ) -> Measurement:
        words = [
            self.bench.build / "perf/allreduce",
            self.element,
            rounds,
            seconds,
            ",".join(map(str, sizes)),
            *contenders,
        ]
        try:
            findings = json.loads(self.launch(*words, profile=profile))
        except Unavailable as reason:
            return Measurement(skipped=str(reason))
        if self.gigabits or self.round_trip:
            require_fair_paths(findings["traffic"])
        self.bench.results.facts |= findings["facts"]
        return Measurement(findings["samples"])
