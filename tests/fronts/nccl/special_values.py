"""special_values.py FOLDER RANK RANKS: one rank, which reduces every combination of special floats on real NCCL.

It does so on NCCL's ring and then through CollNet, and leaves both results in FOLDER/resultsRANK.
"""

import ctypes
import itertools
import json
import os
import sys
import time
from pathlib import Path

# NCCL's number, and the bits of the whole and of the fraction.
TYPES = {"float16": (6, 16, 10), "float32": (7, 32, 23), "float64": (8, 64, 52), "bfloat16": (9, 16, 7)}
OPERATIONS = ("sum", "prod", "max", "min", "avg")
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def check(status):
    assert status == 0, status


def special_values(bits, fraction):
    """Zero, the least subnormal, one, the largest value, infinity and two NaNs, with either sign."""
    sign, binade = 1 << bits - 1, 1 << fraction
    infinity = sign - binade
    magnitudes = [0, 1, infinity // 2 // binade * binade, infinity - 1, infinity, infinity + 1, sign - 1]
    return magnitudes + [sign | magnitude for magnitude in magnitudes]


def main(folder, rank, ranks):
    cuda, nccl = ctypes.CDLL(None), ctypes.CDLL(os.environ["NCCL_LIBRARY"])
    stream, memory, results = ctypes.c_void_p(), ctypes.c_void_p(), {}
    check(cuda.cudaStreamCreate(ctypes.byref(stream)) or cuda.cudaMalloc(ctypes.byref(memory), 1 << 16))
    for algorithm in ("ring", "collnetchain"):
        os.environ["NCCL_ALGO"] = f"allreduce:{algorithm}"
        comm, unique, file = ctypes.c_void_p(), UniqueId(), folder / algorithm
        if rank == 0:
            check(nccl.ncclGetUniqueId(ctypes.byref(unique)))
            (folder / "draft").write_bytes(unique)
            (folder / "draft").rename(file)
        while not file.exists():
            time.sleep(0.01)
        check(nccl.ncclCommInitRank(ctypes.byref(comm), ranks, UniqueId.from_buffer_copy(file.read_bytes()), rank))
        for name, (number, bits, fraction) in TYPES.items():
            own = [each[rank] for each in itertools.product(special_values(bits, fraction), repeat=ranks)]
            for op, operation in enumerate(OPERATIONS):
                data = (getattr(ctypes, f"c_uint{bits}") * len(own))(*own)
                check(cuda.cudaMemcpy(memory, data, ctypes.sizeof(data), HOST_TO_DEVICE))
                check(nccl.ncclAllReduce(memory, memory, len(own), number, op, comm, stream))
                check(cuda.cudaStreamSynchronize(stream))
                check(cuda.cudaMemcpy(data, memory, ctypes.sizeof(data), DEVICE_TO_HOST))
                sign = 1 << bits - 1
                shown = ["NaN" if x % sign > sign - (1 << fraction) else hex(x) for x in data]
                results.setdefault(algorithm, {})[f"{operation} of {name}"] = shown
        check(nccl.ncclCommDestroy(comm))
    (folder / f"results{rank}").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
