"""Makes the process group when PyTorch asks for the backend, and with it the group of NCCL for its CUDA tensors."""

import inspect
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d

from hushring import _guard
from hushring._library import UsageError
from hushring._nccl import enable, enable_beside_nccl, enable_for_nccl, has_started, is_enabled
from hushring.torch._group import Group
from hushring.torch._parties import party_file_of
from hushring.torch._rendezvous import Meeting


def create_group(setup: Any, _options: Any) -> Group:
    # A group written in Python takes the place of all the backends that were asked for, and PyTorch does not say which
    # those are. Its caller's variables do.
    caller = sys._getframe(1).f_locals
    if "backend_config" not in caller:
        raise UsageError(f"hushring: PyTorch {torch.__version__} creates process groups in a way that is not supported")
    backends = {device: str(name) for device, name in caller["backend_config"].get_device_backend_map().items()}
    for device, name in backends.items():
        if (device, name) not in (("cpu", "hushring"), ("cuda", "hushring"), ("cuda", "nccl")):
            raise UsageError(f"hushring: {device}:{name} would not be encrypted; use cpu:hushring,cuda:nccl")

    # One script must run on machines with GPUs and without.
    on_nccl = backends.get("cuda") == "nccl" and dist.is_nccl_available() and torch.cuda.is_available()
    if party_file_of(setup.store) is None:
        whole_job = not dist.is_initialized() or setup.group_size == dist.get_world_size()
        cover_other_traffic(whole_job, needs_nccl=on_nccl)
    elif on_nccl:
        raise UsageError("hushring: NCCL needs a job's one key, which parties do not have; use the backend `hushring`")
    on_gpu = backends.get("cuda") == "hushring" and torch.cuda.is_available()
    ranks = setup.global_ranks_in_group or list(range(setup.group_size))
    meeting = Meeting(setup.store, setup.group_id, ranks, setup.group_rank, setup.timeout)
    group = Group(meeting, choose_gpu(caller.get("device_id")) if on_gpu else None)
    if on_nccl:
        try:
            group.adopt_nccl(create_nccl(caller, group.share_fresh_name()))
        except BaseException:
            group.abort()
            raise
    return group


def cover_other_traffic(whole_job: bool, needs_nccl: bool) -> None:
    """A library may make a group of NCCL or Gloo without the program's knowing.

    The guard must start on every rank or on none, and ranks outside a group do not come here.
    """
    if is_enabled() and _guard.is_running():
        return
    if not needs_nccl and has_started():
        # A guard that started only now would seal NCCL's new connections to listeners that are in clear.
        if not is_enabled() or not _guard.is_loaded(_guard.GUARD):
            warnings.warn(
                "hushring: NCCL has already started in this process without the guard, so Gloo's groups send in clear, "
                "and so do NCCL's unless it has the plugin. Call "
                "hushring.enable() before init_process_group, or start the job with `hushring run`",
                stacklevel=1,
            )
        elif whole_job:
            enable_beside_nccl()
    elif whole_job:
        enable()
    elif torch.cuda.is_available():
        enable_for_nccl()


def choose_gpu(given: torch.device | None) -> torch.device:
    if given is not None and given.type == "cuda":
        return given
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())


def create_nccl(request: Mapping[str, Any], fresh_name: str) -> dist.ProcessGroup:
    """The group that PyTorch would have made, had it been asked for `nccl` with the same arguments.

    Its keys lie under the fresh name, so that it cannot meet those of a run before a restart.
    """
    request["pg"].shutdown()  # PyTorch drops this one, which holds an NCCL of its own if `cuda` was named first
    create = c10d._new_process_group_helper
    arguments = {name: request[name] for name in inspect.signature(create).parameters}
    arguments |= {"backend": "nccl", "store": dist.PrefixStore(fresh_name, request["store"]), "pg_tag": None}
    group, _ = create(**arguments)

    # Our group takes its place, and its name, in PyTorch's tables.
    world = c10d._world
    c10d._unregister_process_group(group.group_name)
    for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag, world.pg_group_ranks):
        table.pop(group, None)
    for tag, groups in list(world.tags_to_pg.items()):
        if group in groups:
            groups.remove(group)
            if not groups:
                del world.tags_to_pg[tag]
    return group
