"""Two functions of torch.distributed that, in 2.13 and earlier, serve only PyTorch's own groups."""

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d

CUDA = torch.device("cuda")
BATCH = c10d.batch_isend_irecv.__code__


class Batch:
    """batch_isend_irecv makes its calls one by one unless the group's type is PyTorch's, and NCCL would deadlock.

    So the group recognises those calls, and coalesces them itself. The last one returns the work of all.
    """

    def __init__(self) -> None:
        self._calls_left = 0

    def start(self, nccl: dist.ProcessGroup, transfer: Callable[[], Any]) -> Any:
        caller = sys._getframe()
        while caller.f_back and caller.f_globals is not vars(c10d):
            caller = caller.f_back
        batch = caller.f_back  # the caller of isend or irecv
        if batch is None or batch.f_code is not BATCH or "cm" in batch.f_locals:  # `cm` is PyTorch's own coalescing
            return transfer()
        if self._calls_left == 0:
            nccl._start_coalescing(CUDA)
            self._calls_left = len(batch.f_locals["p2p_op_list"])
        try:
            transfer()
        except BaseException:
            self._calls_left = 0
            raise
        self._calls_left -= 1
        return None if self._calls_left else nccl._end_coalescing(CUDA)


def admit_to_monitored_barrier(group_type: type[dist.ProcessGroup]) -> None:
    """That function refuses any backend whose name is not `gloo`, before the group hears of the call."""
    theirs = c10d.monitored_barrier
    if "GLOO" not in theirs.__code__.co_names:
        return

    @functools.wraps(theirs)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, group_type):
            return theirs(group, timeout, wait_all_ranks)
        timeout = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        return chosen.monitored_barrier(timeout, wait_all_ranks)

    dist.monitored_barrier = c10d.monitored_barrier = monitored_barrier
