"""A process is lost after each step of connecting, sending and a collective: on the plugin's tables and the C API."""

import random

import pytest
from blows import BLOWS, campaign, possible, report
from harness.job import AGGREGATOR
from harness.job import HEAR
from harness.environment import SOAK
from harness.job import Setup
from harness.processes import side_by_side

# A setup, its victim, and the long form's stride through the steps. With 3, each step still gets one of the blows.
ON_THE_HOST = [
    (Setup("api", "aabc"), 1, 3),
    (Setup("collnet", "abcd"), 1, 12),
    (Setup("api", "aaa"), 2, 3),
    (Setup("api", "abc", HEAR, aggregated=True), AGGREGATOR, 12),
    (Setup("api", "abc", HEAR, aggregated=True), 2, 18),
    (Setup("api", "aabc"), 0, 9),
    (Setup("api", "abcd", stored=True), 1, 6),
    (Setup("api", "aabb", HEAR), 3, 18),
    (Setup("collnet", "abc", HEAR), 0, 27),
    *((Setup("net", "ab"), victim, stride) for victim, stride in ((0, 3), (1, 1))),
    *((Setup("net", "ab", transport=each), victim, 3) for each in ("ucx", "plugin") for victim in (0, 1)),
]
ON_THE_GPU = [
    (Setup("net", "ab", engine="device"), 0, 9),
    (Setup("collnet", "ab", engine="device"), 1, 30),
    (Setup("api", "aab", engine="device"), 1, 45),
]


def sweep(folder, rows, blows, at_once, sample):
    """The long form has a job for each row and blow. The quick form has one blow at one step for some rows."""
    cases = [(*row, blow) for row in rows for blow in blows]
    cases = [case for case in cases if (case[0].transport, case[3]) != ("plugin", "partition")]  # it keeps to loopback
    if not SOAK:
        cases = random.Random(1).sample([case for case in cases if case[0].transport == "tcp"], sample)

    def run(case):
        setup, victim, stride, blow = case

        def choose(steps):
            return (
                steps[BLOWS.index(blow) * stride // 3 :: stride] if SOAK else [random.Random(str(case)).choice(steps)]
            )

        return campaign(folder, setup, victim, blow, choose)

    report(rows[0][0].engine, [finding for findings in side_by_side(run, cases, at_once) for finding in findings])


@pytest.mark.parametrize("blows", [BLOWS[:2], BLOWS[2:]], ids="-".join)
def test_on_the_host(tmp_path, blows):
    sweep(tmp_path, ON_THE_HOST, possible(blows), at_once=10, sample=3 * len(blows))


@pytest.mark.parametrize("blow", BLOWS if SOAK else BLOWS[:1])
def test_on_the_gpu(tmp_path, blow):
    sweep(tmp_path, ON_THE_GPU, possible([blow]), at_once=3, sample=1)
