"""Importing this registers the torch.distributed backend `hushring`. docs/guide/pytorch.md is the guide."""

import torch.distributed as dist

from hushring._library import Masking
from hushring.torch._group import create_group
from hushring.torch._hook import HearState, hear_hook

__all__ = ["HearState", "Masking", "hear_hook"]


def _register() -> None:
    dist.Backend.register_backend("hushring", create_group, extended_api=True, devices=["cpu", "cuda"])


_register()
