"""The process group. It is written in Python, so that one wheel serves every release of PyTorch."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from hushring import _guard
from hushring._library import UsageError
from hushring._nccl import enable, enable_for_nccl, has_started, is_enabled
from hushring.torch import _rendezvous
from hushring.torch._collectives import OWN_LANE, Collectives
from hushring.torch._communicator import Communicator
from hushring.torch._work import Work

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
Tensors = list[Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])


def create_group(setup: Any, nccl_options: Any) -> "Group":
    # A group written in Python takes the place of all the backends that were asked for, and PyTorch does not say which
    # those are. Its caller's variables do.
    frame = inspect.currentframe()
    caller = frame.f_back.f_locals if frame and frame.f_back else {}
    if "backend_config" not in caller:
        raise UsageError(f"hushring: PyTorch {torch.__version__} creates process groups in a way that is not supported")
    backends = {device: str(name) for device, name in caller["backend_config"].get_device_backend_map().items()}
    for device, name in backends.items():
        if (device, name) not in (("cpu", "hushring"), ("cuda", "hushring"), ("cuda", "nccl")):
            raise UsageError(f"hushring: {device}:{name} would not be encrypted; use cpu:hushring,cuda:nccl")

    # One script must run on machines with GPUs and without.
    on_nccl = backends.get("cuda") == "nccl" and dist.is_nccl_available() and torch.cuda.is_available()
    cover_other_traffic(
        whole_job=not dist.is_initialized() or setup.group_size == dist.get_world_size(), needs_nccl=on_nccl
    )
    on_gpu = backends.get("cuda") == "hushring" and torch.cuda.is_available()
    gpu = choose_gpu(caller.get("device_id")) if on_gpu else None
    return Group(setup, gpu, create_nccl(setup, nccl_options) if on_nccl else None)


def cover_other_traffic(whole_job: bool, needs_nccl: bool) -> None:
    """A library may make a group of NCCL or Gloo without the program's knowing.

    The guard must start on every rank or on none, and ranks outside a group do not come here.
    """
    if not needs_nccl and has_started():
        if not is_enabled():
            warnings.warn(
                "hushring: NCCL has already started in this process, and its groups send in clear. Call "
                "hushring.enable() before init_process_group, or start the job with `hushring run`",
                stacklevel=1,
            )
    elif is_enabled() and _guard.is_running():
        return
    elif whole_job:
        enable()
    elif torch.cuda.is_available():
        enable_for_nccl()


def choose_gpu(given: torch.device | None) -> torch.device:
    if given is not None:
        return given
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())


def create_nccl(setup: Any, options: Any) -> Any:
    options = options or dist.ProcessGroupNCCL.Options()
    options._timeout = setup.timeout
    options.global_ranks_in_group, options.group_name = setup.global_ranks_in_group, setup.group_id
    return dist.ProcessGroupNCCL(dist.PrefixStore("nccl/", setup.store), setup.group_rank, setup.group_size, options)


def on_cuda(argument: object) -> bool:
    if isinstance(argument, list):
        return bool(argument) and on_cuda(argument[0])
    return isinstance(argument, Tensor) and argument.is_cuda


def or_nccl(method: Method) -> Method:
    """Hands CUDA tensors to NCCL, if the group has it."""

    @functools.wraps(method)
    def route(self: "Group", *arguments: Any, **keywords: Any) -> Any:
        if self._nccl is not None and any(map(on_cuda, arguments)):
            return getattr(self._nccl, method.__name__)(*arguments, **keywords)
        return method(self, *arguments, **keywords)

    return cast(Method, route)


def only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise UsageError(f"hushring: a call takes one tensor or list of them for each process, not {len(tensors)}")
    return tensors[0]


def op_of(options: Any) -> dist.ReduceOp:
    """Callers give options, a bare operation, or nothing."""
    return dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)


def lane_of(tag: int) -> int:
    if not 0 <= tag < OWN_LANE:
        raise UsageError(f"hushring: the tag is {tag}, but must be from 0 to {OWN_LANE - 1}")
    return tag


class Group(dist.ProcessGroup):
    def __init__(self, setup: Any, gpu: torch.device | None, nccl: Any) -> None:
        rank, size = setup.group_rank, setup.group_size
        super().__init__(rank, size)
        self._store, self._gpu, self._nccl = setup.store, gpu, None
        self._name, self._description = setup.group_id, ""
        name = _rendezvous.name_of(setup.group_id, setup.global_ranks_in_group)
        handle = _rendezvous.join(setup.store, name, rank, size, gpu, setup.timeout)
        self._communicator = Communicator(handle, setup.timeout)
        self._begin = self._communicator.begin
        self._do = Collectives(self._communicator, rank, size)
        if nccl is not None:
            self._nccl = dist.ProcessGroup(setup.store, rank, size)
            for group in (self, self._nccl):  # this one too, for what PyTorch asks of the backend itself
                group._register_backend(CUDA, dist.ProcessGroup.BackendType.NCCL, nccl)
                group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)

    @or_nccl
    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self.allreduce_coalesced([only(tensors)], opts)

    @or_nccl
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        with self._begin(tensors) as work:
            for tensor in tensors:
                self._do.allreduce(work, tensor, op_of(opts))
        return work

    @or_nccl
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        with self._begin(tensors) as work:
            self._do.broadcast(work, only(tensors), opts.rootRank if opts else 0)
        return work

    @or_nccl
    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        with self._begin(tensors) as work:
            self._do.reduce(work, only(tensors), op_of(opts), opts.rootRank if opts else 0)
        return work

    @or_nccl
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        with self._begin(only(outputs)) as work:
            self._do.allgather_list(work, only(outputs), only(inputs))
        return work

    @or_nccl
    def _allgather_base(self, output: Tensor, own: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [own])

    @or_nccl
    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        with self._begin(outputs) as work:
            for output, own in zip(outputs, inputs, strict=True):
                self._do.allgather(work, output, own)
        return work

    @or_nccl
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        with self._begin(outputs) as work:
            self._do.reduce_scatter_list(work, only(outputs), only(inputs), op_of(opts))
        return work

    @or_nccl
    def _reduce_scatter_base(self, own: Tensor, blocks: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([own], [blocks], opts)

    @or_nccl
    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        with self._begin(outputs) as work:
            for own, blocks in zip(outputs, inputs, strict=True):
                self._do.reduce_scatter(work, own, blocks, op_of(opts))
        return work

    @or_nccl
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        gathered = only(outputs) if opts.rootRank == self.rank() else []
        with self._begin(gathered) as work:
            if opts.rootRank == self.rank():
                self._do.receive_from_each(work, gathered)
            self._do.send(work, only(inputs), opts.rootRank)
        return work

    @or_nccl
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        with self._begin(outputs) as work:
            if opts.rootRank == self.rank():
                self._do.send_to_each(work, only(inputs))
            self._do.receive(work, only(outputs), opts.rootRank)
        return work

    @or_nccl
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        with self._begin(outputs) as work:
            self._do.receive_from_each(work, outputs)
            self._do.send_to_each(work, inputs)
        return work

    @or_nccl
    def alltoall_base(
        self, output: Tensor, own: Tensor, output_rows: list[int], own_rows: list[int], opts: Any = None
    ) -> Work:
        outputs, inputs = self._do.split(output, output_rows), self._do.split(own, own_rows)
        with self._begin([output]) as work:
            self._do.receive_from_each(work, outputs)
            self._do.send_to_each(work, inputs)
        return work

    @or_nccl
    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        with self._begin(tensors, peer) as work:
            self._do.send(work, only(tensors), peer, lane_of(tag))
        return work

    @or_nccl
    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        with self._begin(tensors, peer) as work:
            self._do.receive(work, only(tensors), peer, lane_of(tag))
        return work

    @or_nccl
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise UsageError("hushring: a receive must name its source")

    def barrier(self, opts: Any = None) -> Any:
        if self._nccl is not None and opts is not None and opts.device_ids:
            return self._nccl.barrier(opts)
        with self._begin([]) as work:
            self._do.barrier(work)
        return work

    # Their names in later releases of PyTorch.
    all_gather_single, all_gather_single_coalesced = _allgather_base, allgather_into_tensor_coalesced
    reduce_scatter_single, reduce_scatter_single_coalesced = _reduce_scatter_base, reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def shutdown(self) -> None:
        self._communicator.drain()
        self._communicator.close()
        if self._nccl is not None:
            self._nccl.shutdown()

    def abort(self) -> None:
        self._communicator.abort()
        self._communicator.close()
        if self._nccl is not None:
            self._nccl.abort()

    # PyTorch's own group answers what follows from its backends, and this one has none for the CPU.

    supports_splitting = supports_coalescing = False

    def _get_backend(self, device: torch.device) -> Any:
        return self._nccl._get_backend(device) if self._nccl is not None and device.type == "cuda" else self

    @property
    def _device_types(self) -> list[torch.device]:
        if self not in dist.distributed_c10d._world.pg_map:
            return []  # while PyTorch sets the group up, so that its flight recorder looks for no backend
        return [CPU] if self._gpu is None and self._nccl is None else [CPU, CUDA]

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.timeout = timeout.total_seconds()
        if self._nccl is not None:
            self._nccl.set_timeout(timeout)

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "hushring"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
