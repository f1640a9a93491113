"""A driver for processes under the recorder. CALLS says what it calls: net, collnet or api."""

import ctypes
import os
import sys
from ctypes import byref, c_uint64, c_void_p

from harness.abi import CUDA, SUM, UINT32
from harness.c_api import Library, file_store
from harness.drivers.collnet import CollNetDriver
from harness.drivers.transport import TransportDriver
from harness.waiting import poll


class Recorded:
    def hold_workers(self, held):
        ctypes.CDLL(None).recorder_hold_workers(held)

    def fork_without_handlers(self):
        os.fork = ctypes.PyDLL(None)._Fork


class Net(Recorded, TransportDriver):
    def post_many(self, comms, count, size):
        """Posts so many sends on each connection, and gives each one's registration and requests."""
        buffers = [self.buffer(comm, bytes(size)) for comm in comms]
        return [(b[2], [self.isend(comm, *b) for _ in range(count)]) for comm, b in zip(comms, buffers, strict=True)]

    def ping(self, sending, receiving, count, size):
        """Sends itself so many equal messages."""
        source, target = self.buffer(sending, b"\1" * size), self.blank(receiving, size)
        for _ in range(count):
            assert self.wait(self.isend(sending, *source), self.irecv(receiving, *target)) == [size, size]
        assert self.read(target) == b"\1" * size

    def start_afresh(self, comm_id):
        self.init(comm_id)
        self.ping(*self.connect_to_self(), 3, 40_000)


class CollNet(Recorded, CollNetDriver):
    pass


class Api(Recorded, TransportDriver):
    """One rank, with one communicator at a time."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.api = Library()
        self.call, self.device = self.api.call, 0 if self.memory.kind == CUDA else -1

    def create(self, rank, size, folder, public_keys=None):
        """The name and the creation number are the same every time."""
        self.rank, self.size, fields = rank, size, {"name": "job", "host_id": f"node{rank}", "public_keys": public_keys}
        self.comm = self.api.create(rank, size, device=self.device, store=file_store(folder), **fields)

    def plan(self, size):
        source, self.target = (self.memory.allocate(bytes([value]) * size) for value in (self.rank + 1, 0))
        request = c_void_p()
        buffers = c_void_p(source), c_void_p(self.target)
        self.call("allreduce_init", self.comm, *buffers, c_uint64(size // 4), UINT32, SUM, byref(request))
        return request

    def allreduces(self, size, times):
        """Starts one plan again and again, on the same values."""
        request, done = self.plan(size), ctypes.c_int()
        for _ in range(times):
            self.call("start", request, None)
            poll(lambda: self.call("test", byref(request), byref(done), None) or done.value or None)
            assert self.memory.read(self.target, size) == bytes([self.size * (self.size + 1) // 2]) * size
        self.call("request_free", byref(request))

    def begin_allreduce(self, size):
        self.call("start", self.plan(size), None)

    def end(self, *calls):
        for name in calls:
            self.call(name, self.comm)


if __name__ == "__main__":
    {"net": Net, "collnet": CollNet, "api": Api}[os.environ["CALLS"]](*sys.argv[1:]).serve()
