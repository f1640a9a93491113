"""What an aggregator sees and what it can get away with. This one is the test's own, and the ranks are the library."""

import json
import os
import random
import time
import zlib
from contextlib import suppress

import numpy as np
import pytest

from harness.abi import FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, SUM
from harness.c_api import AUTHENTICATION, PEER
from harness.drivers.masked_job import UNTOUCHED
from harness.protocol.frames import ABORT, FRAME_BYTES, KEEP_ALIVE, MASKED, welcome
from harness.protocol.peer import server

XOR, FIXED_POINT = 7, 2
TYPES = {INT8: "i1", INT32: "i4", INT64: "i8", FLOAT16: "f2", FLOAT32: "f4", FLOAT64: "f8"}
CODEWORDS = {0: "u1", 1: "u1", 2: "u4", 3: "u4", 4: "u8", 5: "u8", 10: "u2"}


@pytest.fixture
def listening():
    with server() as socket:
        yield socket


def call(kind, op, vectors):
    return kind, op, len(vectors[0]), [np.asarray(vector, TYPES[kind]).tobytes() for vector in vectors]


def gather(guests):
    """Gives a frame's header, each member's codewords, and how they are combined."""
    headers, bodies = zip(*(guest.receive() for guest in guests), strict=True)
    assert len({(header.kind, header.segments, header.tag, header.size) for header in headers}) == 1
    assert headers[0].kind == MASKED and headers[0].size <= FRAME_BYTES
    kind, op = divmod(headers[0].segments, 256)
    combine = {SUM: np.add, XOR: np.bitwise_xor}[op]
    codewords = np.array([np.frombuffer(body, CODEWORDS[kind]) for body in bodies])
    return headers[0], codewords, lambda rows: combine.reduce(rows, dtype=codewords.dtype)


def answer(guest, header, total):
    with suppress(OSError):  # a rank that has heard of a failure may have left
        guest.send(MASKED, total.tobytes(), segments=header.segments, tag=header.tag)


def serve_honestly(guests, frames):
    """Gives what each member sent, and then the totals, in one row each."""
    seen = []
    for _ in range(frames):
        header, codewords, combine = gather(guests)
        for guest in guests:
            answer(guest, header, combine(codewords))
        seen.append(np.vstack([codewords, combine(codewords)]).view("u1"))
    return np.hstack(seen)


def assert_uniform(data):
    """Each of these fails for random bytes less than once in 10^9 times."""
    for place in range(4):  # within a codeword
        counts = np.bincount(data[place::4], minlength=256)
        assert 130 < ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 440
    assert len(zlib.compress(data.tobytes(), 1)) > len(data)


@pytest.mark.parametrize("kind, op, verify", [(INT32, SUM, "off"), (INT32, XOR, "on"), (FLOAT32, SUM, "on")])
def test_zeros_look_uniform_and_never_alike(masked_job, listening, kind, op, verify):
    ranks, frames, rows = 3, 2, []
    zeros = call(kind, op, np.zeros((ranks, frames * FRAME_BYTES // 4)))
    for _run in range(2):
        # A block for each frame, and a key for every block in one run but not in the other.
        rekey = "64K" if rows else "64G"
        job = masked_job(listening.getsockname()[1], HUSHRING_VERIFY=verify, HUSHRING_REKEY_BYTES=rekey)
        for _communicator in range(2):
            job.begin(zeros, zeros)
            guests = welcome(listening, ranks)
            rows += [row for _operation in range(2) for row in serve_honestly(guests, frames)]
            assert job.answers() == [[(0, "", zeros[3][0])] * 2] * ranks
    for row in rows:
        assert_uniform(row)
    # No mask comes twice, even at another place, nor do two rows differ by a constant or a pattern.
    words = np.concatenate(rows).view("u8")
    assert len(np.unique(words)) == len(words)
    for first, second in zip(rows, rows[1:] + rows[:1], strict=True):
        assert_uniform((first.view("u4") - second.view("u4")).view("u1"))


def test_sizes_do_not_depend_on_the_data(masked_job, listening):
    job = masked_job(listening.getsockname()[1])
    values = [0, 1e-40, 1e38, np.inf, np.nan]
    job.begin(*(call(FLOAT32, SUM, [[value] * 100] * 2) for value in values))
    guests = welcome(listening, 2)
    sizes = {serve_honestly(guests, 1).shape for _ in values}
    assert sizes == {(3, 400)} and [len(answers) for answers in job.answers()] == [len(values)] * 2


def test_a_frames_tag_does_not_betray_the_fixed_points_exponent(masked_job, listening):
    job, tags = masked_job(listening.getsockname()[1]), set()
    for _communicator in range(3):
        job.begin((*call(FLOAT32, SUM, [[1.0], [2.0]]), FIXED_POINT, 4))
        guests = welcome(listening, 2)
        header, codewords, combine = gather(guests)
        for guest in guests:
            answer(guest, header, combine(codewords))
        assert job.answers() == [[(0, "", np.float32(3).tobytes())]] * 2
        tags.add(header.tag)
    assert len(tags) == 3  # so it is no function of the call that a reducer could try out


def test_masking_runs_ahead_of_a_total_and_unmasking_behind(masked_job, listening, tmp_path):
    variables = {"HUSHRING_VERIFY": "off", "HUSHRING_REKEY_BYTES": "64K", "HUSHRING_STATS_FILE": tmp_path / "stats"}
    job, block = masked_job(listening.getsockname()[1], **variables), FRAME_BYTES // 4
    job.begin(call(INT32, SUM, np.ones((2, 10 * block))))
    guests = welcome(listening, 2)
    for guest in guests * 20:  # a rank takes one at each turn, so it has many turns before the first total
        guest.send(KEEP_ALIVE)
    serve_honestly(guests, 1)
    for _ in range(2):  # two blocks are under way at a time, so the third shows that the first total has come
        gather(guests)
    for guest in guests:
        guest.socket.close()
    for ((status, _, output),) in job.answers():
        assert status == PEER and output == np.full(block, 2, "i4").tobytes() + UNTOUCHED * 9 * FRAME_BYTES
    job.process.stdin.close()
    assert job.process.wait(60) == 0
    assert json.loads((tmp_path / "stats").read_text())["masked_bytes"] == 2 * 5 * FRAME_BYTES  # the first, and four


def test_on_a_long_link_two_batches_go_before_any_total_and_no_mask_comes_twice(masked_job, listening, tmp_path):
    profile, block_frames, window = tmp_path / "far.json", (1 << 20) // FRAME_BYTES, 2 * 2
    profile.write_text(json.dumps({"version": 1, "link": {"latency_us": 1100, "gb_per_s": 1}}))
    job = masked_job(listening.getsockname()[1], HUSHRING_PROFILE=profile, HUSHRING_REKEY_BYTES="3M")
    zeros = call(FLOAT32, SUM, np.zeros((2, 2 * window * block_frames * FRAME_BYTES // 4), "f4"))
    job.begin(zeros)
    guests, words = welcome(listening, 2), []
    for _ in range(2):  # every slot is used again, and the key changes within a batch
        frames = [gather(guests) for _ in range(window * block_frames)]
        for header, codewords, combine in frames:
            words.append(codewords.view("u8").ravel())
            for guest in guests:
                answer(guest, header, combine(codewords))
    assert job.answers() == [[(0, "", zeros[3][0])]] * 2
    words = np.sort(np.concatenate(words))
    assert (words[1:] != words[:-1]).all()


def forge(lie, chance, codewords, earlier, combine):
    """Gives a wrong total. `earlier` holds the codewords of the operation before, which had the same inputs."""
    total, bits = combine(codewords), 8 * codewords.itemsize
    member, place = chance.randrange(len(codewords)), chance.randrange(len(total))
    word, others = codewords.dtype.type, np.delete(codewords, member, 0)
    if lie == "top bit":
        total[place] ^= word(1 << bits - 1)
    elif lie == "every top bit":
        total ^= word(1 << bits - 1)
    elif lie == "any bit":
        total[place] ^= word(1 << chance.randrange(bits))
    elif lie == "constant":
        total[place:] += word(chance.choice([1, (1 << bits) - 1, chance.randrange(1, 1 << bits)]))
    elif lie == "moved amount":
        total[[place, place - 1]] += np.array([1, (1 << bits) - 1], word)
    elif lie == "dropped":
        total = combine(others)
    elif lie == "doubled":
        total = combine(np.vstack([codewords, codewords[member]]))
    elif lie == "impersonated":
        total = combine(np.vstack([others, others[0]]))
    elif lie == "replayed contribution":
        total = combine(np.vstack([others, earlier[member]]))
    elif lie == "replayed total":
        total = combine(earlier)
    elif lie == "swapped":
        total = combine(np.vstack([others, np.roll(codewords[member], len(total) // 2)]))
    return total


LIES = ["top bit", "every top bit", "any bit", "constant", "moved amount", "dropped", "doubled", "impersonated"]
LIES += ["replayed contribution", "replayed total", "swapped"]
REDUCTIONS = [(kind, SUM) for kind in TYPES] + [(INT32, XOR)]


def test_a_lying_aggregator_is_always_caught(masked_job, listening):
    job = masked_job(listening.getsockname()[1])
    for seed in range(int(os.environ.get("LIES", len(LIES) * len(REDUCTIONS)))):
        chance, lie, (kind, op) = random.Random(seed), LIES[seed % len(LIES)], REDUCTIONS[seed % len(REDUCTIONS)]
        ranks, count = 3 if seed % 5 == 0 else 2, chance.choice([16, 1000, 2500])
        vectors = np.random.default_rng(seed).integers(-40, 40, (ranks, count))
        right = np.asarray((np.add if op == SUM else np.bitwise_xor).reduce(vectors), TYPES[kind]).tobytes()
        victims = chance.choice([range(ranks), [chance.randrange(ranks)]])

        job.begin(*[call(kind, op, vectors)] * 2)
        guests = welcome(listening, ranks)
        header, earlier, combine = gather(guests)
        for guest in guests:
            answer(guest, header, combine(earlier))
        header, codewords, combine = gather(guests)
        forged = forge(lie, chance, codewords, earlier, combine)
        assert (forged != combine(codewords)).any()
        for rank, guest in enumerate(guests):
            answer(guest, header, forged if rank in victims else combine(codewords))

        answers = job.answers()
        assert any(second[0] == AUTHENTICATION for _, second in answers), (seed, lie)
        for rank, (first, (status, message, output)) in enumerate(answers):
            assert first == (0, "", right)
            assert "failed verification" in message if status else rank not in victims, (seed, lie, message)
            assert all(byte in (good, UNTOUCHED[0]) for byte, good in zip(output, right, strict=True)), (seed, lie)
        for guest in guests:
            guest.socket.close()


def test_without_verification_a_lie_passes(masked_job, listening):
    job = masked_job(listening.getsockname()[1], HUSHRING_VERIFY="off")
    job.begin(call(INT32, SUM, [[1, 5], [3, 8]]))
    guests = welcome(listening, 2)
    header, codewords, combine = gather(guests)
    for guest in guests:
        answer(guest, header, combine(codewords) + np.uint32(100))
    assert job.answers() == [[(0, "", np.array([104, 113], "i4").tobytes())]] * 2


@pytest.mark.parametrize(
    "misdeed, words",
    [
        (lambda guest, header: None, "silent for 3 s"),
        (lambda guest, header: guest.socket.close(), "aggregator 127.0.0.1"),
        (
            lambda guest, header: guest.send(MASKED, bytes(12), segments=header.segments, tag=header.tag),
            "another frame",
        ),
        (lambda guest, header: guest.send(MASKED, size=1 << 40), "over its limit"),
        (lambda guest, header: guest.socket.sendall(bytes(100)), "failed authentication"),
        (lambda guest, header: guest.send(ABORT, b"out of memory"), "out of memory"),
    ],
)
def test_a_broken_aggregator_fails_every_rank(masked_job, listening, misdeed, words):
    job = masked_job(listening.getsockname()[1], HUSHRING_TIMEOUT=3)
    job.begin(call(FLOAT32, SUM, [[1], [2]]))
    guests = welcome(listening, 2)
    header, _, _ = gather(guests)
    for guest in guests:
        guest.send(KEEP_ALIVE)
        misdeed(guest, header)
    for ((status, message, output),) in job.answers():
        assert status in (PEER, AUTHENTICATION) and words in message and output == UNTOUCHED * 4


@pytest.mark.parametrize(
    "end", [lambda guest: guest.send(ABORT, b"node 0 has left"), lambda guest: guest.socket.close()]
)
def test_a_ranks_account_goes_before_the_aggregators(masked_job, listening, end):
    """The aggregator only sees which node leaves first, and its abort arrives before the other rank's."""
    job = masked_job(listening.getsockname()[1])
    job.begin(call(FLOAT32, SUM, [[1], [2]]))
    guests = welcome(listening, 2)
    gather(guests)
    end(guests[1])
    time.sleep(0.05)
    guests[0].socket.sendall(bytes(100))
    for ((_, message, _),) in job.answers():
        assert "failed authentication" in message
