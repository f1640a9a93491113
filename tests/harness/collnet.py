"""A CollNet group whose members are Nodes with the collnet driver."""

import math
import random
from array import array

from harness import abi
from harness.abi import MAX, MIN, PROD, SUM
from harness.node import together

ALL = {(kind, op) for kind in range(10) for op in (SUM, PROD, MAX, MIN)}
INTEGERS = dict(zip(range(6), "bBiIqQ", strict=True))


def join(nodes):
    """As under an interleaved placement, NCCL's rank is not the place of a member's own handle."""
    handles, listeners = zip(*(node.listen() for node in nodes), strict=True)
    return together(nodes, "join", [(handles[::-1], listener, rank) for rank, listener in enumerate(listeners)])


def noise(*seed, size):
    return random.Random(str(seed)).randbytes(size)


def reduced(contents, kind, op):
    bits, code = 8 * abi.TYPE_BYTES[kind], INTEGERS[kind]
    combine = {SUM: sum, PROD: math.prod, MAX: max, MIN: min}[op]
    columns = zip(*(array(code, content) for content in contents), strict=True)
    return array(code.upper(), [combine(column) % (1 << bits) for column in columns]).tobytes()


def check_allreduces(nodes, groups, shapes, in_place=False):
    """Each shape is a size, an integer type and an operation."""
    calls = [
        [(noise(rank, index, size=size), kind, op) for index, (size, kind, op) in enumerate(shapes)]
        for rank in range(len(nodes))
    ]
    expected = [reduced([each[index][0] for each in calls], *shape[1:]) for index, shape in enumerate(shapes)]
    results = together(nodes, "allreduces", [(group, own, in_place) for group, own in zip(groups, calls, strict=True)])
    assert all(result == expected for result in results)
