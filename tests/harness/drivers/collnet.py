"""As net.py, for the CollNet table."""

import ctypes
import sys
from ctypes import byref, c_int, c_void_p

from harness import abi
from harness.drivers.net import FILL, GUARD, JUNK, Driver
from harness.waiting import poll


class CollNetDriver(Driver):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.net = self.table
        self.table = abi.collnet_table_type(self.version).in_dll(self.library, f"ncclCollNetPlugin_v{self.version}")
        self.collnet = self.table

    def through_net(self, method, *arguments):
        self.table = self.net
        try:
            return getattr(Driver, method)(self, *arguments)
        finally:
            self.table = self.collnet

    def init(self, comm_id):
        self.through_net("init", comm_id)
        if self.version >= 11:
            self.context = self.create("init", [], [comm_id, self.logger])
        else:
            self.call("init", self.logger)
        return self.context

    def listen(self, device=0):
        handle = ctypes.create_string_buffer(FILL * (abi.HANDLE_BYTES + GUARD))
        listener = self.create("listen", [*self.since(11, self.context), device, handle])
        assert handle.raw[abi.HANDLE_BYTES : -1] == FILL * GUARD, "listen wrote past the handle"
        return handle.raw[: abi.HANDLE_BYTES], listener

    def join(self, handles, listener, rank=0):
        if self.version <= 8:  # NCCL up to 2.22 has room for only 120 bytes
            handles = [handle[:-8] + FILL * 8 for handle in handles]
        copies = [ctypes.create_string_buffer(handle) for handle in handles]
        pointers = (c_void_p * len(copies))(*map(ctypes.addressof, copies))
        group = self.create("connect", [pointers, len(copies), rank, listener])
        self.call("closeListen", listener)
        return group

    def supported(self):
        """The pairs of type and operation, of more than NCCL has."""
        answers = {(kind, op): c_int(JUNK) for kind in range(-1, 14) for op in range(-1, 8)}
        for pair, answer in answers.items():
            self.call("reduceSupport", *pair, byref(answer))
            assert answer.value in (0, 1)
        return {pair for pair, answer in answers.items() if answer.value}

    def iallreduce(self, group, source, target, count, kind=abi.UINT32, op=abi.SUM):
        return self.create("iallreduce", [group, source[0], target[0], count, kind, op, source[2], target[2]])

    def iflush(self, group, address, size, region):
        return self.create("iflush", [group, address, size, region])

    def allreduces(self, group, calls, in_place=False):
        """Posts the calls (content, type, operation), as many at once as the plugin takes, and gives their results."""
        sources = [self.buffer(group, content) for content, _, _ in calls]
        targets = sources if in_place else [self.blank(group, len(content)) for content, _, _ in calls]
        requests, sizes = [], []

        def advance():
            while len(requests) < len(calls):
                index = len(requests)
                content, kind, op = calls[index]
                count = len(content) // abi.TYPE_BYTES[kind]
                if (request := self.iallreduce(group, sources[index], targets[index], count, kind, op)) is None:
                    break
                requests.append(request)
            while len(sizes) < len(requests) and (size := self.test(requests[len(sizes)])) is not None:
                sizes.append(size)
            return len(sizes) == len(calls) or None

        poll(advance)
        assert sizes == [len(content) for content, _, _ in calls]
        assert in_place or [self.read(source) for source in sources] == [content for content, _, _ in calls]
        return [self.read(target) for target in targets]


if __name__ == "__main__":
    CollNetDriver(*sys.argv[1:]).serve()
