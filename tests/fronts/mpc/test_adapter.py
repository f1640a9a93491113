"""hushring/mpc.hpp, with a process for each party. party.cu has the scenarios."""

import os

import pytest

PARTY = "mpc_party" + os.environ.get("STANDARD", "14")


def run_pair(parties, scenario, stages):
    parties.describe(2)
    for number, count in enumerate(stages):
        parties.start(PARTY, number, scenario, *[-1] * count)
    return parties.finish()


def run_on_gpus(parties, scenario, *more_stages, program=PARTY, **keywords):
    parties.describe(2)
    for number in range(2):
        parties.start(program, number, scenario, 0, *more_stages, gpus=1, **keywords)
    return parties.finish()


def count(calls, *words):
    return sum(times for name, times in calls.items() if any(word in name for word in words))


def test_three_parties_exchange_on_stages_that_they_place_differently(parties):
    parties.describe(3)
    for number, gpus in enumerate([(0, 1), (0, 0), (0, 0)]):
        parties.start(PARTY, number, "transfers", *gpus, gpus=max(gpus) + 1)
    assert parties.finish()[0] == [0, 0, 0]
    for number in range(3):
        counters = parties.counters(number)
        assert counters["shared_memory_bytes"] == 0
        assert counters["sealed_bytes_device"] >= 8 * (2 * (4100 + 1 + 3 + 1) + 2 * 600)
        assert counters["sealed_bytes_host"] < 100


def test_padding_arrives_as_zeros(parties):
    parties.describe(2)
    for number in range(2):
        parties.start(PARTY, number, "padding", 0, gpus=1)
    assert parties.finish()[0] == [0, 0]
    for number in range(2):
        parties.start(PARTY, number, "padding", -1)
    assert parties.finish()[0] == [0, 0]


def test_a_link_lets_its_elements_be_overwritten_moved_and_freed(parties):
    statuses, outputs = run_on_gpus(parties, "links", -1)
    assert statuses == [0, 0]
    assert [line for line in outputs[0].splitlines() if line.startswith("refused")] == [
        "refused: the link is receiving; give join the range to write",
        "refused: the buffer is already in a transfer; join it first",
        "refused: a link needs a stage with a GPU; use mpc::buffer for host memory",
    ]


def test_a_link_that_outlives_its_elements_writes_nothing_and_fails_both_parties(parties):
    statuses, outputs = run_on_gpus(parties, "outlives")
    assert statuses == [1, 1]
    assert all("error: " in output and "the communicator was aborted" in output for output in outputs)
    assert parties.counters(1)["opened_bytes_device"] == 8000


def test_a_link_refuses_a_range_that_has_shrunk_since_its_receive(parties):
    statuses, outputs = run_on_gpus(parties, "shrunk")
    assert statuses == [1, 1]
    assert "error: a message of 24 bytes came for a buffer of 16" in outputs[1]


def test_messages_create_and_allocate_nothing_and_a_small_one_takes_at_most_one_launch(parties):
    assert run_on_gpus(parties, "costs", traced=True)[0] == [0, 0]
    messages = 20  # ten sent and ten received
    for number in range(2):
        parts = parties.calls(number)
        print(parts)
        assert len(parts) == 6
        for name, calls in parts.items():
            assert calls["cudaEventRecord"] >= messages, name
            assert count(calls, "Create", "Malloc", "Alloc", "Free", "Destroy") == 0, name
        launches = {name: count(calls, "Launch") for name, calls in parts.items()}
        assert 0 < launches["small buffer"] <= messages
        assert launches["small strided buffer"] == launches["small strided link"] == messages
        assert launches["small link"] == 0


@pytest.mark.parametrize("first", ["thrust", "hushring"])
def test_thrusts_contiguous_iterators_take_no_copy_in_either_order_of_includes(parties, first):
    assert run_on_gpus(parties, "exchange", program=f"mpc_{first}_first", traced=True)[0] == [0, 0]
    for number in range(2):
        calls = parties.calls(number)["exchange"]
        assert count(calls, "Malloc", "Alloc", "Memcpy", "EventCreate") == 0
        assert parties.counters(number)["sealed_bytes_device"] == parties.counters(number)["opened_bytes_device"] == 24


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
