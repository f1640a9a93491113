"""The CollNet tables with HUSHRING_ALLREDUCE=hear, alone and over another vendor's CollNet."""

import zlib

import numpy as np
import pytest

from harness.abi import BFLOAT16, FLOAT16, FLOAT32, MAX, PROD, REMOTE_ERROR, SUM, UINT8, UINT32, UINT64
from harness.collnet import ALL, check_allreduces, join, noise
from harness.drivers.base import Failed
from harness.node import together
from harness.paths import PLUGIN, TEST_LIB


@pytest.fixture
def member(start):
    ours = {"NCCL_COLLNET_ENABLE": 1, "HUSHRING_ALLREDUCE": "hear"}
    return lambda **options: start(driver="collnet", **ours | options)


@pytest.fixture
def inner(tmp_path):
    return lambda version=12: {
        "HUSHRING_INNER_COLLNET": TEST_LIB / f"libplain_collnet_v{version}.so",
        "PLAIN_COLLNET_FOLDER": tmp_path,
    }


def allreduce(nodes, groups, contents, kind):
    results = together(nodes, "allreduces", [(g, [(c, kind, SUM)]) for g, c in zip(groups, contents, strict=True)])
    assert all(result == results[0] for result in results)
    return results[0][0]


def test_many_calls_in_flight_and_what_falls_back(member):
    nodes = [member() for _ in range(3)]
    groups = join(nodes)
    assert nodes[0].supported() == ALL
    masked = [(size, kind, SUM) for size in (8, 32 << 10, 70_008) for kind in (UINT8, UINT32, UINT64)]
    check_allreduces(nodes, groups, [*masked[:5], (4096, UINT32, MAX), *masked[5:], (4096, UINT32, PROD)])
    check_allreduces(nodes, groups, masked, in_place=True)
    stats = nodes[0].stats()
    assert (stats["masked_bytes"], stats["mask_fallbacks"]) == (2 * sum(size for size, _, _ in masked), 2)


@pytest.mark.parametrize("kind, code", [(FLOAT32, "f4"), (FLOAT16, "f2")])
def test_garbage_in_neighbouring_elements_changes_nothing(member, kind, code):
    nodes, count = [member() for _ in range(3)], 8192
    groups = join(nodes)
    real = np.random.default_rng(1).normal(0, 1e-3, (3, count // 2)).astype(code)
    results = set()
    for padding in (0, np.inf, np.nan, 6e4, "noise"):
        vectors = np.empty((3, count), code)
        stale = np.frombuffer(noise(size=real.nbytes), code).reshape(real.shape)
        vectors[:, ::2], vectors[:, 1::2] = real, stale if padding == "noise" else padding
        results.add(
            np.frombuffer(allreduce(nodes, groups, [row.tobytes() for row in vectors], kind), code)[::2].tobytes()
        )
    (result,) = results
    error = np.frombuffer(result, code) - real.astype("f8").sum(0)
    assert (
        abs(error) <= 4 * np.finfo(code).eps * abs(real.astype("f8")).max(0) + np.finfo(code).smallest_subnormal
    ).all()


@pytest.mark.parametrize("version", [8, 12])
def test_an_inner_collnet_adds_lanes_that_it_cannot_read(member, inner, tmp_path, version):
    nodes = [member(**inner(version)) for _ in range(3)]
    groups = join(nodes)
    assert nodes[0].supported() == ALL and nodes[0].lines("inner CollNet plain")
    check_allreduces(nodes, groups, [(4096, kind, op) for kind in (UINT8, UINT32, UINT64) for op in (SUM, MAX)])
    ones = {FLOAT32: b"\0\0\x80\x3f", BFLOAT16: b"\x80\x3f"}
    threes = {FLOAT32: b"\0\0\x40\x40", BFLOAT16: b"\x40\x40"}
    count = 300_000  # more than a block, and more calls than it takes at once
    for kind in ones:
        assert allreduce(nodes, groups, [ones[kind] * count] * 3, kind) == threes[kind] * count
    for node, group in zip(nodes, groups, strict=True):
        node.call("closeColl", group)
    records = [path.read_bytes() for path in tmp_path.glob("*.seen")]
    assert len(records) == 3 and all(len(zlib.compress(seen, 1)) > len(seen) > 2 * 4 * count for seen in records)
    # Its own connections carried exponents, tags and the maxima, but no codewords.
    stats = nodes[0].stats()
    assert stats["wire_bytes_sent"] - len(records[0]) < 1.02 * stats["sealed_bytes_host"] + 20_000


def test_an_inner_collnet_that_lies_is_caught(member, inner):
    nodes = [member(**inner(), PLAIN_COLLNET_LIE=1) for _ in range(2)]
    calls = [
        node.begin("allreduces", g, [(bytes(4096), FLOAT32, SUM)]) for node, g in zip(nodes, join(nodes), strict=True)
    ]
    for node, call in zip(nodes, calls, strict=True):
        with pytest.raises(Failed) as failure:
            call.result()
        assert failure.value.args[1] == REMOTE_ERROR and node.lines("NCCL WARN", "failed verification")


@pytest.mark.parametrize(
    "variables, words",
    [
        ({"HUSHRING_INNER_COLLNET": "libabsent.so"}, "cannot load HUSHRING_INNER_COLLNET"),
        ({"HUSHRING_INNER_COLLNET": "libm.so.6"}, "no CollNet table"),
        ({"HUSHRING_INNER_COLLNET": PLUGIN}, "another vendor's"),
        ({"PLAIN_COLLNET_FOLDER": None}, "listen returned 4"),
        ({"HUSHRING_INNER_COLLNET": None}, "disagree on HUSHRING_INNER_COLLNET"),
    ],
)
def test_an_inner_collnet_that_one_member_lacks_turns_collnet_off(member, inner, variables, words):
    nodes = [member(**inner()), member(**inner() | variables)]
    join(nodes)
    assert [node.supported() for node in nodes] == [set()] * 2
    assert nodes[1].lines("NCCL WARN", "CollNet is off", words)


def test_it_warns_if_nccl_has_collnet_off(start, member):
    assert start(HUSHRING_ALLREDUCE="hear").lines("NCCL WARN", "HUSHRING_ALLREDUCE=hear needs CollNet")
    assert not member().lines("NCCL WARN")
