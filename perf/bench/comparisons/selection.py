"""What `auto` loses to the best forced algorithm, by the model's defaults and with a tuned profile."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

from bench.harness import Bench, Measurement, Unavailable
from bench.results import Curve, Row, Target
from bench.two_nodes import Nodes

ORDER = 44
FORCED = ["rd", "rs", "ring", "sl-rd", "sl-rs", "sl-a", "ml-rd", "ml-rs", "ml-ring", "bruck"]
SIZES = [16 * 4**i for i in range(12)]
BEST = "best forced"


def beside_the_best(measured: Measurement) -> dict[str, tuple[list[float], list[float]]]:
    """By size, the rounds of auto and of the algorithm with the least median."""
    return {
        size: (samples["hushring"], min((samples[name] for name in FORCED), key=median))
        for size, samples in measured.samples.items()
    }


def rows(what: str, measured: Measurement) -> Iterator[Row]:
    mean = Row(f"{what}: geometric mean", BEST, Target("at most", 1.1), "us", skipped=measured.skipped)
    worst = replace(mean, what=f"{what}: worst size", target=Target("at most", 1.25))
    if pairs := beside_the_best(measured):
        mean.ours, mean.theirs = ([geometric_mean(median(pair[side]) for pair in pairs.values())] for side in (0, 1))
        each = (replace(worst, what=f"{worst.what}, {size} B", ours=a, theirs=b) for size, (a, b) in pairs.items())
        worst = max(each, key=lambda row: median(row.figures()))
    yield from (mean, worst)


def run(bench: Bench) -> Iterator[Row]:
    nodes = Nodes(bench, gigabits=10, ranks_per_node=2)
    # A trial of the benchmark itself has no time for the long sizes.
    trial = bench.rounds < 3
    sizes = SIZES[:2] if trial else SIZES

    def measure(profile: str) -> Measurement:
        return nodes.allreduce(["hushring", *FORCED], sizes, min(bench.rounds, 9), bench.seconds / 20, profile)

    untuned = measure("")
    yield from rows(f"auto, {nodes}", untuned)
    if bench.curves and untuned.samples:
        shown = ("hushring", "rd", "ring", "sl-rd", "ml-rd", "ml-ring")
        samples = {size: {name: each[name] for name in shown} for size, each in untuned.samples.items()}
        bench.results.curves.append(Curve("allreduce", f"Allreduce, {nodes}", "us", samples))

    with tempfile.TemporaryDirectory() as folder:
        profile = str(Path(folder) / "profile.json")
        try:
            nodes.launch(bench.build / "bin/hushring", "tune", "--collectives", "-o", profile, *["--quick"] * trial)
            tuned = measure(profile)
        except Unavailable as reason:
            tuned = Measurement(skipped=str(reason))
    yield from rows("auto, the same, tuned", tuned)
