"""hushring/mpc.hpp, with a process for each party. party.cu has the scenarios."""

import os

PARTY = "mpc_party" + os.environ.get("STANDARD", "14")


def run_pair(parties, scenario, stages):
    parties.describe(2)
    for number, count in enumerate(stages):
        parties.start(PARTY, number, scenario, *[-1] * count)
    return parties.finish()


def test_three_parties_exchange_on_stages_that_they_place_differently(parties):
    parties.describe(3)
    for number, gpus in enumerate([(0, 1), (0, 0), (0, 0)]):
        parties.start(PARTY, number, "transfers", *gpus, gpus=max(gpus) + 1)
    assert parties.finish()[0] == [0, 0, 0]
    for number in range(3):
        counters = parties.counters(number)
        assert counters["shared_memory_bytes"] == 0
        assert counters["sealed_bytes_device"] >= 8 * (2 * (4100 + 1 + 3 + 1) + 2 * 300)
        assert counters["sealed_bytes_host"] < 100


def test_padding_arrives_as_zeros(parties):
    parties.describe(2)
    for number in range(2):
        parties.start(PARTY, number, "padding", 0, gpus=1)
    assert parties.finish()[0] == [0, 0]
    for number in range(2):
        parties.start(PARTY, number, "padding", -1)
    assert parties.finish()[0] == [0, 0]


def test_misuse_is_refused_and_harms_nothing(parties):
    statuses, outputs = run_pair(parties, "misuse", (1, 1))
    assert statuses == [0, 0]
    assert outputs[1].splitlines() == [
        "refused: there is no stage 1 among 1",
        "refused: there is no party 2",
        *["refused: the buffer's lane is not set; get one from Party::lane"] * 2,
        "refused: there is no stage 3 among 1",
        "refused: the buffer is already in a transfer; join it first",
        "party 1 of 2 is done",
    ]


def test_a_short_message_fails_every_stage_with_its_cause(parties):
    statuses, outputs = run_pair(parties, "short", (2, 2))
    assert statuses == [1, 1]
    assert outputs[1].count("a message of 16 bytes came for a buffer of 24") == 2


def test_a_transfer_that_is_never_joined_fails_both_parties(parties):
    statuses, outputs = run_pair(parties, "unjoined", (2, 2))
    assert statuses == [1, 1]
    assert "error: a transfer was never joined" in outputs[1]


def test_parties_with_different_numbers_of_stages_are_told(parties):
    statuses, outputs = run_pair(parties, "join", (2, 3))
    assert statuses == [1, 1]
    assert "this party has 2 stages, and party 1 has 3" in outputs[0]
    assert "this party has 3 stages, and party 0 has 2" in outputs[1]
