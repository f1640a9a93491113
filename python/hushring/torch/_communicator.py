"""A communicator's lifetime, and that of the work that is pending on it."""

import atexit
import contextlib
import ctypes
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch

from hushring._library import UsageError, call
from hushring.torch import _profiling
from hushring.torch._work import Request, Work

PATROL_SECONDS = 0.25


class Communicator:
    def __init__(self, handle: ctypes.c_void_p, timeout: timedelta) -> None:
        self.timeout = timeout.total_seconds()
        self.reason = ""  # why it was aborted
        self._handle = handle
        self._process = os.getpid()
        self._lock = threading.RLock()  # over the handle
        self._pending: dict[int, Work] = {}
        self._closed = threading.Event()
        self._awaited: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._completer: threading.Thread | None = None
        self._threads = [
            threading.Thread(target=target, name=f"hushring{target.__name__}", daemon=True)
            for target in (self._patrol, self._complete)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)  # to its peers, a rank that exits without it has died

    @contextlib.contextmanager
    def begin(self, name: str, outputs: list[torch.Tensor], peer: int | None = None) -> Iterator[Work]:
        """The work for the requests that are started inside."""
        work = Work(self, outputs, peer)
        if _profiling.is_recording():
            work.on_end = _profiling.begin_range(name, outputs)
        with self._lock:
            try:
                yield work
            except BaseException as error:
                if any(request.handle for request in work.requests):  # half a call cannot be taken back
                    self.abort(str(error))
                work.later.clear()
                work.copies.clear()
                work.advance(block=True)
                raise
            self._pending[id(work)] = work
        if work.on_end and peer is None and threading.current_thread() is not self._completer:
            self.when_ended(work, lambda: None)  # or its range would last until somebody looks

    def call(self, name: str, *arguments: object) -> None:
        with self._lock:
            if self.reason or not self._handle:
                raise UsageError(self.reason or "hushring: the process group has been destroyed")
            call(name, self._handle, *arguments)

    def start(self, work: Work, name: str, *arguments: object, expected_bytes: int | None = None) -> None:
        request = Request(expected_bytes=expected_bytes)
        work.requests.append(request)  # first, or a signal could lose a transfer that has begun
        self.call(name, *arguments, request.handle)

    def forget(self, work: Work) -> None:
        self._pending.pop(id(work), None)

    def when_ended(self, work: Work, action: Callable[[], None]) -> None:
        def wait_and_act() -> None:
            work.advance(block=True)
            action()

        if threading.current_thread() is self._completer:  # a callback may wait for the work that it starts
            return wait_and_act()
        with self._lock:
            if work.peer is None and not self._closed.is_set():
                self._awaited.put(wait_and_act)
            else:  # a message could hold up the collectives behind it
                threading.Thread(target=wait_and_act, name="hushring_message", daemon=True).start()

    def _complete(self) -> None:
        self._completer = threading.current_thread()
        while job := self._awaited.get():
            job()
            del job  # and its tensors

    def _patrol(self) -> None:
        """Enforces timeouts, and lets go of work that nobody waits for."""
        while not self._closed.wait(PATROL_SECONDS):
            now = time.monotonic()
            if [work for work in self._pending.copy().values() if not work.is_completed() and now > work.deadline]:
                self.abort("hushring: an operation timed out: another rank is late, or never made the matching call")

    def abort(self, reason: str = "hushring: the process group was aborted") -> None:
        with self._lock:
            if self._handle and not self.reason:
                self.reason = reason
                call("comm_abort", self._handle)

    def drain(self) -> None:
        """Waits for all that is pending but receives, which nobody may mean to answer."""
        for work in self._pending.copy().values():
            if work.peer is None or all(request.expected_bytes is None for request in work.requests):
                work.expect_within(self.timeout)
                work.advance(block=True)

    def close(self) -> None:
        """Work that is still pending fails, here and on the other ranks."""
        if os.getpid() != self._process or self._closed.is_set():
            return
        with self._lock:
            self._closed.set()
            self._awaited.put(None)
        unfinished = [work for work in self._pending.copy().values() if not work.is_completed()]
        if unfinished:
            self.abort("hushring: the process group was destroyed with operations pending")
        for work in unfinished:
            work.advance(block=True)
        for thread in self._threads:
            thread.join()
        with self._lock:
            handle, self._handle = self._handle, ctypes.c_void_p()
            call("comm_destroy", handle)
        atexit.unregister(self.close)
