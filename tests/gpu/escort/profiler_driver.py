"""The net driver, which also calls the plugin's profiler table with whatever context it is given."""

import ctypes
import struct
import sys
from ctypes import byref, c_int, c_void_p

from harness import abi
from harness.drivers.net import Driver


class ProfilerDriver(Driver):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.hook = abi.ProfilerV5.in_dll(self.library, "ncclProfiler_v5")
        self.mask = c_int()

    def open_profiler(self):
        context = c_void_p()
        assert self.hook.init(byref(context), 1, byref(self.mask), b"", 2, 2, 0, self.logger) == 0
        return context.value

    def close_profiler(self, context):
        assert self.hook.finalize(context) == 0

    def event(self, context, kind, origin=0):
        """Starts and stops an event."""
        start = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)(self.hook.startEvent)
        handle = c_void_p()
        assert start(context, byref(handle), struct.pack("QPi4xi84x", kind, 0, 0, origin)) == 0
        if handle:
            assert ctypes.CFUNCTYPE(c_int, c_void_p)(self.hook.stopEvent)(handle) == 0


if __name__ == "__main__":
    ProfilerDriver(*sys.argv[1:]).serve()
