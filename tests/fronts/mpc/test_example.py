"""examples/mpc, on two GPUs for each party."""

import re

STEPS = 2


def test_secret_training_matches_plaintext_on_the_best_split(parties):
    parties.describe(3)
    for number in range(3):
        parties.start("mpc_train", number, 2, STEPS, gpus=2 if number < 2 else 0)
    statuses, outputs = parties.finish()
    assert statuses == [0, 0, 0]

    for output in outputs[:2]:
        before, after, plain = map(float, re.search(r"loss (\S+) before, (\S+) after .* and (\S+) in", output).groups())
        assert after < 0.7 * before
        assert abs(after - plain) < 1e-3
        assert float(re.search(r"weights match .* is (\S+)", output)[1]) < 5e-4

    cuts = {int(re.search(r"stage 1 has layers (\d)", output)[1]) for output in outputs[:2]}
    lines = [line for line in outputs[0].splitlines() if line.startswith("stage")]
    first, second = ([tuple(map(int, pair)) for pair in re.findall(r"(\d+)/(\d+)", line)] for line in lines)

    def step_time(cut):
        forward, backward = (
            [sum(layer[way] for layer in part) for part in (first[:cut], second[cut:])] for way in (0, 1)
        )
        return sum(forward) + sum(backward) + 3 * (max(forward) + max(backward))

    assert cuts == {min(range(1, 4), key=step_time)}
    for number in range(2):
        counters = parties.counters(number)
        assert counters["shared_memory_bytes"] == 0
        assert counters["sealed_bytes_device"] > 10 * counters["sealed_bytes_host"]
