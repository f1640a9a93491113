"""Creates a communicator of the C API, whose ranks meet in PyTorch's store."""

import ctypes
import hashlib
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from hushring import _library

FOUND, ABSENT, FAILED = range(3)  # what a store's functions return


def name_of(group_name: str, global_ranks: Sequence[int]) -> str:
    """PyTorch reuses a group's name for other ranks, and the library counts creations by name."""
    return "torch-" + hashlib.sha256(repr((group_name, list(global_ranks))).encode()).hexdigest()[:32]


def join(
    store: dist.Store, name: str, rank: int, size: int, gpu: torch.device | None, timeout: timedelta
) -> ctypes.c_void_p:
    # A rank may be as late as the group's timeout allows. HUSHRING_TIMEOUT then only has to cover connecting.
    store.set(f"hushring/{name}/present/{rank}", "")
    store.wait([f"hushring/{name}/present/{other}" for other in range(size)], timeout)

    failures: list[BaseException] = []  # ctypes would swallow them

    def set_value(_: int, key: bytes, value: int, length: int) -> int:
        try:
            store.set(key.decode(), ctypes.string_at(value, length))
        except BaseException as failure:
            failures.append(failure)
            return FAILED
        return FOUND

    def get_value(_: int, key: bytes, value: int, length: int, timeout_ms: int) -> int:
        try:
            if not store.check([key.decode()]):
                time.sleep(min(timeout_ms, 5) / 1000)
                return ABSENT
            found = store.get(key.decode())
        except BaseException as failure:
            failures.append(failure)
            return FAILED
        if len(found) != length:
            return FAILED
        ctypes.memmove(value, found, length)
        return FOUND

    config = _library.Config(
        struct_size=ctypes.sizeof(_library.Config),
        rank=rank,
        size=size,
        device=-1 if gpu is None else gpu.index,
        name=name.encode(),
        creation=-1,
        store=ctypes.pointer(_library.Store(None, _library.StoreSet(set_value), _library.StoreGet(get_value))),
    )
    handle = ctypes.c_void_p()
    try:
        _library.call("comm_create", config, handle)
    except _library.Error as error:
        if failures:
            raise failures[0] from error
        raise
    return handle
