"""What all drivers share: the loop that answers a test, its error, and buffers on the host or on a GPU."""

import ctypes
import os
import pickle
import sys
from ctypes import byref, c_size_t, c_void_p

from harness import abi


class Failed(Exception):
    """A function's name and the result that it gave. One of the C API's also has its message."""


class Server:
    """Runs the method calls that a Node pickles to standard input, and pickles their outcomes to standard output."""

    def outcome(self, method, arguments, options):
        try:
            return "returned", getattr(self, method)(*arguments, **options)
        except Failed as failure:
            return "failed", failure.args

    def serve(self):
        while sys.stdin.buffer.peek():
            pickle.dump(self.outcome(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


def divert_stdout():
    """NCCL and UCX log to standard output, which carries the answers. This sends their lines to standard error."""
    answers = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = open(answers, "w")  # noqa: SIM115
    ctypes.CDLL(None).setlinebuf(c_void_p.in_dll(ctypes.CDLL(None), "stdout"))


class HostMemory:
    kind = abi.HOST

    def __init__(self):
        self.blocks = []

    def allocate(self, content):
        self.blocks.append(ctypes.create_string_buffer(content))
        return ctypes.addressof(self.blocks[-1])

    def read(self, address, size):
        return ctypes.string_at(address, size)


class DeviceMemory:
    kind = abi.CUDA

    def __init__(self, cudart):
        self.cuda = ctypes.CDLL(cudart)
        assert self.cuda.cudaSetDevice(0) == 0

    def allocate(self, content):
        address = c_void_p()
        assert self.cuda.cudaMalloc(byref(address), c_size_t(len(content) + 1)) == 0
        self.copy(address, content, len(content))
        return address.value

    def read(self, address, size):
        content = ctypes.create_string_buffer(size)
        self.copy(content, c_void_p(address), size)
        return content.raw

    def copy(self, to, source, size):
        infer_direction = 4
        assert self.cuda.cudaMemcpy(to, source, c_size_t(size), infer_direction) == 0
        assert self.cuda.cudaStreamSynchronize(None) == 0
