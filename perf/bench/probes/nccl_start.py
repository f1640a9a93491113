"""nccl_start.py LIBNCCL RANK RANKS: creates a communicator for each line of standard input, and prints the seconds.

A line holds NCCL's unique id in hex. For the line `id`, it makes and prints one instead.
"""

import ctypes
import sys
import time


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def check(status: int) -> None:
    if status:
        sys.exit(f"NCCL failed with status {status}")


def main() -> None:
    nccl, rank, ranks = ctypes.CDLL(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    for line in sys.stdin:
        if line.strip() == "id":
            check(nccl.ncclGetUniqueId(ctypes.byref(made := UniqueId())))
            print(bytes(made).hex(), flush=True)
            continue
        communicator, unique = ctypes.c_void_p(), UniqueId.from_buffer_copy(bytes.fromhex(line))
        start = time.perf_counter()
        check(nccl.ncclCommInitRank(ctypes.byref(communicator), ranks, unique, rank))
        taken = time.perf_counter() - start
        check(nccl.ncclCommDestroy(communicator))
        print(taken, flush=True)


if __name__ == "__main__":
    main()
