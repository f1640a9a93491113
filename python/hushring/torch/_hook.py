"""A DDP communication hook that averages gradients with HEAR."""

from datetime import timedelta

import torch
import torch.distributed as dist

from hushring._library import Masking
from hushring.torch import _rendezvous
from hushring.torch._collectives import Collectives
from hushring.torch._communicator import Communicator


class HearState:
    """A masking communicator among the ranks of a process group of any backend. All of them must create it.

    It needs HUSHRING_ALLREDUCE=hear. `device` holds the gradients. `parameter` is the exponent of FIXED_POINT, or
    HFP's gamma.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str = "cpu",
        masking: Masking = Masking.OWN_EXPONENTS,
        parameter: int = 0,
        timeout: timedelta = dist.default_pg_timeout,
    ) -> None:
        group = group or dist.group.WORLD
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        gpu = None if torch.device(device).type == "cpu" else torch.empty(0, device=device).device
        ranks = dist.get_process_group_ranks(group)
        meeting = _rendezvous.Meeting(group.get_group_store(), f"hear/{group.group_name}", ranks, rank, timeout)
        self._communicator = Communicator(_rendezvous.join(meeting, gpu), timeout)
        self._do = Collectives(self._communicator, rank, size)
        try:
            self._communicator.call("comm_set_masking", masking, parameter)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Frees the communicator, which otherwise lasts until the process ends."""
        self._communicator.close()


def hear_hook(state: HearState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """For `model.register_comm_hook(HearState(), hear_hook)`. DDP's other traffic stays with its process group."""
    gradients = bucket.buffer()
    with state._communicator.begin("all_reduce", [gradients]) as work:
        # HEAR's codewords have room for the whole sum, so dividing last cannot overflow.
        state._do.allreduce(work, gradients, dist.ReduceOp.AVG)
    return work.get_future().then(lambda done: done.value()[0])
