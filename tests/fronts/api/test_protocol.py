"""The library as rank 0 of a group, against the independent rank 1."""

import os
import sys
from pathlib import Path

import pytest

from harness.environment import PYTHON_CHILD
from harness.keys import read_key
from harness.protocol import peer
from harness.protocol.group import RankOne, printed, public_key


@pytest.fixture
def rank_zero(start_program, port):
    def call(*public_keys, **variables):
        program = Path(__file__).with_name("echo_party.py")
        address = f"127.0.0.1:{port}"
        variables |= PYTHON_CHILD
        return start_program(sys.executable, program, address, *public_keys, HUSHRING_SOCKETS=1, **variables)

    return call


def test_a_group_with_a_job_key(rank_zero, key, port):
    process = rank_zero()
    RankOne(read_key(key)).take_part(port)
    assert process.wait(60) == 0


def test_parties_run_noise_kk_and_refuse_an_impostor(rank_zero, key, port):
    ours, theirs = os.urandom(32), public_key(read_key(key))
    process = rank_zero(printed(theirs), printed(public_key(ours)))
    for impostor in (RankOne(os.urandom(32), theirs), RankOne(ours, public_key(ours)), RankOne(read_key(key))):
        assert impostor.knock(port)[1] == peer.NOT_AUTHENTIC
    RankOne(ours, theirs).take_part(port)
    assert process.wait(60) == 0


def test_a_party_names_no_job(rank_zero, key, port):
    ours, theirs = os.urandom(32), public_key(read_key(key))
    rank_zero(printed(theirs), printed(public_key(ours)), SLURM_JOB_ID=7, SLURM_STEP_ID=0)
    visit, verdict = RankOne(ours, theirs).knock(port)
    assert verdict == peer.ACCEPTED and not any(visit.their_hello.job)


def test_a_forged_message_fails_the_group(rank_zero, key, port):
    process, rank_one = rank_zero(), RankOne(read_key(key))
    farewell = rank_one.join(port, b"bid", spoil=True).read_farewell()
    assert farewell.kind == peer.ABORT and farewell.text.endswith(b"changed on the way (found by rank 0)")
    assert process.communicate(timeout=60)[0].startswith("status 4: rank 1: ")


def test_pubkey_prints_the_derived_key(hushring, key):
    expected = printed(public_key(read_key(key))) + "\n"
    assert hushring("pubkey", key) == expected
    assert hushring("pubkey", "-", input=key.read_text()) == expected
    assert hushring("pubkey", env={"HUSHRING_KEY_FILE": key}) == expected
