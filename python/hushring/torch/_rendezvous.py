"""Creates a communicator of the C API, whose ranks meet in PyTorch's store or as a party file says."""

import ctypes
import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from hushring import _library
from hushring.torch._parties import party_file_of

FOUND, ABSENT, FAILED = range(3)  # what a store's functions return


@dataclass(frozen=True)
class Meeting:
    store: dist.Store
    name: str
    ranks: Sequence[int]  # in the whole job
    rank: int  # among those
    timeout: timedelta


class StoreAdapter:
    def __init__(self, store: dist.Store) -> None:
        self.failures: list[BaseException] = []  # ctypes would swallow them
        self.functions = _library.Store(None, _library.StoreSet(self._set), _library.StoreGet(self._get))
        self._store = store
        self._last_found = time.monotonic()

    def _set(self, _: int, key: bytes, value: int, length: int) -> int:
        try:
            self._store.set(key.decode(), ctypes.string_at(value, length))
        except BaseException as failure:
            self.failures.append(failure)
            return FAILED
        return FOUND

    def _get(self, _: int, key: bytes, value: int, length: int, timeout_ms: int) -> int:
        try:
            if not self._store.check([key.decode()]):
                # Ever more slowly, or thousands of ranks that wait for a late one would swamp the store.
                time.sleep(min(timeout_ms / 1000, (time.monotonic() - self._last_found) / 8, 1))
                return ABSENT
            found = self._store.get(key.decode())
        except BaseException as failure:
            self.failures.append(failure)
            return FAILED
        if len(found) != length:
            return FAILED
        ctypes.memmove(value, found, length)
        self._last_found = time.monotonic()
        return FOUND


def join(meeting: Meeting, gpu: torch.device | None) -> ctypes.c_void_p:
    # PyTorch reuses a group's name for other ranks.
    name = "torch-" + hashlib.sha256(repr((meeting.name, list(meeting.ranks))).encode()).hexdigest()[:32]
    config = _library.Config(
        struct_size=ctypes.sizeof(_library.Config),
        rank=meeting.rank,
        size=len(meeting.ranks),
        device=-1 if gpu is None else gpu.index,
        name=name.encode(),
    )
    store = StoreAdapter(meeting.store)
    if party_file := party_file_of(meeting.store):
        config.party_file, config.creation = os.fsencode(party_file), -1
        if dist.is_initialized():  # else it is the world, which must be all of the file
            config.parties = (ctypes.c_int * config.size)(*meeting.ranks)
    else:
        # The creation number stays 0: after a restart, ranks need not have made equally many groups.
        config.store = ctypes.pointer(store.functions)
        config.store_timeout_ms = max(meeting.timeout // timedelta(milliseconds=1), 0)
    handle = ctypes.c_void_p()
    try:
        _library.call("comm_create", config, handle)
    except _library.Error as error:
        if store.failures:
            raise store.failures[0] from error
        raise
    return handle
