"""Hushring encrypts what GPU jobs send between nodes.

`enable()` does so for this process, as `hushring run` would. Importing `hushring.torch` adds a backend to
torch.distributed.
"""

from hushring._library import AuthenticationError, Error, PeerError, UsageError, version
from hushring._nccl import enable

__all__ = ["AuthenticationError", "Error", "PeerError", "UsageError", "enable", "version"]
