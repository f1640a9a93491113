"""The CollNet tables, driven as NCCL drives them, with a process for each member."""

import math
import random
import struct
import time
from array import array

import pytest

from harness import abi
from harness.abi import FLOAT32, INVALID_USAGE, MAX, MIN, PROD, REMOTE_ERROR, SUM, UINT32
from harness.collnet import ALL, INTEGERS, check_allreduces, join, noise, reduced
from harness.drivers.base import Failed
from harness.keys import OTHER_KEY, encoded
from harness.node import COMM_ID, together

ALGORITHMS = ["auto", "rd", "rs", "ring", "sl-rd", "sl-rs", "sl-a", "ml-rd", "ml-rs", "ml-ring", "bruck"]


@pytest.fixture
def member(start):
    return lambda **options: start(driver="collnet", **{"NCCL_COLLNET_ENABLE": 1} | options)


@pytest.mark.parametrize("version", abi.VERSIONS)
def test_every_version(member, version):
    nodes = [member(version=version), member(version=version)]
    node = nodes[0]
    assert node.name() == b"hushring"
    absent = {"regMrDmaBuf", *["iallgather", "ireducescatter"] * (version >= 8), *["makeVDevice"] * (version >= 9)}
    assert node.null_entries() == absent
    assert node.devices() == 1 and node.properties() == node.through_net("properties")
    groups = join(nodes)
    assert node.supported() == ALL
    shapes = [(size, UINT32, SUM) for size in (0, 4, 32 << 10, 70_004)]
    check_allreduces(nodes, groups, shapes)
    buffer = node.blank(groups[0], 16)
    assert node.iflush(groups[0], *buffer) is None
    node.call("deregMr", groups[0], buffer[2])
    node.call("closeColl", groups[0])
    if node.context:
        node.call("finalize", node.context)
    stats = node.stats()
    assert stats["collnet_allreduces"] == len(shapes) and not node.lines("NCCL WARN")
    assert stats["sealed_bytes_host"] == stats["opened_bytes_host"] == sum(size for size, _, _ in shapes)


def test_hears_terms_survive_the_short_handles_of_old_versions(member):
    nodes = [member(version=8, HUSHRING_ALLREDUCE="hear", HUSHRING_REKEY_BYTES=size) for size in ("1M", "2M")]
    join(nodes)
    assert all(node.lines("CollNet is off", "HUSHRING_REKEY_BYTES", "1048576", "2097152") for node in nodes)


def test_members_of_two_jobs_refuse_each_other(member):
    nodes = [member(HUSHRING_JOB=job, HUSHRING_TIMEOUT=2) for job in ("first", "second")]
    join(nodes)
    assert all(node.lines("CollNet is off") and node.lines('"first"', '"second"', "HUSHRING_JOB") for node in nodes)


@pytest.mark.parametrize("engines", [["host"] * 3, ["device", "host", "device"]], ids=["host", "mixed"])
def test_every_type_and_operation(member, engines):
    nodes = [member(engine=engine) for engine in engines]
    groups = join(nodes)
    shapes = [(1000, kind, op) for kind in INTEGERS for op in (SUM, PROD, MAX, MIN)]
    check_allreduces(nodes, groups, shapes[::2])
    check_allreduces(nodes, groups, shapes[1::2], in_place=True)

    # NCCL pads with stale bytes of any type. They must not spoil the real values, or differ between members.
    def padded(rank, code):
        real = [3.0 + rank, -0.5 * (rank + 1), math.nan if rank == 1 else 1.0, math.inf]
        packed = struct.pack(f"4{code.replace('b', 'f')}", *real)
        return (b"".join(packed[i + 2 : i + 4] for i in range(0, 16, 4)) if code == "b" else packed) + stale[rank]

    stale = [noise(rank, size=4000) + b"\xff" * 64 for rank in range(3)]
    floats = [(kind, code, op) for kind, code in zip(range(6, 10), "efdb", strict=True) for op in (SUM, PROD, MAX, MIN)]
    calls = [[(padded(rank, code), kind, op) for kind, code, op in floats] for rank in range(3)]
    first, *others = together(nodes, "allreduces", zip(groups, calls, strict=True))
    assert others == [first, first]
    expected = {SUM: (12, -3), PROD: (60, -0.75), MAX: (5, -0.5), MIN: (3, -1.5)}
    for result, (_, code, op) in zip(first, floats, strict=True):
        widened = b"".join(b"\0\0" + result[i : i + 2] for i in range(0, 8, 2)) if code == "b" else result
        one, two, nan, infinity = struct.unpack_from(f"4{code.replace('b', 'f')}", widened)
        assert (one, two) == expected[op] and infinity == math.inf
        assert nan == 1 if op in (MAX, MIN) else math.isnan(nan)
    for node, engine in zip(nodes, engines, strict=True):
        stats = node.stats()
        assert stats[f"sealed_bytes_{engine}"] == stats["sealed_bytes_host"] + stats["sealed_bytes_device"] > 0


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_on_random_sizes(member, algorithm):
    draw = random.Random(algorithm)
    nodes = [member(HUSHRING_ALGO=algorithm) for _ in range(draw.choice([2, 3, 4]))]
    shapes = [(8 * draw.randrange(1 << draw.randrange(13)), draw.randrange(2, 6), draw.randrange(4)) for _ in range(8)]
    check_allreduces(nodes, join(nodes), shapes, in_place=draw.random() < 0.5)


def test_a_call_of_several_slices(member):
    nodes = [member(), member()]
    repeats = (9 << 20) // 1004
    blocks = [noise(rank, size=1004) for rank in range(2)]
    calls = [(group, [(block * repeats, UINT32, SUM)]) for group, block in zip(join(nodes), blocks, strict=True)]
    assert together(nodes, "allreduces", calls) == [[reduced(blocks, UINT32, SUM) * repeats]] * 2


def test_back_pressure_takes_no_sequence_number(member):
    eager, late = nodes = [member(), member()]
    groups = join(nodes)
    source, target = eager.buffer(groups[0], b"\1\0\0\0"), eager.blank(groups[0], 4 * 64)
    places = [(target[0] + 4 * index, 4, target[2]) for index in range(64)]
    requests = [eager.iallreduce(groups[0], source, place, 1) for place in places]
    assert len(set(requests) - {None}) == 64
    assert [eager.iallreduce(groups[0], source, places[0], 1) for _ in range(5)] == [None] * 5
    answered = late.begin("allreduces", groups[1], [(struct.pack("I", index), UINT32, SUM) for index in range(64)])
    assert eager.wait(*requests[::-1]) == [4] * 64
    assert eager.read(target) == b"".join(answered.result()) == array("I", range(1, 65)).tobytes()
    check_allreduces(nodes, groups, [(400, UINT32, SUM)] * 100)


@pytest.mark.parametrize("engine", ["host", "device"])
@pytest.mark.parametrize("ending", ["deregMr", "twin", "closeColl"])
def test_an_abort_stops_everything(member, ending, engine):
    node, peer = nodes = [member(engine=engine), member()]
    group, peer_group = join(nodes)
    check_allreduces(nodes, [group, peer_group], [(4000, UINT32, SUM)] * 4)
    source, target = node.buffer(group, bytes(4000)), node.blank(group, 4000)
    twin = node.register(group, *target[:2], abi.CUDA if engine == "device" else abi.HOST)
    requests = [node.iallreduce(group, source, target, 1000) for _ in range(6)]
    if ending == "closeColl":
        node.call("closeColl", group)
    else:
        node.call("deregMr", group, twin if ending == "twin" else source[2])
        for request in [*requests, requests[0]]:
            with node.fails(INVALID_USAGE, "deregistered"):
                node.test(request)
    before = node.read(target)
    with peer.fails(REMOTE_ERROR, "destroyed with operations" if ending == "closeColl" else "deregistered"):
        peer.allreduces(peer_group, [(b"\1" * 4000, UINT32, SUM)] * 7)
    time.sleep(0.05)
    assert node.read(target) == before


def test_another_buffer_may_go_during_an_allreduce(member):
    node, peer = nodes = [member(), member()]
    group, peer_group = join(nodes)
    buffer = node.buffer(group, struct.pack("f", 1))
    request = node.iallreduce(group, buffer, buffer, 1, FLOAT32)
    node.call("deregMr", group, node.blank(group, 4)[2])
    answered = peer.begin("allreduces", peer_group, [(struct.pack("f", 2), FLOAT32, SUM)])
    assert node.wait(request) == [4] and [node.read(buffer)] == answered.result() == [struct.pack("f", 3)]


def test_members_that_disagree_on_a_call(member):
    nodes = [member(), member()]
    calls = [[(bytes(size), UINT32, SUM)] for size in (400, 800)]
    futures = [node.begin("allreduces", *each) for node, *each in zip(nodes, join(nodes), calls, strict=True)]
    for node, future in zip(nodes, futures, strict=True):
        assert isinstance(future.exception(), Failed) and node.lines("NCCL WARN", "100", "200")


def declines(node, group, *words):
    """A member that could not join supports nothing while its group is open, and never touches a buffer."""
    assert node.lines("NCCL WARN", "CollNet is off", *words) and node.supported() == set()
    buffer = node.buffer(group, bytes(4))
    with pytest.raises(Failed):
        node.iallreduce(group, buffer, buffer, 1)
    node.call("deregMr", group, buffer[2])
    node.call("closeColl", group)
    assert node.supported() == ALL and node.stats()["sealed_bytes_host"] == 0


@pytest.mark.parametrize(
    "odd, words",
    [
        ({"HUSHRING_KEY": None}, ["no key"]),
        ({"HUSHRING_KEY": encoded(OTHER_KEY)}, ["fingerprint"]),
        ({"HUSHRING_CIPHER": "aes256-gcm"}, ["aes128-gcm", "aes256-gcm"]),
        ({"HUSHRING_ALGO": "ring"}, ["HUSHRING_ALGO", "auto", "ring"]),
        ({"comm_id": COMM_ID + 1}, []),
    ],
    ids=["no key", "key", "cipher", "algorithm", "communicator"],
)
def test_one_odd_member_makes_all_decline(member, odd, words):
    nodes = [member(HUSHRING_TIMEOUT=1, **options) for options in ({}, odd, {})]
    for node, group in zip(nodes, join(nodes), strict=True):
        declines(node, group, *words)


def test_connect_has_a_deadline(member):
    node, absent = member(HUSHRING_TIMEOUT=0.3), member()
    handle, listener = node.listen()
    declines(node, node.join([handle, absent.listen()[0]], listener), "HUSHRING_TIMEOUT")


@pytest.mark.parametrize("fault", ["missing", "twice", "foreign"])
def test_a_bad_table(member, fault):
    node = member()
    (own, listener), (other, _) = node.listen(), node.listen()
    table = {"missing": [other], "twice": [own, own], "foreign": [own, noise(size=128)]}[fault]
    declines(node, node.join(table, listener), "not Hushring's" if fault == "foreign" else "own handle")


@pytest.mark.parametrize("version", [6, 12])
def test_bad_arguments_spoil_nothing(member, version):
    node = member(version=version)
    with node.fails(INVALID_USAGE, "no network device 1"):
        node.listen(1)
    with node.fails(INVALID_USAGE, "handles"):
        node.join([], node.listen()[1])
    (group,) = join([node])
    buffer = node.buffer(group, bytes(64))
    for arguments, word in [
        ((-1,), "limits"),
        ((1 << 29,), "limits"),
        ((1, 10), "type 10"),
        ((1, 0, 4), "operation 4"),
    ]:
        with node.fails(INVALID_USAGE, word):
            node.iallreduce(group, buffer, buffer, *arguments)
    with node.fails(INVALID_USAGE, "overlap"):
        node.iallreduce(group, buffer, (buffer[0] + 4, *buffer[1:]), 4)
    with node.fails(INVALID_USAGE, "memory of type 2"):
        node.register(group, *buffer[:2], abi.CUDA)
    for entry in ("closeColl", "closeListen"):
        node.call(entry, None)
    check_allreduces([node], [group], [(400, UINT32, SUM)])


def test_finalize_reclaims_a_listener(member):
    node = member()
    idle = node.descriptors()
    node.listen()
    assert node.descriptors() > idle
    node.call("finalize", node.context)
    assert node.settles_at(idle)


@pytest.mark.parametrize("enabled, version", [(None, 12), (0, 6)])
def test_no_devices_unless_it_is_on(member, enabled, version):
    node = member(version=version, NCCL_COLLNET_ENABLE=enabled, HUSHRING_COLLNET_LEADERS=4)
    assert node.context is None and node.devices() == 0 and node.through_net("devices") == 1


@pytest.mark.parametrize("count", [1, 8])
def test_devices_for_leaders(member, count):
    nodes = [member(HUSHRING_COLLNET_LEADERS=count) for _ in range(2)]
    node = nodes[0]
    assert node.devices() == node.through_net("devices") == count
    devices = [node.properties(index) for index in range(count)]
    assert devices == [node.through_net("properties", index) for index in range(count)]
    assert (
        len({device["name"] for device in devices})
        == len({(device["guid"], device["port"]) for device in devices})
        == count
    )
    assert {device["speed"] for device in devices} == {10_000 if count == 1 else 2_000}
    handles, listeners = zip(*(each.listen(count - 1) for each in nodes), strict=True)
    check_allreduces(nodes, together(nodes, "join", [(handles, each) for each in listeners]), [(40, UINT32, SUM)])
