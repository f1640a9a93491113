"""`init_method="hushring://parties.json"`: ranks that distrust each other, and so share neither a key nor a store."""

import os
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from hushring._library import UsageError


class PartyStore(dist.Store):
    """Stands where PyTorch wants a store. It reaches no other process, so no other backend can connect through it."""

    def __init__(self, party_file: str) -> None:
        super().__init__()
        self.party_file = party_file

    def _refuse(self, *_: Any) -> NoReturn:
        raise UsageError("hushring: parties share no store, so their groups can have no backend but `hushring`")

    set = get = add = wait = check = compare_set = clone = _refuse


_stores: list[PartyStore] = []  # PyTorch keeps only a store's C++ half alive


def meet_as_parties(url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
    """PyTorch adds its arguments `rank` and `world_size` to the URL."""
    parts = urlparse(url)
    query = dict(parse_qsl(parts.query))
    rank, size = (query.pop(name, os.environ.get(name.upper(), "")) for name in ("rank", "world_size"))
    path = parts.netloc + parts.path
    if query or parts.fragment or not path:
        raise UsageError(f"hushring: the init_method must be hushring://PARTY_FILE, with no ? or #, not {url!r}")
    if not rank.isdecimal() or not size.isdecimal():
        raise UsageError("hushring: a party needs its rank and the world_size, as arguments or RANK and WORLD_SIZE")
    _stores.append(PartyStore(os.path.abspath(os.path.expanduser(path))))
    yield _stores[-1], int(rank), int(size)


def party_file_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.party_file if isinstance(store, PartyStore) else None
