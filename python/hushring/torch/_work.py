"""One call of torch.distributed: the C API's requests for it, and the tensors that they use."""

import ctypes
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from torch.futures import Future

from hushring._library import Error, UsageError, call
from hushring.torch._uncompiled import uncompiled


@dataclass
class Request:
    handle: ctypes.c_void_p = field(default_factory=ctypes.c_void_p)  # null once it has ended
    expected_bytes: int | None = None  # for a receive

    def advance(self, block: bool) -> bool:
        """Whether it has ended."""
        if not self.handle:
            return True
        done, size = ctypes.c_int(1), ctypes.c_uint64()
        if block:
            call("wait", self.handle, size)
        else:
            call("test", self.handle, done, size)
        if done and self.expected_bytes not in (None, size.value):
            raise UsageError(f"hushring: {size.value} bytes arrived for a tensor of {self.expected_bytes}")
        return bool(done)


class Owner(Protocol):
    timeout: float
    reason: str

    def abort(self, reason: str) -> None: ...
    def forget(self, work: "Work") -> None: ...
    def when_ended(self, work: "Work", action: Callable[[], None]) -> None: ...


@uncompiled
class Work(dist.Work):
    """The library's own thread carries it out. Whoever looks first sees it end: wait, is_completed or the owner."""

    def __init__(self, owner: Owner, outputs: list[torch.Tensor], peer: int | None = None) -> None:
        super().__init__()
        self.peer = peer  # of a send or receive, which unlike collectives end in any order
        self.source = ctypes.c_int(peer or 0)  # a receive from any peer stores the sender here
        self.later: list[Callable[[], None]] = []  # each runs once the requests have ended, and may add more
        self.on_end: Callable[[], None] | None = None
        self.requests: list[Request] = []
        self.buffers: list[torch.Tensor] = []  # kept alive while the library uses them
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # destination and source, for the end
        self.deadline = math.inf  # until someone waits
        self._owner = owner
        self._outputs = outputs
        self._error: Exception | None = None
        self._advancing = threading.Lock()
        self._ended = False

    def advance(self, block: bool) -> bool:
        """Whether it has ended, well or not."""
        if not self._advancing.acquire(blocking=block):
            return self._ended
        try:
            while not self._ended and all(self._advance(request, block) for request in self.requests):
                if self.later and not self._error:
                    self._take_step()
                else:
                    self._conclude()
            return self._ended
        finally:
            self._advancing.release()

    def _advance(self, request: Request, block: bool) -> bool:
        try:
            return request.advance(block)
        except Error as error:
            self._error = self._error or (Error(self._owner.reason) if self._owner.reason else error)
            return True

    def _take_step(self) -> None:
        try:
            self.later.pop(0)()
        except BaseException as error:
            self._error = Error(f"hushring: {error!r}") if not isinstance(error, Error) else error
            self._owner.abort(str(self._error))  # the other ranks may be waiting for this step
            if not isinstance(error, Exception):
                raise

    def _conclude(self) -> None:
        if self.copies and not self._error:
            try:
                with torch.inference_mode():  # which may write any tensor, from any thread
                    for destination, source in self.copies:
                        destination.copy_(source.view(destination.shape))
                if destination.is_cuda:
                    torch.cuda.current_stream(destination.device).synchronize()
            except RuntimeError as error:
                self._error = error
        if self.on_end:
            self.on_end()
        self.buffers, self.copies, self.later, self.on_end, self._ended = [], [], [], None, True
        self._owner.forget(self)

    def expect_within(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self.expect_within(timeout.total_seconds() or self._owner.timeout)
        self.advance(block=True)
        if self._error:
            raise self._error
        return True

    def get_future(self) -> Future[list[torch.Tensor]]:
        # With its devices a future carries CUDA events, so whoever waits for a callback also waits for its kernels.
        ended: Future[None] = Future(devices=list({tensor.device for tensor in self._outputs if tensor.is_cuda}))
        # Only an exception from a callback makes a future fail as C++, and so DDP, sees it.
        future = ended.then(lambda _: self.result())
        self.expect_within(self._owner.timeout)
        self._owner.when_ended(self, lambda: ended.set_result(None))
        return future

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        return self.advance(block=False)

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def _source_rank(self) -> int | None:
        return None if self.peer is None else self.source.value
