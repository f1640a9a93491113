"""The tuner tables. They need no key, no settings and no network, so they run in this process."""

import ctypes
import random
from ctypes import byref, c_float, c_int, c_void_p

import pytest

from harness import abi
from harness.paths import PLUGIN
from harness.processes import KIB, MIB

TREE, RING, DIRECT, CHAIN, NVLS, NVLS_TREE, PAT = range(7)
LL, LL128, SIMPLE = range(3)
ALLREDUCE = 4
COLLNET = [(algorithm, SIMPLE) for algorithm in (DIRECT, CHAIN, NVLS)]
each_version = pytest.mark.parametrize("version", abi.TUNER_TABLE_BYTES)


def steer(costs, ranks, nodes, size, version=6, function=ALLREDUCE, algorithms=7):
    """Gives the costs as the tuner leaves them. Both map each available (algorithm, protocol) to its cost."""
    table = abi.tuner_table_type(version).in_dll(ctypes.CDLL(PLUGIN), f"ncclTunerPlugin_v{version}")
    assert table.name == b"hushring" and (version < 6 or not table.getChunkSize)
    context, channels = c_void_p(), c_int(0)
    arguments = (
        (byref(context), 1, ranks, nodes, None, None, None) if version >= 5 else (ranks, nodes, None, byref(context))
    )
    assert table.init(*arguments) == 0
    entries = [divmod(index, 3) for index in range(8 * 3)]
    flat = (c_float * len(entries))(*(costs.get(entry, -1) for entry in entries))
    rest = [*[0] * (version >= 4), byref(channels)]
    assert table.getCollInfo(context, function, size, 1, flat, algorithms, 3, *rest) == 0
    assert table.finalize(context) == 0 and channels.value == 0
    return {entry: cost for entry, cost in zip(entries, flat, strict=True) if cost != -1}


def choice(*arguments, **options):
    costs = steer(*arguments, **options)
    return min(costs, key=costs.get)[0]


@each_version
@pytest.mark.parametrize(
    "ranks, nodes, size, rival, offered, expected",
    [
        (16, 2, 64 * MIB, (RING, SIMPLE), [CHAIN], CHAIN),  # a ring sends 15/8 of the bytes
        (16, 2, 64 * MIB, (TREE, SIMPLE), [CHAIN], TREE),  # the same bytes, sealed by one GPU
        (16, 2, 64 * MIB, (TREE, SIMPLE), [CHAIN, DIRECT], DIRECT),  # sealed by eight
        (16, 2, 64 * MIB, (TREE, SIMPLE), [CHAIN, DIRECT, NVLS], NVLS),
        (16, 2, 8, (TREE, LL), [CHAIN, DIRECT], TREE),  # padding
        (2, 2, 64 * MIB, (RING, SIMPLE), [CHAIN], RING),  # the same work
        (64, 64, 32 * KIB, (TREE, LL), [CHAIN], CHAIN),  # half of the steps
        (8, 1, 64 * MIB, (RING, SIMPLE), [NVLS], None),  # no network
    ],
)
def test_choices(version, ranks, nodes, size, rival, offered, expected):
    for believed in (1, 10_000):  # whatever NCCL makes of CollNet
        costs = {(RING, LL): 500, rival: 100} | {(algorithm, SIMPLE): believed for algorithm in offered}
        if expected is None:
            assert steer(costs, ranks, nodes, size, version) == costs
        else:
            assert choice(costs, ranks, nodes, size, version) == expected


@each_version
def test_only_available_collnet_entries_of_an_allreduce_change(version):
    draw = random.Random(version)
    changed = 0
    for _ in range(500):
        costs = {divmod(index, 3): draw.randrange(1000) for index in range(8 * 3) if draw.random() < 0.4}
        nodes = draw.choice([0, 1, 2, 3, 1000, 1 << 40])
        shape = (nodes * draw.randrange(9) + draw.randrange(2), nodes, draw.getrandbits(draw.randrange(65)))
        function, algorithms = draw.choice([ALLREDUCE, draw.randrange(12)]), draw.choice([3, 6, 7])
        steered = steer(costs, *shape, version, function, algorithms)
        assert steered.keys() == costs.keys() and all(0 <= cost < 1e9 for cost in steered.values())
        free = [entry for entry in COLLNET if function == ALLREDUCE and entry[0] < algorithms]
        assert all(steered[entry] == costs[entry] for entry in costs if entry not in free)
        assert steered == steer(costs, *shape, 6, function, algorithms)
        changed += steered != costs
    assert changed > 50


def test_a_forced_collnet_stays():
    assert steer({(CHAIN, SIMPLE): 7}, 2, 2, 8) == {(CHAIN, SIMPLE): 7}


def test_hear_prefers_collnet_wherever_it_is_offered(monkeypatch, capfd):
    costs = {(TREE, LL): 10.0, (RING, SIMPLE): 50.0, (CHAIN, SIMPLE): 900.0}
    assert choice(costs, 2, 2, 8) == TREE
    monkeypatch.setenv("HUSHRING_ALLREDUCE", "hear")
    monkeypatch.setenv("NCCL_COLLNET_ENABLE", "1")
    assert {choice(costs, ranks, 2, size) for ranks in (2, 16) for size in (8, MIB, 1024 * MIB)} == {CHAIN}
    del costs[CHAIN, SIMPLE]
    assert steer(costs, 2, 1, 8) == costs and not capfd.readouterr().err
    assert steer(costs, 2, 2, 8) == costs and "NCCL has CollNet off" in capfd.readouterr().err
