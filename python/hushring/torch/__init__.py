"""Importing this registers the torch.distributed backend `hushring`. docs/guide/pytorch.md is the guide."""

import torch.distributed as dist

from hushring._library import Masking
from hushring.torch._creation import create_group
from hushring.torch._group import Group
from hushring.torch._hook import HearState, hear_hook
from hushring.torch._older_releases import admit_to_monitored_barrier
from hushring.torch._parties import meet_as_parties

__all__ = ["HearState", "Masking", "hear_hook"]


def _register() -> None:
    dist.Backend.register_backend("hushring", create_group, extended_api=True, devices=["cpu", "cuda"])


_register()
dist.register_rendezvous_handler("hushring", meet_as_parties)
admit_to_monitored_barrier(Group)
