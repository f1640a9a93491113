"""Starts the guard in a process that is already running, and says what it is too late for."""

import ctypes
import gc
import os
import socket
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

GUARD = "libhushring-guard.so"
NCCL, EVERYTHING = 1, 2  # the scopes, as guard.h numbers them

_started = False


def is_loaded(library: str) -> bool:
    try:
        ctypes.CDLL(library, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def is_running() -> bool:
    """Whether the guard covers all that it can in this process. NCCL's environment plugin loads it for NCCL alone."""
    return _started or (GUARD in os.environ.get("LD_PRELOAD", "") and is_loaded(GUARD))


def start(folder: str) -> None:
    """Must come before LD_PRELOAD is set for the children."""
    global _started
    if is_running():
        return
    missed = set()
    for host, port, why in _unguarded_stores():
        _leave_open(host, port, why)
        missed.add(b"PyTorch's store")
    if _has_gloo_group():
        _warn("the Gloo groups that exist already stay in clear")
        missed.add(b"Gloo's earlier groups")
    guard = _load(folder)
    guard.hushring_guard_start(EVERYTHING)
    for what in missed:
        guard.hushring_guard_came_too_late(what)
    _started = True


def start_for_nccl(folder: str) -> None:
    _load(folder).hushring_guard_start(NCCL)


def _load(folder: str) -> ctypes.CDLL:
    return ctypes.CDLL(GUARD if is_loaded(GUARD) else os.path.join(folder, GUARD), os.RTLD_NOW | os.RTLD_GLOBAL)


def _warn(text: str) -> None:
    sys.stderr.write(f"hushring: warning: {text}. To seal everything, start the job with `hushring run --`\n")


def _unguarded_stores() -> list[tuple[str, int, str]]:
    """Each one's host and port, and why it has no guard."""
    stores = {(store.host, store.port): "was made before the guard started" for store in _tcp_stores()}
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and host and port.isdecimal():
        stores[host, int(port)] = "is held by torchrun's agent, which has no guard"
    return [(*place, why) for place, why in stores.items()]


def _tcp_stores() -> Iterator[Any]:
    """PyTorch lists no stores, and the collector does not track them. It does track whatever refers to one."""
    dist = sys.modules.get("torch.distributed")
    if not hasattr(dist, "TCPStore"):
        return
    assert dist is not None
    objects = gc.get_referents(*gc.get_objects())
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        while frame:
            objects += frame.f_locals.values()
            frame = frame.f_back
    # Not isinstance, which would run the code of any lazy proxy among them.
    for store in (each for each in objects if issubclass(type(each), dist.Store)):
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):
            yield store


def _has_gloo_group() -> bool:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d is not None and any("gloo" in config for config in c10d._world.pg_backend_config.values())


def _leave_open(host: str, port: int, why: str) -> None:
    """The guard compares addresses, and so needs every one that PyTorch may try."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        _warn(f"the store at {host}:{port} {why}, and cannot be reached, since its name does not resolve: {error}")
        return
    addresses = (str(entry[4][0]).partition("%")[0] for entry in found)
    places = [f"[{address}]:{port}" if ":" in address else f"{address}:{port}" for address in addresses]
    known = filter(None, os.environ.get("HUSHRING_OPEN_STORES", "").split(","))
    os.environ["HUSHRING_OPEN_STORES"] = ",".join(dict.fromkeys([*known, *places]))
    _warn(f"the store at {host}:{port} {why}, so it stays in clear")
