"""As transport.py, with loops that run for long, and with the C API."""

import ctypes
import itertools
import random
import sys
from collections import deque
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cached_property

from harness import abi
from harness.abi import INT32, SUM
from harness.c_api import Library
from harness.drivers.transport import DEPTH, TransportDriver, content

LONGEST = 4 << 20
libc = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_", c_size_t * 4),
        ("mapped", c_size_t),
        ("__", c_size_t * 2),
        ("used", c_size_t),
        ("___", c_size_t * 2),
    )


def words(value, count):
    return value.to_bytes(4, "little") * count


class SoakDriver(TransportDriver):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.api = Library()
        self.addresses = {}

    def heap(self):
        """The bytes that malloc has handed out and not got back."""
        libc.mallinfo2.restype = MallocInfo
        info = libc.mallinfo2()
        return info.used + info.mapped

    def can_allocate(self, size):
        libc.malloc.restype = c_void_p
        block = libc.malloc(c_size_t(size))
        libc.free(c_void_p(block))
        return block is not None

    def resident(self, content):
        """The address of a buffer that began with this content. It is made once, so that the driver does not grow."""
        if content not in self.addresses:
            self.addresses[content] = self.memory.allocate(content)
        return self.addresses[content]

    # The plugin

    @cached_property
    def pump_buffers(self):
        targets = [self.memory.allocate(bytes(LONGEST)) for _ in range(DEPTH // 2)]
        return self.memory.allocate(content(0, 2 * LONGEST)), itertools.cycle(targets)

    def pump(self, sending, receiving, total, seed):
        """Moves that many bytes, and compares each. A message is a window, of any size and place, on random bytes."""
        source, targets = self.pump_buffers
        chance, sends, receives = random.Random(seed), deque(), deque()
        while total or receives:
            if total and max(len(sends), len(receives)) < DEPTH // 2:
                size = min(chance.randrange(LONGEST >> chance.choice((0, 0, 0, 10))), total)
                window, target = source + chance.randrange(LONGEST), next(targets)
                sends.append(self.isend(sending, window, size, None))
                receives.append((self.irecv(receiving, target, LONGEST, None), window, target, size))
                total -= size
            if sends and self.test(sends[0]) is not None:
                sends.popleft()
            if (moved := self.test(receives[0][0])) is not None:
                _, window, target, size = receives.popleft()
                assert moved == size and libc.memcmp(c_void_p(window), c_void_p(target), c_size_t(size)) == 0
        for request in sends:
            self.wait(request)

    def cycle_connections(self, count, comm_id, size, abandon_connects):
        """Each cycle makes, uses and ends a communicator. Every fourth ends as an abort does, with work under way."""
        message, blank = content(1, size), bytes(size)
        source, target = self.resident(message), self.resident(blank)
        for cycle in range(count):
            context = self.init(comm_id)
            ends = sending, receiving = self.connect_to_self()
            regions = [
                self.register(*each, size, self.memory.kind) for each in zip(ends, (source, target), strict=True)
            ]
            length = size - cycle % 251
            requests = (
                self.isend(sending, source + size - length, length, regions[0]),
                self.irecv(receiving, target, size, regions[1]),
            )
            assert self.wait(*requests) == [length] * 2 and self.memory.read(target, length) == message[-length:]
            if cycle % 4 == 3:
                assert self.irecv(receiving, target, size, regions[1])
                handle, _ = self.listen()
                self.call("closeSend", self.try_connect(handle) if abandon_connects else None)
            for end, region, close in list(zip(ends, regions, ("closeSend", "closeRecv"), strict=True))[
                :: (-1) ** (cycle // 4)
            ]:
                self.call("deregMr", end, region)
                self.call(close, end)
            self.handles.clear()
            if self.memory.kind == abi.CUDA:
                assert abi.ProfilerV5.in_dll(self.library, "ncclProfiler_v5").finalize(self.profiler[0]) == 0
            self.call("finalize", context)

    # The C API

    open_comms = {}  # noqa: RUF012 (it outlives the driver, so that what a test leaves open is no leak)

    def join(self, address, rank, hosts, creation=0, name=b"soak"):
        """`hosts` has a letter for each rank, which names its node."""
        device = 0 if self.memory.kind == abi.CUDA else -1
        texts = {"name": name, "address": address, "host_id": hosts[rank]}
        self.comm = self.api.create(rank, len(hosts), device=device, creation=creation, **texts)
        self.open_comms[self.comm.value] = self.comm
        return self.api.functions.hushring_comm_nodes(self.comm)

    def leave(self):
        self.api.call("comm_destroy", self.comm)
        self.open_comms.pop(self.comm.value, None)

    def allreduce(self, numbers, algorithm="auto"):
        """Gives the sum of every rank's 32-bit numbers."""
        source, target = (c_void_p(self.resident(each)) for each in (numbers, bytes(len(numbers))))
        self.api.call("comm_set_algorithm", self.comm, algorithm.encode())
        if self.memory.kind == abi.CUDA:
            self.memory.copy(target, bytes(len(numbers)), len(numbers))
        else:
            ctypes.memset(target, 0, len(numbers))
        self.api.call("allreduce", self.comm, source, target, c_uint64(len(numbers) // 4), INT32, SUM, None)
        return self.memory.read(target.value, len(numbers))

    def cycle_communicators(self, address, rank, hosts, creations):
        for creation in creations:
            self.join(address, rank, hosts, creation)
            assert self.allreduce(words(1 << rank, 1000)) == words((1 << len(hosts)) - 1, 1000)
            self.leave()

    def trade(self, rank, peers, lanes):
        """Sends to and receives from each peer on each lane, all at once."""
        requests, inboxes = [], {}
        for peer, lane in itertools.product(peers, lanes):
            inboxes[peer, lane] = ctypes.create_string_buffer(100)
            outbox = c_void_p(self.resident(content(f"{rank} {peer} {lane}", 100)))
            for name, box in (("isend", outbox), ("irecv", inboxes[peer, lane])):
                requests.append(self.api.start(name, self.comm, box, c_uint64(100), peer, lane))
        for request in requests:
            self.api.call("wait", byref(request), None)
        assert all(box.raw == content(f"{peer} {rank} {lane}", 100) for (peer, lane), box in inboxes.items())

    def receive_from(self, peer, lane, capacity):
        inbox, size = ctypes.create_string_buffer(capacity), c_uint64()
        self.api.call("recv", self.comm, inbox, c_uint64(capacity), peer, lane, None, byref(size))
        return inbox.raw[: size.value]


if __name__ == "__main__":
    SoakDriver(*sys.argv[1:]).serve()
